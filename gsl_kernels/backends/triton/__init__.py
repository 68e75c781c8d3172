"""The Triton back end. `select` here chooses the route, and docs/gpu.md describes the kernels."""

import torch
import triton

from ..contracts import Selected, Selection
from .additive import rank_keys_once
from .csr import sparse_products
from .edges import edge_pairs, edge_sum
from .formula.sweep import sweep
from .job import Job, is_large
from .launch import INTERPRETED
from .scan import scan_exactly
from .screen import can_screen, screen_in_two_passes

__all__ = ["edge_pairs", "edge_sum", "runs_on_host", "select", "sparse_products", "sweep"]


def describe() -> str:
    if INTERPRETED:
        return f"Triton {triton.__version__}, interpreted on the CPU"
    found = "" if torch.cuda.is_available() else " (no GPU found)"
    return f"Triton {triton.__version__}, on NVIDIA GPUs from sm_80{found}"


def runs_on_host() -> bool:
    """Whether TRITON_INTERPRET=1 was set when Triton was imported."""
    return bool(INTERPRETED)


def select(selection: Selection) -> Selected:
    large = not selection.sparse and is_large(selection)
    if large and selection.pair == "none" and selection.mask is None:
        return rank_keys_once(selection)
    job = Job(selection)
    if large and can_screen(selection):
        screen_in_two_passes(job)
    else:
        scan_exactly(job)
    return job.results()
