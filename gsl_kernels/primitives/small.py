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
    shape = query.shape
    key_shape = shape if key is query else key.shape
    if len(shape) != 2 or len(key_shape) != 2 or query.dtype not in FLOATS:
        return None
    n, m = size = shape[0], key_shape[0]
    if not (0 < n * m <= MOST_PAIRS and is_usual(query, key, k, score, scale, scope, backend)):
        return None
    unlike = key is not query and (key_shape[1] != shape[1] or key.device != query.device)
    if unlike or k > m or (scope.exclude_self and n != m):
        return None
    job = Selection(score, query, key, scale=scale or 1.0, exclude_self=scope.exclude_self, k=k)
    values, indices, _ = resolve(backend, query.device).select(job)
    return values, indices, None, size
