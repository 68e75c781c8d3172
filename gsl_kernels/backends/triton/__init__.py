"""Every primitive in Triton. docs/gpu.md describes the kernels; `select` here picks among them."""

import torch
import triton
from torch import Tensor

from ..base import Selection
from . import additive, screen, stream, tuning
from .job import Job
from .launch import INTERPRETED
from .sparse import edge_pairs, edge_sum

__all__ = ["INTERPRETED", "describe", "edge_pairs", "edge_sum", "select"]


def describe() -> str:
    if INTERPRETED:
        return f"Triton {triton.__version__}, interpreted on the CPU"
    found = "" if torch.cuda.is_available() else " (no GPU found)"
    return f"Triton {triton.__version__}, on NVIDIA GPUs from sm_80{found}"


def select(selection: Selection) -> tuple[Tensor, Tensor, Tensor | None]:
    tuned = tuning.current(selection.query.device)
    if additive.pays(selection, tuned):
        return additive.select(selection, tuned)
    job = Job(selection, tuned)
    if screen.applies(selection) and screen.pays(job):
        screen.select(job)
    else:
        stream.select(job)
    return job.results()
