"""Top-k attention on padded batches under several masks at once, which are never merged whole.

Shapes: B sequences, H heads, n queries, m keys.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import weights as _weights
from ..backends.contracts import Edges
from ..backends.dtypes import cast
from ..ops.topk import edge_scores
from ..primitives import checks
from ..primitives.edges import aggregate
from ..primitives.lowering import Scope, plan
from ..primitives.select import run_selection


class Rows(NamedTuple):
    """A boolean mask that is made a few queries at a time."""

    make: Callable[[slice], Tensor]
    heads: int = 1


Mask = Tensor | Rows
"""Has four dimensions, and broadcasts to `[B, H, n, m]`: True where allowed, or floats to add."""

BUDGET = 1 << 21
"""Entries of a merged mask that exist at once, unless `MIN_ROWS` queries need more."""
MIN_ROWS = 64


def row_slices(n: int, entries_per_row: int) -> list[slice]:
    """Cuts the queries so that each part's mask is within the budget."""
    step = max(BUDGET // max(entries_per_row, 1) // MIN_ROWS, 1) * MIN_ROWS
    if n <= step:
        return [slice(0, n)]
    return [slice(start, min(start + step, n)) for start in range(0, n, step)]


def can_inspect(x: Tensor) -> bool:
    """Whether branching on the values of `x` costs no synchronisation and breaks no trace."""
    return x.is_cpu and not (
        torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    )


class Ranges(NamedTuple):
    """Each query sees the keys from `first` up to `last`. The kernels skip all others."""

    first: Tensor
    """`[B or 1, n or 1]`, ascending along the queries."""
    last: Tensor

    @staticmethod
    def causal(n: int, device: torch.device, offset: int | Tensor = 0) -> "Ranges":
        """Query i sees the keys up to i + offset."""
        last = torch.arange(1, n + 1, device=device)[None] + offset
        return Ranges(torch.zeros_like(last), last)

    def within(self, other: "Ranges | None") -> "Ranges":
        if other is None:
            return self
        return Ranges(self.first.maximum(other.first), self.last.minimum(other.last))

    def as_mask(self, n: int, m: int) -> Mask:
        first, last = (x.expand(-1, n)[:, None, :, None] for x in self)
        keys = torch.arange(m, device=first.device)
        return Rows(lambda rows: (first[:, :, rows] <= keys) & (keys < last[:, :, rows]))


def split_padding(mask: Tensor) -> tuple[Ranges | None, list[Mask]]:
    """A `[B, m]` mask of keys, as the range of keys it leaves and whatever that does not say."""
    rest: list[Mask] = [mask[:, None, None]]
    if not mask.numel():
        return None, []
    live = mask if mask.dtype == torch.bool else mask != -inf
    first, after = (x.byte().argmax(1, keepdim=True) for x in (live, live.flip(1)))
    ranges = Ranges(first, (mask.shape[1] - after) * live.any(1, keepdim=True))
    if can_inspect(mask) and not mask.requires_grad:
        plain = mask if mask.dtype == torch.bool else mask == 0
        if int(plain.count_nonzero()) == int((ranges.last - first).sum()):
            rest = []
    return ranges, rest


class Attended(NamedTuple):
    out: Tensor
    """`[B, H, n, d_v]`, in at least float32."""
    weights: Tensor
    """`[B, H, n, k + sinks]`."""
    indices: Tensor
    """`[B, H, n, k]`; -1 in padding."""


def _merge(masks: Sequence[Mask], rows: slice) -> Tensor:
    parts = [
        mask.make(rows)
        if isinstance(mask, Rows)
        else mask
        if mask.shape[2] == 1
        else mask[:, :, rows]
        for mask in masks
    ]
    allowed = [part for part in parts if part.dtype == torch.bool]
    biases = [part for part in parts if part.dtype != torch.bool]
    if not biases:
        return reduce(torch.logical_and, allowed)
    bias = reduce(torch.add, biases)
    return bias.where(reduce(torch.logical_and, allowed), -inf) if allowed else bias


def _read(bias: Tensor, indices: Tensor) -> Tensor:
    """The entries of `bias` on the edges. `gather` would expand its gradient to `[B, H, n, m]`."""
    b, h, i = (torch.arange(size, device=bias.device) for size in bias.shape[:3])
    j = indices.clamp(0, bias.shape[3] - 1)
    return bias[b[:, None, None, None], h[:, None, None], i[:, None], j]


def _end_to_end(x: Tensor) -> Tensor:
    """`[H, B·rows, d]`: the sequences as one, so that each can have ranges of its own."""
    return x.transpose(0, 1).flatten(1, 2)


def _spans(ranges: Ranges, size: int, n: int, m: int) -> tuple[Tensor, Tensor]:
    """The kernels' spans for sequences laid end to end, and each sequence's first key."""
    start = torch.arange(size, device=ranges.first.device)[:, None] * m
    first = ranges.first.clamp(0, m)
    bounds = [(x + start).expand(-1, n).flatten() for x in (first, ranges.last.clamp_max(m))]
    row = torch.arange(size * n, device=start.device)
    return torch.stack((row, bounds[0], bounds[1].maximum(bounds[0]))), start


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    k: int,
    ranges: Ranges | None,
    masks: Sequence[Mask],
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
    need_indices: bool = False,
) -> Attended:
    """Softmax attention over each query's best `k` keys among those that all the rules allow.

    Args:
        query: `[B, H, n, d]`. `key` and `value` may have a divisor of H heads.
        softcap: Kept scores become `softcap·tanh(score / softcap)` before masks are added.
        sinks: `[B, H, n, sinks]`: scores that join the softmax beside the k, with no value.
        need_indices: Without it, `indices` may be numbered over the whole batch.
    """
    (size, heads, n, d), m = query.shape, key.shape[2]
    k, scale = min(k, max(m, 1)), d**-0.5 if scale is None else scale
    tensors = [mask for mask in masks if isinstance(mask, Tensor)]
    biases = [mask for mask in tensors if mask.dtype != torch.bool]
    whole = len(masks) == len(tensors) <= 1 and not (softcap and biases)
    mask, spans, start = tensors[0] if whole and tensors else None, None, None
    if ranges is not None and whole and (mask is None or mask.shape[1] == mask.shape[2] == 1):
        spans, start = _spans(ranges, size, n, m)
        query, key, value = _end_to_end(query), _end_to_end(key), _end_to_end(value)
        sinks = None if sinks is None else _end_to_end(sinks)
        mask = None if mask is None else mask.expand(size, 1, 1, m).reshape(1, size * m)
    elif ranges is not None:
        masks, whole = [*masks, ranges.as_mask(n, m)], False
    # The forward and the backward pass would each make these copies.
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()

    def choose(query: Tensor, mask: Tensor | None, softmax: bool) -> tuple[Tensor, Tensor, Tensor]:
        job = plan(query, key, k, "dot", scale, Scope(mask), backend, softmax).job
        return run_selection(job._replace(spans=spans), backend)

    fused = whole and not softcap and sinks is None
    if whole:
        scores, indices, weights = choose(query, mask, fused)
    else:
        depth = max(x.heads if isinstance(x, Rows) else x.shape[1] for x in masks)
        with torch.no_grad():  # autograd would keep every part of the mask
            parts = [
                choose(query[:, :, rows], _merge(masks, rows), False)[1]
                for rows in row_slices(n, size * depth * m)
            ]
        indices = torch.cat(parts, 2)
        shared = query.reshape(size, key.shape[1], heads // key.shape[1] * n, d)
        edges = indices.view(*shared.shape[:-1], indices.shape[-1])
        scores = edge_scores(shared, key, edges, scale=scale, backend=backend).view_as(indices)
    if not fused:
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        if not whole and indices.numel():
            scores = reduce(torch.add, [_read(bias, indices) for bias in biases], scores)
        scores = scores.masked_fill(indices < 0, -inf)
        if sinks is None:
            weights = _weights.softmax(scores)
        else:
            weights = torch.cat((scores, sinks.to(scores.dtype)), -1).softmax(-1)
    if dropout > 0:
        weights = torch.nn.functional.dropout(weights, dropout)
    kept = weights if sinks is None else weights[..., : indices.shape[-1]]
    out = aggregate(kept, value, Edges(None, indices), indices.shape[:-1], backend)
    if start is None:
        return Attended(out, weights, indices)
    out, weights, indices = (
        x.unflatten(1, (size, n)).transpose(0, 1) for x in (out, weights, indices)
    )
    if need_indices:
        indices = (indices - start[:, :, None, None]).clamp_min(-1)
    return Attended(out, weights, indices)


def merge_heads(out: Tensor, like: Tensor) -> Tensor:
    """`[B, n, H, d_v]`, contiguous, in the dtype that torch's attention gives for `like`."""
    return cast(out.transpose(1, 2), checks.autocast_dtype(like) or like.dtype).contiguous()
