"""Top-k and weighted sums over a ring of ranks, as autograd Functions.

No rank keeps another's keys or values: each backward pass sends the blocks round once more.
"""

from collections.abc import Sequence
from itertools import compress
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ..backends.contracts import Edges, Selection
from ..primitives.edges import aggregate, edge_pairs, ones_column, pair_gradients
from ..primitives.lowering import Scope, lower_spans
from ..primitives.select import run_selection
from .merge import merge_into
from .ring import Ring


class Search(NamedTuple):
    """The arguments of a sharded top-k that have no gradient."""

    ring: Ring
    job: Selection
    """For this rank's queries, without the steps that keep the keys' order, such as the scale."""
    first_query: int
    """The global row of this rank's first query."""
    scope: Scope
    backend: str

    def job_for_block(
        self, start: int, key: Tensor, key_bias: Tensor | None, key_batch: Tensor | None
    ) -> Selection:
        """The job against the block of keys that begins at the global row `start`."""
        n, m, shift = self.job.query.shape[-2], key.shape[-2], self.first_query - start
        exclude_self = self.job.exclude_self and -n < shift < m
        # The kernels find a query's own key by its row, so that row must count from the block's
        # start. Otherwise there are no spans unless needed: the fastest routes take none.
        rows = torch.arange(n, device=key.device) if exclude_self and shift else None
        scope = self.scope._replace(key_batch=key_batch, causal_offset=shift)
        if (spans := lower_spans(self.job.query, m, scope, rows)) is not None:
            own_key = spans[0].add_(shift)
            own_key.masked_fill_((own_key < 0) | (own_key > m), m)
        return self.job._replace(key=key, key_bias=key_bias, exclude_self=exclude_self, spans=spans)


def _edges_into(indices: Tensor, start: int, block: Tensor) -> Edges:
    """The edges that end in a block, as rows of it; the others turn negative, which is padding."""
    local = indices - start
    return Edges(None, local.masked_fill_(local >= block.shape[-2], -1))


def _add(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return part if total is None or part is None else total.add_(part)


class RingSelect(Function):
    """The unscaled scores and the global indices of the best keys of this rank's queries."""

    @staticmethod
    def forward(
        ctx: Any,
        search: Search,
        query: Tensor,
        key: Tensor,
        weight: Tensor | None,
        key_bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        job, key_batch = search.job, search.scope.key_batch
        best: list[Tensor] = []  # scores and indices

        def visit(start: int, block: Sequence[Tensor]) -> Sequence[Tensor]:
            keys, biases, graphs = block
            bias = None if key_bias is None else biases[..., 0]
            own = search.job_for_block(
                start, keys, bias, None if key_batch is None else graphs[:, 0]
            )
            scores, indices, _ = run_selection(own, search.backend)
            if not best:  # the first block may have fewer than k keys
                missing = (0, job.k - indices.shape[-1])
                indices = torch.where(indices < 0, indices, indices + start)
                best.extend((pad(scores, missing, value=-inf), pad(indices, missing, value=-1)))
            elif indices.numel():
                merge_into((best[0], best[1]), (scores, indices), start, search.backend)
            return ()

        nothing = key[..., :0]  # a tensor with no features is not sent
        biases = nothing if key_bias is None else key_bias[..., None]
        graphs = nothing if key_batch is None else key_batch[:, None]
        search.ring.circulate((key, biases, graphs), visit)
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
