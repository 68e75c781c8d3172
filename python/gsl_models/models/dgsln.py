"""DGSLN_n, DGSLN_g and DGSLN_h. Each ablation of the paper is a setting."""

from dataclasses import dataclass
from operator import is_not
from typing import Any, Literal

import torch
from torch import nn
from torch_geometric.data import Data

import gsl_kernels as gk

from ..data import GraphSet
from ..data.features import dropout
from ..nn import Context, GraphLearner, GSLConv, GSLPool, Regularizer, State
from .base import Output
from .registry import ModelSpec, register
from .settings import Shape, Unused, added, bounded, needs
from .stack import PoolSettings, Stack, StackSettings, head, layer_widths


@dataclass(frozen=True)
class DGSLNSettings(StackSettings, PoolSettings):
    """See `GraphLearner`, `GSLConv`, `GSLPool` and `Regularizer` for the fields they share."""

    pooling: Literal["none", "global", "hierarchical"] = "none"
    conv: Literal["gcn", "gat", "sage", "gin"] = "gcn"
    k: int = bounded(4, 1)
    score: Literal["additive", "gatv2", "mlp", "weighted-cosine", "cosine", "l2", "dot"] = (
        "additive"
    )
    projection: int = bounded(16)
    share_weight: bool = True
    """With conv="gcn", score the convolution's own `x @ W` in place of a projection."""
    scale: float = bounded(1.0)
    sample: int | float | None = bounded(None)
    sparsifier: Literal["topk", "dense", "sparsemax", "knn"] = "topk"
    ties: Literal["first", "all"] = "first"
    fusion: Literal["scalar", "feature", "node", "average", "learned"] = "scalar"
    gate: float = bounded(0.2)
    fixed_graph: bool = False
    """Learn one graph from the input features, and none in later layers."""
    initial_k: int = bounded(10)
    """Data with no edges starts from each node's nearest this many; 0 starts from no graph."""
    smoothness: float = bounded(5e-4)
    barrier: float = bounded(0.1)
    frobenius: float = bounded(0.01)
    divergence: Literal["squared", "kl"] = "squared"
    reduction: Literal["mean", "sum"] = "mean"
    symmetric: bool = added(False)
    context: int = added(0, 0)
    """The first learner scores a `Context` of this width, in place of its layer's input."""
    hops: int = added(2, 0)

    def unused(self, shape: Shape) -> Unused:
        relearns = not self.fixed_graph and self.layers > 1
        convs_learn, pools_learn = (
            relearns or not self.context,
            relearns and self.pooling == "hierarchical",
        )
        shared = self.share_weight and self.conv == "gcn"
        trains_graph = convs_learn or self.score not in ("cosine", "l2", "dot")
        terms = ("smoothness", "barrier", "frobenius", "divergence", "reduction")
        return (
            super().unused(shape)
            | needs(self.pooling != "none", "a model that pools", "ratio")
            | needs(self.sparsifier in ("topk", "knn"), "sparsifier=topk or knn", "k")
            | needs(self.sparsifier == "topk", "sparsifier=topk", "ties")
            | needs(self.fusion not in ("average", "learned"), "a fusion with gates", "gate")
            | needs(not shape.has_edges, "data with no edges", "initial_k")
            | needs(self.context, "a context", "hops")
            | needs(convs_learn and self.conv == "gcn", "a learner before a GCN", "share_weight")
            | needs(
                pools_learn or (convs_learn and not shared),
                "share_weight=false, and a learner that scores its layer's input",
                "projection",
            )
            | needs(trains_graph, "a graph that training changes, unlike a fixed context's", *terms)
            | needs(trains_graph and self.smoothness, "a smoothness loss", "divergence")
        )


def _learner_options(shape: Shape, settings: DGSLNSettings) -> dict[str, Any]:
    names = (
        *("k", "score", "projection", "scale", "sample"),
        *("sparsifier", "ties", "symmetric", "fusion", "gate"),
    )
    terms = ("smoothness", "barrier", "frobenius", "divergence", "reduction")
    regularizer = Regularizer(**{name: getattr(settings, name) for name in terms})
    options = {name: getattr(settings, name) for name in names}
    options["ties"] = settings.ties if settings.sparsifier == "topk" else "first"
    return {**options, "num_nodes": shape.num_nodes, "regularizer": regularizer}


class DGSLN(Stack):
    """Stacked `GSLConv` layers; for graph tasks, with `GSLPool` as `settings.pooling` says."""

    settings: DGSLNSettings

    def __init__(self, shape: Shape, settings: DGSLNSettings) -> None:
        super().__init__(shape, settings)
        if shape.level == "node" and settings.pooling != "none":
            raise ValueError("pooling is for graph tasks: it needs a data set of graphs")
        options, relearn = _learner_options(shape, settings), not settings.fixed_graph
        shared = settings.share_weight and settings.conv == "gcn"
        own = dict(options, share_weight=True, projection=0) if shared else options
        self.context = self.learner = None
        if settings.context:
            self.context = Context(shape.features, settings.context, settings.hops)
            direct: dict[str, Any] = options | {"projection": 0}
            self.learner = GraphLearner(self.context.width, **direct)
        self.convs: Any = nn.ModuleList(
            GSLConv(*widths, settings.conv, **own)
            if (relearn if depth else not self.learner)
            else GSLConv(*widths, settings.conv, learn=False)
            for depth, widths in enumerate(layer_widths(shape, settings))
        )
        count = {"none": 0, "global": 1, "hierarchical": settings.layers}[settings.pooling]
        width = settings.hidden * (settings.layers if settings.pooling == "global" else 1)
        # No layer follows the last pooling, so a graph learned there would go unused.
        self.pools: Any = nn.ModuleList(
            GSLPool(width, settings.ratio, learn=relearn and depth < count - 1, **options)
            for depth in range(count)
        )
        self.head = head(2 * width, shape, settings) if shape.level == "graph" else None

    def fit_inputs(self, data: Data | GraphSet) -> None:
        super().fit_inputs(data)
        if self.context is not None:
            self.context.fit(self.scaled(data.x), words=self.settings.scaling == "rows")

    def prepare(self, data: Data) -> State:
        state, k = super().prepare(data), self.settings.initial_k
        if self.shape.has_edges or not k or state.layout.edge_index.numel():
            return state
        x, layout = state.x, state.layout
        nearest = gk.topk(x, x, k, "cosine", batch=layout.batch, exclude_self=True)
        edges = nearest.graph().to_edge_index()[0]
        edges = torch.cat((edges, edges.flip(0)), 1)
        weights = nearest.values.new_full(edges.shape[1:], 0.5)
        return State.of(state.x, edges, weights, layout.batch, layout.num_graphs)

    def run(self, state: State) -> Output:
        regularize = self.regularizing
        if self.learner is not None:
            state = self._learn_from_context(state)
        if self.head is not None:
            return self._run_graphs(state, regularize, self.head)
        for depth, conv in enumerate(self.convs):
            hidden = nn.functional.leaky_relu_(state.x) if depth else state.x
            state = state._replace(x=dropout(hidden, self.settings.dropout, self.training))
            state = conv.step(state, regularize)
            if depth < len(self.norms):
                state = state._replace(x=self.hidden_output(depth, hidden, state.x))
        penalty = self.disagreement(state.x, state.graph) if regularize else 0.0
        return Output(state.x, state.regularizer + penalty, state.graph, hidden)

    def _learn_from_context(self, state: State) -> State:
        """The context is constant, and so is its graph under a score with no parameters: a
        prepared state keeps them."""
        context, learner, layout = self.context, self.learner, state.layout
        assert context is not None and learner is not None
        sources = (context, state.x, state.graph)
        kept = layout.cache.get("context")
        if kept is None or any(map(is_not, kept[0], sources)):
            view = context(state)
            kept = sources, view, learner.learn(view, layout) if learner.is_constant else None
            if not view.requires_grad:
                layout.cache["context"] = kept
        _, view, learned = kept
        regularize = self.regularizing and learned is None  # else its terms are constants too
        seen = learner.step(state._replace(x=view), regularize, learned=learned)
        return seen._replace(x=state.x)

    def _run_graphs(self, state: State, regularize: bool, classify: nn.Module) -> Output:
        pooling, outputs, graph = self.settings.pooling, [], state.graph
        for depth, conv in enumerate(self.convs):
            before, state = state.x, conv.step(state, regularize)
            state = state._replace(x=self.hidden_output(depth, before, state.x))
            if depth == 0 or pooling != "hierarchical":
                graph = state.graph
            if pooling != "hierarchical":
                outputs.append(state.x.relu_())
            elif depth < len(self.convs) - 1:
                state = self.pools[depth].step(state, regularize, relu=True)
                outputs.append(self.read(state.x, state.layout))
        if pooling == "hierarchical":
            summary = sum(outputs, self.read(*self.pools[-1].keep(state, relu=True)[:2]))
        elif pooling == "global":
            summary = self.read(*self.pools[0].keep(state._replace(x=torch.cat(outputs, 1)))[:2])
        else:
            summary = self.read(state.x, state.layout)
        return Output(classify(summary), state.regularizer, graph, summary)


for _name, _pooling in (("dgsln", "none"), ("dgsln-g", "global"), ("dgsln-h", "hierarchical")):
    _levels = ("node", "graph") if _pooling == "none" else ("graph",)
    for _suffix, _sample in (("", None), ("-fast", 0.4)):
        _fixed = {"pooling": _pooling, "sample": _sample}
        register(ModelSpec(_name + _suffix, DGSLNSettings, DGSLN, {}, _fixed, _levels))
