"""Pooling that relearns the reduced graph (Eq. 16)."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

import gsl_kernels as gk
from gsl_kernels.ops.sampling import sample_sizes

from ..data.features import to_dense
from .learner import GraphLearner
from .state import Layout, State


def _sort_key(score: Tensor) -> Tensor:
    """Integers below 2³¹ in size, ordered as `score` is."""
    if score.dtype != torch.float32:
        return score.unique(return_inverse=True)[1]
    bits = score.view(torch.int32)  # a sign and a magnitude
    return (bits & 0x7FFFFFFF) * bits.sign()


def best_nodes(score: Tensor, ratio: int | float, layout: Layout) -> tuple[Tensor, Layout]:
    """Each graph's best nodes, best first and ties to the lower index, and their layout."""
    counts, ids = sample_sizes(layout.sizes, ratio), layout.graph_ids
    # One sort of integers, by graph and then by score, is ten times faster than a sort by each.
    order = torch.sub(ids << 32, _sort_key(score.detach())).argsort(stable=True)
    batch, dropped = torch.repeat_interleave(counts), layout.sizes - counts
    dropped_before = (dropped.cumsum(0) - dropped).index_select(0, batch)
    nodes = order.index_select(0, dropped_before.add_(torch.arange(len(batch), device=ids.device)))
    kept_ids = None if layout.batch is None else batch
    kept = Layout(len(nodes), (layout, nodes), kept_ids, layout.num_graphs)
    kept.sizes = counts
    return nodes, kept


class _Gate(torch.autograd.Function):
    """`σ(h·w)·h` and `σ(h·w)` for the distinct rows `h = active[nodes]`, given `logits = active·w`.

    `active` holds the values of `x`, or of its ReLU. Autograd's own backward pass would write
    three gradients the size of `x`, where this one writes one.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        active: Tensor,
        logits: Tensor,
        nodes: Tensor,
        relu: bool,
    ) -> tuple[Tensor, Tensor]:
        kept = active.index_select(0, nodes)
        score = logits.index_select(0, nodes).sigmoid_().to(x.dtype)
        ctx.size, ctx.relu = x.shape[0], relu
        ctx.save_for_backward(kept, score, weight, nodes)
        return kept * score[:, None], score

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_score: Tensor) -> tuple[Tensor | None, ...]:
        kept, score, weight, nodes = ctx.saved_tensors
        padded = kept.new_empty(len(nodes) + 1, kept.shape[1])
        rows = torch.mul(grad, kept, out=padded[:-1])
        grad_logits = (rows.sum(1) + grad_score) * score * (1 - score)
        torch.mul(grad, score[:, None], out=rows)
        rows.addcmul_(grad_logits[:, None], weight.to(rows.dtype))
        if ctx.relu:
            torch.ops.aten.threshold_backward(rows, kept, 0, grad_input=rows)
        padded[-1] = 0  # what the dropped nodes read: a gather is faster than a fill and a scatter
        places = torch.arange(len(nodes), device=nodes.device)
        grad_x = padded.index_select(
            0, nodes.new_full((ctx.size,), len(nodes)).scatter_(0, nodes, places)
        )
        return grad_x, (grad_logits @ kept).to(weight.dtype), None, None, None, None


class GSLPool(nn.Module):
    """Keeps each graph's nodes of highest `σ(wᵀx)`, scales them by it, and learns their graph.

    Args:
        ratio: The fraction of each graph to keep, rounded up (a float), or a count (an int).
        learn: False keeps only the edges among the kept nodes.
        options: The arguments of `GraphLearner`.
    """

    def __init__(
        self, in_channels: int, ratio: int | float = 0.5, *, learn: bool = True, **options: Any
    ) -> None:
        super().__init__()
        if not ratio > 0 or (ratio > 1 and not isinstance(ratio, Integral)):
            raise ValueError(f"ratio must be a fraction in (0, 1] or a count, got {ratio}")
        if not learn and options:
            raise ValueError(f"{next(iter(options))} has no effect with learn=False")
        self.ratio = ratio
        self.weight = nn.Parameter(torch.empty(in_channels))
        self.learner = GraphLearner(in_channels, **options) if learn else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = len(self.weight) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.learner is not None:
            self.learner.reset_parameters()

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        return_regularizer: bool = False,
    ) -> tuple[Tensor, ...]:
        """`x, edge_index, edge_attr, batch, perm, score`, as PyG's `TopKPooling` returns them.

        `edge_attr` holds one weight for each edge. With `return_regularizer`, the term to add to
        the loss comes last.
        """
        state, perm, score = self._pool(State.of(x, edge_index, edge_attr, batch))
        if self.learner is not None:
            state = self.learner.step(state, return_regularizer)
        out = (state.x, *state.graph.to_edge_index(), state.layout.graph_ids, perm, score)
        return (*out, state.penalty()) if return_regularizer else out

    def step(self, state: State, regularize: bool = True, relu: bool = False) -> State:
        """`forward` on a `State`. `relu` pools the ReLU of its features, for less than it costs
        to apply one first."""
        state = self._pool(state, relu)[0]
        return state if self.learner is None else self.learner.step(state, regularize)

    def _pool(self, state: State, relu: bool = False) -> tuple[State, Tensor, Tensor]:
        x, layout, nodes, score = self.keep(state, relu)
        return State(x, state.graph.subgraph(nodes), layout, state.regularizer), nodes, score

    def keep(self, state: State, relu: bool = False) -> tuple[Tensor, Layout, Tensor, Tensor]:
        """The kept nodes' features, layout, indices and scores, for when no layer needs edges."""
        x = to_dense(state.x)
        if x.dim() != 2 or x.shape[1] != len(self.weight):
            raise ValueError(f"x must have shape [nodes, {len(self.weight)}], got {list(x.shape)}")
        active = x.detach().relu() if relu else x.detach()
        # Ranked before the sigmoid, which would round distinct scores to ties.
        logits = gk.scores.row_dot(active, self.weight.detach())
        nodes, layout = best_nodes(logits, self.ratio, state.layout)
        x, score = _Gate.apply(x, self.weight, active, logits, nodes, relu)
        return x, layout, nodes, score

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, ratio={self.ratio}"
