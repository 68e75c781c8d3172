"""The public sharded ops: their checks, and what happens between the trips round the ring."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import weights as _weights
from ..backends.dtypes import cast
from ..ops.topk import TopK
from ..primitives import checks
from ..primitives.indices import check_batch
from ..primitives.lowering import Scope, align_heads, check_operands, plan
from ..scores import Score
from .functions import RingAggregate, RingSelect, Search
from .ring import Ring, agree


class _Call:
    """What a rank tells the others before any block moves."""

    def __init__(self, count: int) -> None:
        self.text, self.numbers = "", [0] * count
        self.gathered: list[list[int]] = []

    def describe(self, numbers: list[int], **arguments: Any) -> None:
        """`arguments` must be the same on all ranks, but for the rows of a tensor."""
        self.numbers = numbers
        self.text = ", ".join(f"{name}={_summary(x)}" for name, x in arguments.items())


def _summary(x: Any) -> str:
    if not isinstance(x, Tensor):
        return repr(x)
    grad = " with gradient" * (x.requires_grad and torch.is_grad_enabled())
    return f"{x.dtype}{[*x.shape[:-2], 'rows', x.shape[-1]]}{grad}"


@contextmanager
def _together(group: Any, like: Tensor, count: int) -> Iterator[_Call]:
    """Wraps a rank's checks, so that a bad argument on one rank raises on all."""
    call, failure = _Call(count), None
    try:
        yield call
    except (ValueError, TypeError, IndexError) as error:
        failure = error
    device = like.device if isinstance(like, Tensor) else torch.device("cpu")
    call.gathered = agree(group, device, call.text, call.numbers, failure)


def _graph_ids(name: str, batch: Tensor | None, x: Tensor) -> tuple[Tensor | None, list[int]]:
    """The ids as int64, and the first and last of them, or -1."""
    if batch is None:
        return None, [-1, -1]
    checks.check_vector(name, batch, checks.INTEGERS, x.device, x.shape[-2])
    check_batch(name, batch)
    return batch.long().contiguous(), batch[[0, -1]].tolist() if len(batch) else [-1, -1]


def _check_order(name: str, firsts: list[int], lasts: list[int]) -> None:
    ids = [i for ends in zip(firsts, lasts, strict=True) for i in ends if i >= 0]
    if any(a > b for a, b in pairwise(ids)):
        raise ValueError(f"{name} must hold global graph ids, sorted across the ranks too")


def _search(
    inputs: dict[str, Tensor],
    k: int,
    score: str | Score,
    scale: float | Tensor | None,
    scope: Scope,
    group: Any,
    backend: str,
    attention: tuple[float, bool, str] | None = None,
) -> tuple[Tensor, Tensor, Ring, list[Tensor]]:
    """Scores, global indices, the ring of keys, and the inputs with their heads aligned.

    `attention` is `dropout_p`, `enable_gqa` and `normalize`.
    """
    with _together(group, inputs["query"], 6) as call:
        check_operands(inputs["query"], inputs["key"])
        checks.check_flag("is_causal", scope.is_causal)
        if attention is not None:
            _check_attention(inputs, *attention)
        query, key, *_ = aligned = align_heads(inputs, attention is not None and attention[1])
        if attention is not None and scale is None and score == "dot":
            scale = max(query.shape[-1], 1) ** -0.5
        job = plan(query, key, k, score, scale, Scope(exclude_self=scope.exclude_self), backend).job
        if job.row_scale is not None and bool((job.row_scale <= 0).any()):
            raise ValueError("scale must be positive")
        if scope.batch is None and scope.key_batch is not None:
            raise ValueError("key_batch needs batch for the queries")
        batch, ends = _graph_ids("batch", scope.batch, query)
        given = batch if scope.key_batch is None else scope.key_batch
        key_batch, key_ends = _graph_ids("key_batch", given, key)
        trained = [x is not None and x.requires_grad for x in (job.weight, job.key_bias)]
        call.describe(
            [query.shape[-2], key.shape[-2], *ends, *key_ends],
            **inputs,
            k=job.k,
            score=score,
            trained=trained,
            is_causal=scope.is_causal,
            exclude_self=scope.exclude_self,
            batch=batch is not None,
        )
    queries, keys, *bounds = call.gathered
    _check_order("batch", *bounds[:2])
    _check_order("key_batch", *bounds[2:])

    ring = Ring(group, keys)
    # Lists merge on the ranks themselves: scaled or activated, distinct ranks could come to tie.
    ranking = job._replace(query_bias=None, row_scale=None, scale=1.0, slope=1.0)
    ranking = ranking._replace(k=min(job.k, sum(keys)))
    first = sum(queries[: ring.rank])
    search = Search(ring, ranking, first, scope.is_causal, batch, key_batch, backend)
    z, indices = RingSelect.apply(search, job.query, job.key, job.weight, job.key_bias)
    return _weights.final_scores(job, z, indices < 0), indices, ring, aligned


def _check_attention(
    inputs: dict[str, Tensor], dropout_p: float, enable_gqa: bool, normalize: str
) -> None:
    query, key, value = inputs.values()
    checks.check_features("value", value, query)
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value must have the {key.shape[-2]} rows of key, got {value.shape[-2]}")
    checks.check_fraction("dropout_p", dropout_p)
    checks.check_flag("enable_gqa", enable_gqa)
    checks.check_choice("normalize", normalize, ("softmax", "sparsemax"))


def topk(
    query: Tensor,
    key: Tensor,
    k: int,
    score: str | Score = "dot",
    scale: float | Tensor | None = None,
    *,
    is_causal: bool = False,
    batch: Tensor | None = None,
    key_batch: Tensor | None = None,
    exclude_self: bool = False,
    group: Any = None,
    backend: str = "auto",
) -> TopK:
    """This rank's rows of `gk.topk` over the rows of all ranks. Indices are global.

    Self, causality and ties go by global row, and `batch` holds global graph ids. The gradient of
    a key reaches the rank that owns it; that of a score's parameters or of `scale` is this rank's
    part of a sum over the ranks.

    Args:
        query: `[..., n_r, d]`, this rank's queries.
        key: `[..., m_r, d]`, this rank's keys.
        group: The process group; all ranks by default.
    """
    scope = Scope(None, is_causal, batch, key_batch, exclude_self=exclude_self)
    inputs = {"query": query, "key": key}
    values, indices, ring, _ = _search(inputs, k, score, scale, scope, group, backend)
    return TopK(values, indices, None, (query.shape[-2], ring.starts[-1]), backend)


def topk_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    k: int,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
    score: str | Score = "dot",
    normalize: str = "softmax",
    batch: Tensor | None = None,
    key_batch: Tensor | None = None,
    exclude_self: bool = False,
    group: Any = None,
    backend: str = "auto",
) -> Tensor:
    """This rank's rows of `gk.topk_attention`. `value` is sharded like `key`; see `topk`."""
    scope = Scope(None, is_causal, batch, key_batch, exclude_self=exclude_self)
    inputs, rule = {"query": query, "key": key, "value": value}, (dropout_p, enable_gqa, normalize)
    scores, indices, ring, aligned = _search(inputs, k, score, scale, scope, group, backend, rule)
    weights = _weights.softmax(scores) if normalize == "softmax" else _weights.sparsemax(scores)
    if dropout_p > 0:
        weights = torch.nn.functional.dropout(weights, dropout_p)
    out = RingAggregate.apply(ring, weights, indices, aligned[2], backend)
    return cast(out, checks.autocast_dtype(query) or query.dtype)


def aggregate(
    weights: Tensor, indices: Tensor, value: Tensor, *, group: Any = None, backend: str = "auto"
) -> Tensor:
    """`out[i] = Σ_j weights[i, j]·value[indices[i, j]]`: a graph convolution on `topk`'s graph.

    Args:
        weights: `[..., n_r, k]`, for this rank's queries.
        indices: Their global neighbours, in the same shape; -1 is skipped.
        value: `[..., m_r, d]`, this rank's rows, with the leading dimensions of `weights`.
    """
    with _together(group, value, 2) as call:
        checks.check_features("value", value)
        checks.check_features("weights", weights)
        checks.check_tensor("weights", weights, checks.FLOATS, value.device)
        checks.check_tensor("indices", indices, checks.INTEGERS, value.device)
        checks.check_choice("backend", backend, backends.NAMES)
        if indices.shape != weights.shape or value.shape[:-2] != weights.shape[:-2]:
            shapes = ", ".join(str(list(x.shape)) for x in (weights, indices, value))
            raise ValueError(
                "weights, indices and value must have the shapes [..., n, k], [..., n, k] and "
                f"[..., m, d], got {shapes}"
            )
        low, high = map(int, indices.aminmax()) if indices.numel() else (-1, -1)
        if low < -1:
            raise IndexError(f"indices must hold global rows or -1, got {low}")
        call.describe([value.shape[-2], high], weights=weights, value=value)
    sizes, highest = call.gathered
    if max(highest) >= sum(sizes):
        raise IndexError(
            f"indices must be below the {sum(sizes)} rows of value, got {max(highest)}"
        )
    out = RingAggregate.apply(Ring(group, sizes), weights, indices.long(), value, backend)
    return cast(out, value.dtype)
