"""The Triton back end. `routes` chooses how to select, and docs/gpu.md describes the kernels."""

import torch
import triton
from torch import Tensor

from ..contracts import Attended, Selected, Selection
from .additive import rank_keys_once
from .csr import sparse_products
from .edges import edge_pairs, edge_sum
from .farthest import farthest_points
from .formula.sweep import sweep
from .gradients import select_gradients
from .job import Job
from .launch import INTERPRETED
from .products import sift_products
from .routes import route_of
from .scan import scan_exactly
from .screen import screen_in_two_passes
from .spans import key_spans, with_spans

__all__ = [
    "attend",
    "edge_pairs",
    "edge_sum",
    "farthest_points",
    "key_spans",
    "runs_on_host",
    "select",
    "select_gradients",
    "sparse_products",
    "sweep",
]

_ROUTES = {"scan": scan_exactly, "screen": screen_in_two_passes, "products": sift_products}


def describe() -> str:
    if INTERPRETED:
        return f"Triton {triton.__version__}, interpreted on the CPU"
    found = "" if torch.cuda.is_available() else " (no GPU found)"
    return f"Triton {triton.__version__}, on NVIDIA GPUs from sm_80{found}"


def runs_on_host() -> bool:
    """Whether TRITON_INTERPRET=1 was set when Triton was imported."""
    return bool(INTERPRETED)


def attend(selection: Selection, value: Tensor | None, dtype: torch.dtype | None) -> Attended:
    route = route_of(selection)
    if route != "scan":  # which reads `ptr` itself
        selection = with_spans(selection)
    if route == "additive":
        return None, *rank_keys_once(selection)
    job = Job(selection, value, dtype)
    _ROUTES[route](job)
    return job.results()


def select(selection: Selection) -> Selected:
    return attend(selection, None, None)[1:]
