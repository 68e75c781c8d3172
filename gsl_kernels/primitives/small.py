"""A short cut for one small graph, where most of the time would go to checks and lowering."""

from typing import Any

from torch import Tensor

from ..backends import resolve
from ..backends.contracts import Selection
from .checks import FLOATS
from .lowering import Scope, is_usual
from .registration import is_bare_call

MOST_PAIRS = 1 << 16


def select_small(
    query: Tensor, key: Tensor, k: int, score: Any, scale: Any, scope: Scope, backend: str
) -> tuple[Tensor, Tensor, None, tuple[int, int]] | None:
    """The first fields of `TopK`, or None if the call is not surely valid, usual and small."""
    if type(query) is not Tensor or type(key) is not Tensor or not is_bare_call((query, key)):
        return None
    if query.dim() != 2 or query.dtype not in FLOATS:
        return None
    n, m = size = query.shape[0], key.shape[0] if key.dim() == 2 else 0
    if not (
        is_usual(query, key, k, score, scale, scope, backend) and k <= m and 0 < n * m <= MOST_PAIRS
    ):
        return None
    if key is not query and (
        key.shape[1] != query.shape[1] or key.device != query.device or scope.exclude_self
    ):
        return None
    job = Selection(score, query, key, scale=scale or 1.0, exclude_self=scope.exclude_self, k=k)
    values, indices, _ = resolve(backend, query.device).select(job)
    return values, indices, None, size
