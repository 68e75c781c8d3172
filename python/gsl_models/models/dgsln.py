"""DGSLN_n, DGSLN_g and DGSLN_h. Each ablation of the paper is a setting."""

from dataclasses import asdict, dataclass, fields
from inspect import signature
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

import gsl_kernels as gk

from ..data import GraphSet
from ..nn import Context, GraphLearner, GSLConv, GSLPool, Regularizer, State
from ..nn.initial import knn_graph
from .base import Output
from .registry import ModelSpec, register
from .settings import Shape, Unused, added, bounded, needs, recall_field
from .stack import PoolSettings, Stack, StackSettings, head, layer_widths

ScoreName = Literal["additive", "gatv2", "mlp", "weighted-cosine", "cosine", "l2", "dot"]


@dataclass(frozen=True)
class DGSLNSettings(StackSettings, PoolSettings):
    """The settings of the `dgsln` models, beside those of `StackSettings` and `PoolSettings`.

    Examples:
        >>> from gsl_models.models import DGSLNSettings
        >>> DGSLNSettings(k=8, score="cosine").fusion
        'scalar'
    """

    pooling: Literal["none", "global", "hierarchical"] = "none"
    """For graph tasks: pool never (DGSLN_n), once at the end (_g), or after each layer (_h)."""
    conv: Literal["gcn", "gat", "sage", "gin"] = "gcn"
    """The convolution that runs on the fused graph."""
    k: int = bounded(4, 1)
    """The learned neighbours of each node, itself among the candidates."""
    score: ScoreName = "additive"
    """How a pair of nodes is scored. Under the paper's "additive", all pick the same neighbours."""
    projection: int = bounded(16)
    """The width of a learned linear map that is applied before scoring; 0 for none."""
    share_weight: bool = True
    """With conv="gcn", score the convolution's own `x @ W` in place of a projection."""
    scale: float = bounded(1.0)
    """A factor on the scores. A larger one puts more weight on the best neighbours."""
    sample: int | float | None = bounded(None)
    """Give learned edges only to this count or fraction of the nodes: those of lowest degree."""
    sparsifier: Literal["topk", "dense", "sparsemax", "knn"] = "topk"
    """How a row of scores becomes edge weights; see `GraphLearner`."""
    ties: Literal["first", "all"] = "first"
    """Keep exactly `k` neighbours, or also all that tie with the `k`-th."""
    fusion: Literal["scalar", "feature", "node", "average", "learned"] = "scalar"
    """How the learned graph is mixed with the one before it; see `GraphLearner`."""
    gate: float = bounded(0.2)
    """The starting weight of the learned graph in that mix. The other's starts at 1."""
    fixed_graph: bool = False
    """Learn one graph from the input features, and none in later layers."""
    initial_k: int = bounded(10)
    """Data with no edges starts from each node's nearest this many; 0 starts from no graph."""
    smoothness: float = bounded(5e-4)
    """The weight of the loss on learned edges between nodes whose features differ (λ₀)."""
    barrier: float = bounded(0.1)
    """The weight of the loss on nodes of low degree, which keeps the graph connected (λ₁)."""
    frobenius: float = bounded(0.01)
    """The weight of the loss on squared edge weights, which spreads each row's weight (λ₂)."""
    divergence: Literal["squared", "kl"] = "squared"
    """The difference between two nodes in the smoothness loss."""
    reduction: Literal["mean", "sum"] = "mean"
    """How those three losses are reduced over a graph's nodes."""
    symmetric: bool = added(False)
    """Fuse (S + Sᵀ)/2, so that a node also hears from those that chose it."""
    context: int = added(0, 0)
    """The first learner scores a `Context` of this width, in place of its layer's input."""
    hops: int = added(2, 0)
    """The steps over the given graph that the context takes."""
    recall: float = recall_field()
    """The share of the true neighbours that a search must find. Below 1, it is quicker."""

    def unused(self, shape: Shape) -> Unused:
        relearns = not self.fixed_graph and self.layers > 1
        convs_learn = relearns or not self.context
        pools_learn = relearns and self.pooling == "hierarchical"
        shared = self.share_weight and self.conv == "gcn"
        trains_graph = convs_learn or self.score not in ("cosine", "l2", "dot")
        searches = self.sparsifier == "topk" and self.ties == "first"
        terms = ("smoothness", "barrier", "frobenius", "divergence", "reduction")
        return (
            super().unused(shape)
            | needs(self.pooling != "none", "a model that pools", "ratio")
            | needs(self.sparsifier in ("topk", "knn"), "sparsifier=topk or knn", "k")
            | needs(self.sparsifier == "topk", "sparsifier=topk", "ties")
            | needs(self.fusion not in ("average", "learned"), "a fusion with gates", "gate")
            | needs(not shape.has_edges, "data with no edges", "initial_k")
            | needs(self.context, "a context", "hops")
            | needs(searches or not shape.has_edges, "sparsifier=topk and ties=first", "recall")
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
    """The arguments of `GraphLearner`, most of which are settings of the same names."""
    values = asdict(settings)
    terms = {term.name: values[term.name] for term in fields(Regularizer)}
    options = {name: values[name] for name in signature(GraphLearner).parameters if name in values}
    options["ties"] = settings.ties if settings.sparsifier == "topk" else "first"
    return {**options, "num_nodes": shape.num_nodes, "regularizer": Regularizer(**terms)}


class DGSLN(Stack):
    """Stacked `GSLConv` layers; for graph tasks, with `GSLPool` as `settings.pooling` says.

    Args:
        shape: The sizes of the data.
        settings: The variant, and its hyperparameters.

    Examples:
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.data import Data
        >>> from gsl_models.models import DGSLNSettings, Shape
        >>> model = gm.DGSLN(Shape(features=8, outputs=3), DGSLNSettings(k=2))
        >>> output = model(Data(torch.randn(10, 8), torch.randint(10, (2, 30))))
        >>> output.logits.shape, output.graph.shape
        (torch.Size([10, 3]), (10, 10))
    """

    settings: DGSLNSettings

    def __init__(self, shape: Shape, settings: DGSLNSettings) -> None:
        super().__init__(shape, settings)
        if shape.level == "node" and settings.pooling != "none":
            raise ValueError("pooling is for graph tasks: it needs a data set of graphs")
        options, fixed = _learner_options(shape, settings), {"learn": False}
        self.context = self.learner = None
        if settings.context:
            self.context = Context(shape.features, settings.context, settings.hops)
            unprojected: dict[str, Any] = options | {"projection": 0}
            self.learner = GraphLearner(self.context.width, **unprojected)
        shared = settings.share_weight and settings.conv == "gcn"
        learning = dict(options, share_weight=True, projection=0) if shared else options
        first, later = (fixed if x else learning for x in (settings.context, settings.fixed_graph))
        self.convs = nn.ModuleList(
            GSLConv(*widths, settings.conv, **(later if depth else first))
            for depth, widths in enumerate(layer_widths(shape, settings))
        )
        count = {"none": 0, "global": 1, "hierarchical": settings.layers}[settings.pooling]
        width = settings.hidden * (settings.layers if settings.pooling == "global" else 1)
        # No layer follows the last pooling, so a graph learned there would go unused.
        learning_pools = 0 if settings.fixed_graph else count - 1
        self.pools: Any = nn.ModuleList(
            GSLPool(width, settings.ratio, **(options if depth < learning_pools else fixed))
            for depth in range(count)
        )
        self.head = head(2 * width, shape, settings) if shape.level == "graph" else None

    def fit_inputs(self, data: Data | GraphSet) -> None:
        super().fit_inputs(data)
        if self.context is not None:
            self.context.fit(self.scaled(data.x), words=self.settings.scaling == "rows")

    def prepare(self, data: Data) -> State:
        """Data with no edges gets the graph (K + Kᵀ)/2 of each node's `initial_k` nearest."""
        state, k = super().prepare(data), self.settings.initial_k
        layout = state.layout
        if self.shape.has_edges or not k or layout.edge_index.numel():
            return state
        edges, ones = knn_graph(
            state.x, k, layout, exclude_self=True, recall=self.settings.recall
        ).to_edge_index()
        both_ways = torch.cat((edges, edges.flip(0)), 1)
        return State.of(state.x, both_ways, ones.repeat(2) / 2, layout.batch, layout.num_graphs)

    def run(self, state: State) -> Output:
        if self.context is not None and self.learner is not None:
            # With no parameters before it, the regulariser would only add a constant.
            regularize = self.regularizing and not self.learner.is_constant
            learned = self.learner.step(state._replace(x=self.context(state)), regularize)
            state = learned._replace(x=state.x)
        return super().run(state)

    def summarize(self, state: State) -> tuple[Tensor, Tensor | float, gk.Graph]:
        if self.settings.pooling == "none":
            return super().summarize(state)
        outputs = []
        if self.settings.pooling == "global":  # pool all the layers' outputs, side by side
            for depth in range(len(self.convs)):
                state = self.convolve(depth, state)
                outputs.append(state.x)
            x, layout, *_ = self.pools[0].keep(state._replace(x=torch.cat(outputs, 1)))
            return self.read_out(x, layout), state.regularizer, state.graph
        state = first = self.convolve(0, state)  # pool after each layer, and sum the readouts
        for depth in range(1, len(self.convs)):
            state = self.pools[depth - 1].step(state, self.regularizing)
            outputs.append(self.read_out(state.x, state.layout))
            state = self.convolve(depth, state)
        x, layout, *_ = self.pools[-1].keep(state)
        return sum(outputs, self.read_out(x, layout)), state.regularizer, first.graph


for _name, _pooling in (("dgsln", "none"), ("dgsln-g", "global"), ("dgsln-h", "hierarchical")):
    _levels = ("node", "graph") if _pooling == "none" else ("graph",)
    for _suffix, _sample in (("", None), ("-fast", 0.4)):
        _fixed = {"pooling": _pooling, "sample": _sample}
        register(ModelSpec(_name + _suffix, DGSLNSettings, DGSLN, {}, _fixed, _levels))
