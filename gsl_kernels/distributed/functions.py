"""Select and aggregate on a ring. Each backward pass sends the blocks round once more."""

from collections.abc import Sequence
from itertools import compress
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from ..backends.contracts import Edges, Selection
from ..primitives.edges import aggregate, edge_pairs, ones_column, pair_gradients
from ..primitives.select import run_selection
from .merge import merge_into
from .ring import Ring


class Search(NamedTuple):
    """All of a sharded selection that has no gradient."""

    ring: Ring
    job: Selection
    """For the local rows, with nothing in it that changes a rank: scale 1, slope 1, no u."""
    first_query: int
    is_causal: bool
    batch: Tensor | None
    key_batch: Tensor | None
    backend: str

    def against(
        self, start: int, key: Tensor, key_bias: Tensor | None, key_batch: Tensor
    ) -> Selection:
        """The job for the block of keys that begins at the global row `start`."""
        n, m, shift = self.job.query.shape[-2], key.shape[-2], self.first_query - start
        exclude_self = self.job.exclude_self and -n < shift < m
        job = self.job._replace(key=key, key_bias=key_bias, exclude_self=exclude_self)
        if self.batch is None and not self.is_causal and not (exclude_self and shift):
            return job  # the kernels' fastest routes take no spans
        row = torch.arange(shift, shift + n, device=key.device)
        if self.batch is not None:
            first = torch.searchsorted(key_batch, self.batch)
            last = torch.searchsorted(key_batch, self.batch, right=True)
        else:
            first, last = torch.zeros_like(row), torch.full_like(row, m)
        if self.is_causal:
            last = last.minimum(row + 1).maximum(first)
        row = row.masked_fill((row < 0) | (row > m), m)
        return job._replace(spans=torch.stack((row, first, last)))


def _edges_into(indices: Tensor, start: int, block: Tensor) -> Edges:
    """The edges that end in a block, as rows of it; the others turn negative, which is padding."""
    local = indices - start
    return Edges(None, local.masked_fill_(local >= block.shape[-2], -1))


def _add(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return part if total is None or part is None else total.add_(part)


class RingSelect(Function):
    """The ranks `pair + v` and global indices of each local query's best keys."""

    @staticmethod
    def forward(
        ctx: Any,
        search: Search,
        query: Tensor,
        key: Tensor,
        weight: Tensor | None,
        key_bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        job = search.job
        best: list[Tensor] = []

        def visit(start: int, block: Sequence[Tensor]) -> Sequence[Tensor]:
            keys, bias, graphs = block
            own = search.against(
                start, keys, None if key_bias is None else bias[..., 0], graphs.flatten()
            )
            ranks, at, _ = run_selection(own, search.backend)
            if not best:
                missing = (0, job.k - at.shape[-1])
                at = torch.where(at < 0, at, at + start)
                pad = torch.nn.functional.pad
                best.extend((pad(ranks, missing, value=-inf), pad(at, missing, value=-1)))
            elif at.numel():
                merge_into((best[0], best[1]), (ranks, at), start, search.backend)
            return ()

        nothing = key[..., :0]
        bias = nothing if key_bias is None else key_bias[..., None]
        graphs = nothing if search.key_batch is None else search.key_batch[:, None]
        search.ring.circulate((key, bias, graphs), visit)
        ctx.ring, ctx.pair, ctx.backend = search.ring, job.pair, search.backend
        ctx.save_for_backward(query, key, weight, best[1])
        ctx.mark_non_differentiable(best[1])
        return best[0], best[1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, weight, indices = ctx.saved_tensors
        _, *wanted, needs_bias = ctx.needs_input_grad
        needs = set(compress(("query", "key", "weight"), wanted))
        grad, grad_query, grad_weight = grad.contiguous(), None, None

        def visit(start: int, block: Sequence[Tensor]) -> Sequence[Tensor]:
            nonlocal grad_query, grad_weight
            (keys,), backend = block, ctx.backend
            edges = _edges_into(indices, start, keys)
            parts = pair_gradients(ctx.pair, grad, query, keys, weight, edges, needs, backend)
            grad_query = _add(grad_query, parts.get("query"))
            grad_weight = _add(grad_weight, parts.get("weight"))
            grad_bias = nothing = keys.new_empty((*keys.shape[:-1], 0))
            if needs_bias:
                ones = ones_column(grad, edges)
                grad_bias = aggregate(grad, ones, edges, keys.shape[:-1], backend, True)
            grad_keys = parts.get("key")
            return nothing if grad_keys is None else grad_keys, grad_bias

        grad_key, grad_bias = ctx.ring.circulate((key,), visit)
        grad_bias = grad_bias[..., 0] if needs_bias else None
        return None, grad_query, grad_key if "key" in needs else None, grad_weight, grad_bias


class RingAggregate(Function):
    """`Σ weights·value[indices]`, for global indices and the local rows of `value`."""

    @staticmethod
    def forward(
        ctx: Any, ring: Ring, weights: Tensor, indices: Tensor, value: Tensor, backend: str
    ) -> Tensor:
        ctx.ring, ctx.backend = ring, backend
        ctx.save_for_backward(weights, indices, value)
        out: Any = None

        def visit(start: int, block: Sequence[Tensor]) -> Sequence[Tensor]:
            nonlocal out
            edges = _edges_into(indices, start, block[0])
            out = _add(out, aggregate(weights, block[0], edges, indices.shape[:-1], backend))
            return ()

        ring.circulate((value,), visit)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, indices, value = ctx.saved_tensors
        _, needs_weights, _, needs_value, _ = ctx.needs_input_grad
        grad, grad_weights = grad.contiguous(), None

        def visit(start: int, block: Sequence[Tensor]) -> Sequence[Tensor]:
            nonlocal grad_weights
            (values,), backend = block, ctx.backend
            edges = _edges_into(indices, start, values)
            if needs_weights:
                part = edge_pairs("dot", grad, values, None, *edges, backend)
                grad_weights = _add(grad_weights, part)
            if not needs_value:
                return ()
            return (aggregate(weights, grad, edges, values.shape[:-1], backend, True),)

        totals = ctx.ring.circulate((value if needs_weights else value[..., :0],), visit)
        return None, grad_weights, None, totals[0] if needs_value else None, None
