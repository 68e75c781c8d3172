"""The choice of a route, from what the host knows without waiting for the GPU."""

import torch

from ..contracts import Selection, heads, mean_span
from .job import MAX_KEPT
from .screen import can_screen
from .tuning import tuning_for


def scan_work(queries: int, span: int, d: int, k: int) -> int:
    """The exact scan's cost in multiply-adds: scoring and comparing each pair, and sorting."""
    return queries * (span * (d + 64) + 2048 * k)


def route_of(selection: Selection) -> str:
    """One of "scan", "screen", "products" and "additive". A mask rules out only the last."""
    query, tuning, k = selection.query, tuning_for(selection.query.device), selection.k
    (s, d), m, span = query.shape[-2:], selection.key.shape[-2], mean_span(selection)
    queries = heads(query) * s
    if selection.sparse or span < tuning.large_keys:
        return "scan"
    # The other routes first make a pass over the keys, which few queries would not repay.
    if s * span < tuning.large_reuse * m:
        return "scan"
    large = scan_work(queries, span, d, k) >= tuning.large_work
    if selection.pair == "none" and selection.mask is None:
        return "additive" if large else "scan"
    # cuBLAS multiplies every pair, whether or not it lies in a span.
    multiplies = selection.pair in ("dot", "l2") and d > 0 and 8 * span >= m
    deep = d >= tuning.deep_features and queries * m <= tuning.few_pairs
    if multiplies and deep and not (large and query.dtype in (torch.float16, torch.bfloat16)):
        return "products"
    if large and can_screen(selection):
        return "screen"
    return "products" if multiplies and (large or k > MAX_KEPT) else "scan"
