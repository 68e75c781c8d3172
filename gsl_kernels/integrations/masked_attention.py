"""Top-k attention on padded batches, under several masks that are never merged whole.

Shapes: B sequences, H heads, n queries, m keys. A mask has four dimensions and broadcasts to
`[B, H, n, m]`: it is True where a key is allowed, or holds floats to add to the scores.
"""

from collections.abc import Sequence
from functools import reduce
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.contracts import Edges, note_mean_span
from ..backends.dtypes import accumulator
from ..backends.weights import softmax
from ..ops.attention import attention_scale
from ..primitives.attend import attention_output, run_attention
from ..primitives.edges import aggregate
from ..primitives.indices import stack_spans
from ..primitives.lowering import Scope, plan
from ..primitives.registration import has_values, operator
from ..primitives.select import rescore, run_selection

BUDGET = 1 << 21
"""Entries of a merged mask that exist at once, unless `MIN_ROWS` queries need more."""
MIN_ROWS = 64
GPU_BUDGETS = 32
"""A GPU takes so many budgets at once: each part costs it launches and a pass over the keys."""


def row_slices(n: int, entries_per_row: int) -> list[slice]:
    """Cuts the queries into parts whose masks are within the budget."""
    step = max(BUDGET // max(entries_per_row, 1) // MIN_ROWS, 1) * MIN_ROWS
    return [slice(start, min(start + step, n)) for start in range(0, max(n, 1), step)]


def is_eager(x: Tensor) -> bool:
    """Whether `x` is an ordinary tensor, outside any trace or `torch.func` transform."""
    return has_values(x) and type(x) is Tensor and not torch.jit.is_tracing()


def can_inspect(x: Tensor) -> bool:
    """Whether branching on the values of `x` breaks no trace and waits for no GPU."""
    return x.is_cpu and is_eager(x)


class KeyRanges(NamedTuple):
    """Each query sees the keys j with `first <= j < last`. The kernels skip all others."""

    first: Tensor
    """`[B or 1, n or 1]`, ascending along the queries."""
    last: Tensor

    @staticmethod
    def causal(
        n: int, device: torch.device, offset: int | Tensor = 0, window: int | None = None
    ) -> "KeyRanges":
        """Query i sees the keys up to i + offset, or only the last `window` of them."""
        last = torch.arange(1, n + 1, device=device)[None] + offset
        return KeyRanges(torch.zeros_like(last) if window is None else last - window, last)

    def intersect(self, other: "KeyRanges | None") -> "KeyRanges":
        """The keys that both allow. None allows all."""
        if other is None:
            return self
        return KeyRanges(self.first.maximum(other.first), self.last.minimum(other.last))


def split_padding(mask: Tensor) -> tuple[KeyRanges | None, list[Tensor]]:
    """Splits a `[B, m]` mask of keys into the range between its padded ends, and a list that
    holds the mask itself if it has holes or biases inside that range."""
    if not mask.numel():
        return None, []
    allowed = mask if mask.dtype == torch.bool else mask != -inf
    before, after = (x.byte().argmax(1, keepdim=True) for x in (allowed, allowed.flip(1)))
    ranges = KeyRanges(before, (mask.shape[1] - after) * allowed.any(1, keepdim=True))
    if can_inspect(mask) and not mask.requires_grad:
        unbiased = mask if mask.dtype == torch.bool else mask == 0
        if int(unbiased.count_nonzero()) == int((ranges.last - ranges.first).sum()):
            return ranges, []
    return ranges, [mask[:, None, None]]


def _like_indices(query: Tensor, key: Tensor, k: int, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:-1], torch.sym_min(k, key.shape[2])), dtype=torch.int64)


@operator(_like_indices)
def select_under_masks(
    query: Tensor,
    key: Tensor,
    k: int,
    scale: float,
    masks: list[Tensor],
    forbidden: Tensor | None,
    ranges: list[Tensor],
    backend: str,
) -> Tensor:
    """The indices of each query's best keys, with the masks merged a few queries at a time.

    It is a registered op because a trace would unroll the loop, and so hold for one length only.
    """
    (size, _, n, _), m = query.shape, key.shape[2]
    heads = max((x.shape[1] for x in (*masks, forbidden) if x is not None), default=1)
    keys, found = torch.arange(m, device=key.device), []
    for rows in row_slices(n, size * heads * m // (1 if key.is_cpu else GPU_BUDGETS)):
        parts = [x if x.shape[2] == 1 else x[:, :, rows] for x in masks]
        if forbidden is not None:
            parts.append(~forbidden[:, :, rows])
        if ranges:
            first, last = (x.expand(-1, n)[:, None, rows, None] for x in ranges)
            parts.append((first <= keys) & (keys < last))
        job = plan(query[:, :, rows], key, k, "dot", scale, Scope(_merge(parts)), backend).job
        found.append(run_selection(job, backend)[1])
    return torch.cat(found, 2)


def _merge(masks: Sequence[Tensor]) -> Tensor:
    allowed = [mask for mask in masks if mask.dtype == torch.bool]
    biases = [mask for mask in masks if mask.dtype != torch.bool]
    if not biases:
        return reduce(torch.logical_and, allowed)
    bias = reduce(torch.add, biases)
    return bias.where(reduce(torch.logical_and, allowed), -inf) if allowed else bias


def _bias_on_edges(bias: Tensor, indices: Tensor) -> Tensor:
    """The entries of `bias` at `indices`. `gather` would expand its gradient to `[B, H, n, m]`."""
    b, h, i = (torch.arange(size, device=bias.device) for size in bias.shape[:3])
    j = indices.clamp(0, bias.shape[3] - 1)
    return bias[b[:, None, None, None], h[:, None, None], i[:, None], j]


def _end_to_end(x: Tensor) -> Tensor:
    """`[H, B·rows, d]`: the sequences as one, since all heads share the kernels' ranges."""
    return x.transpose(0, 1).flatten(1, 2)


def _spans(ranges: KeyRanges, start: Tensor, n: int, m: int) -> Tensor:
    """The kernels' spans for sequences laid end to end, whose keys begin at `start`, `[B, 1]`."""
    first, last = ((x.clamp(0, m) + start).expand(-1, n).flatten() for x in ranges)
    spans = stack_spans(torch.arange(first.shape[0], device=start.device), first, last)
    return note_mean_span(spans, m) if is_eager(spans) else spans


class Attended(NamedTuple):
    """The result of `attend`."""

    out: Tensor
    """`[B, H, n, d_v]`, in at least float32."""
    weights: Tensor
    """`[B, H, n, k + sinks]`."""
    indices: Tensor
    """`[B, H, n, k]`; -1 in padding."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    k: int,
    ranges: KeyRanges | None,
    masks: Sequence[Tensor],
    *,
    forbidden: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
    need_indices: bool = False,
) -> Attended:
    """Softmax attention over each query's best `k` keys among those that every mask allows.

    Args:
        query: `[B, H, n, d]`. `key` and `value` may have a divisor of H heads.
        forbidden: A boolean mask in which True forbids, with a row for each query.
        softcap: Kept scores become `softcap·tanh(score / softcap)` before masks are added.
        sinks: `[B, H, n, sinks]`: scores that join the softmax beside the k, with no value.
        need_indices: Without it, `indices` may be numbered over the whole batch; and without
            `sinks` either, it and `weights` may be empty.
    """
    (size, _, n, _), m = query.shape, key.shape[2]
    scale = attention_scale(scale, "dot", query)
    biases = [mask for mask in masks if mask.dtype != torch.bool]
    # The kernels read one mask. Beside ranges, it must be the same for all heads and queries.
    one_call = forbidden is None and len(masks) <= 1 and not (softcap and biases)
    mask, spans, start = masks[0] if masks else None, None, None
    if ranges is not None and mask is not None:
        one_call = one_call and mask.shape[1] == 1 and mask.shape[2] == 1
    if ranges is not None and one_call:
        start = torch.arange(size, device=key.device)[:, None] * m
        spans, k = _spans(ranges, start, n, m), min(k, max(m, 1))
        query, key, value = _end_to_end(query), _end_to_end(key), _end_to_end(value)
        sinks = None if sinks is None else _end_to_end(sinks)
        mask = None if mask is None else mask.expand(size, 1, 1, m).reshape(1, size * m)
    # The forward and the backward pass would each make these copies.
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()

    fused_softmax = one_call and not softcap and sinks is None
    one_op = fused_softmax and dropout == 0
    if one_call:
        job = plan(query, key, k, "dot", scale, Scope(mask), backend, fused_softmax).job
        job = job._replace(spans=spans)
        if one_op and not need_indices:
            out = attention_output(job, value, accumulator(value.dtype), backend)
            weights = indices = out[..., :0]
        elif one_op:
            out, _, indices, weights = run_attention(job, value, accumulator(value.dtype), backend)
        else:
            scores, indices, weights = run_selection(job, backend)
    else:
        indices = select_under_masks(
            *(query.detach(), key.detach(), k, scale, [mask.detach() for mask in masks]),
            *(forbidden, list(ranges or ()), backend),
        )
        job = plan(query, key, 1, "dot", scale, Scope(), backend).job
        scores = rescore(job, indices, backend)
    if not fused_softmax:
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        if not one_call and m > 0:
            scores = reduce(torch.add, [_bias_on_edges(bias, indices) for bias in biases], scores)
        weights = _softmax(scores.masked_fill(indices < 0, -inf), sinks)
    if dropout > 0:
        weights = torch.nn.functional.dropout(weights, dropout)
    if not one_op:
        kept = weights if sinks is None else weights[..., : -sinks.shape[-1]]
        out = aggregate(kept, value, Edges(None, indices), indices.shape[:-1], backend)
    if start is None:
        return Attended(out, weights, indices)
    out, weights, indices = (
        x.unflatten(1, (size, n)).transpose(0, 1) for x in (out, weights, indices)
    )
    if need_indices:
        indices = (indices - start[:, :, None, None]).clamp_min(-1)
    return Attended(out, weights, indices)


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return softmax(scores)
    scores = torch.cat((scores, sinks.to(scores.dtype)), -1)
    empty = (scores == -inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
