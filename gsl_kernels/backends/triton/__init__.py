"""Every primitive in Triton. docs/gpu.md describes the kernels; `select` here picks among them."""

import torch
import triton
from torch import Tensor

from ..contracts import Selection
from . import additive, screen, stream, tuning
from .csr import sparse_products
from .job import Job, is_large
from .launch import INTERPRETED
from .sparse import edge_pairs, edge_sum
from .tiles import sweep

__all__ = [
    "describe",
    "edge_pairs",
    "edge_sum",
    "runs_on_host",
    "select",
    "sparse_products",
    "sweep",
]


def describe() -> str:
    if INTERPRETED:
        return f"Triton {triton.__version__}, interpreted on the CPU"
    found = "" if torch.cuda.is_available() else " (no GPU found)"
    return f"Triton {triton.__version__}, on NVIDIA GPUs from sm_80{found}"


def runs_on_host() -> bool:
    """Whether TRITON_INTERPRET=1 was set when Triton was imported."""
    return INTERPRETED


def select(selection: Selection) -> tuple[Tensor, Tensor, Tensor | None]:
    tuned = tuning.current(selection.query.device)
    large = not selection.sparse and is_large(selection, tuned)
    if large and additive.applies(selection):
        return additive.select(selection, tuned)
    job = Job(selection, tuned)
    if large and screen.applies(selection):
        screen.select(job)
    elif selection.sparse:
        stream.select_sparse(job, *selection.sparse)
    else:
        stream.select(job)
    return job.results()
