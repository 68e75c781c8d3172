"""IDGL: learn a graph from the features, then again from each new embedding until it settles."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

import gsl_kernels as gk

from ..data.features import dropout, is_sparse
from ..nn import Layout, State
from ..nn.blocks import Blocks, worth_keeping
from ..nn.factored import Factored
from ..nn.links import TINY, AnchorLinks, Links, Matrix, Penalty, evaluate, least_distance
from ..nn.pool import best_nodes
from ..nn.rows import select_rows, without_zeros
from ..nn.segments import graph_sums
from .base import Criterion, Output
from .encoded import KNNGCN
from .idgl_settings import IDGLSettings
from .registry import ModelSpec, register
from .settings import Shape

Anchors = tuple[Tensor, Layout]
MIN_UNREAD = 1000
"""The nodes whose logits must go unread, to repay scoring the others a second time."""


@dataclass(kw_only=True, repr=False, eq=False)
class IDGLOutput(Output):
    """`logits` and `embedding` are those of each graph's last iteration."""

    passes: Tensor
    """`[passes, examples, outputs]`: the logits of pass 0 and of each iteration. A graph that
    has stopped repeats its last."""
    shares: Tensor
    """`[passes, graphs]`: the weight of each pass in the loss."""
    iterations: Tensor
    """`[graphs]`: how many followed pass 0."""
    changes: Tensor
    """`[passes, graphs]`: what the stopping rule compares with `tolerance`, or NaN where it was
    not needed."""
    make_graph: Callable[[], gk.Graph | None]

    def __post_init__(self) -> None:
        del self.graph  # so that the property below makes it, if it is ever wanted

    @cached_property  # type: ignore[misc]
    def graph(self) -> gk.Graph | None:  # type: ignore[override]
        return self.make_graph()


@dataclass(eq=False)
class _Trace:
    """What the passes of one forward call share, and what each leaves."""

    layout: Layout
    anchors: Anchors | None
    mapped: Tensor
    """X′W₁"""
    initial: gk.Graph
    """L₀"""
    dropped: gk.Graph
    """L₀ as G⁰ has it."""
    bounding: bool
    """Whether to try a lower bound on the change first: the exact one scores the last graph
    again. Once a bound has failed to decide, the graph is settling, and later ones would too."""
    links: list[Links] = field(default_factory=list)
    zs: list[Tensor] = field(default_factory=list)
    ran: list[Tensor] = field(default_factory=list)
    """Which graphs had not yet stopped."""
    changes: list[Tensor] = field(default_factory=list)

    def link(self, graph: Matrix) -> Links:
        if self.anchors is None:
            return Links(graph, graph, graph)
        assert not isinstance(graph, Blocks)
        return AnchorLinks(graph, graph, graph, self.anchors[0])

    def keys(self, z: Tensor) -> Tensor:
        """The rows that each node is scored against: the anchors', or all."""
        return z if self.anchors is None else z[self.anchors[0]]

    def given(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The products of `initial` and of `dropped`."""
        product = self.initial @ values
        return product, product if self.dropped is self.initial else self.dropped @ values

    def add(self, links: Links, z: Tensor, running: Tensor) -> None:
        self.links.append(links)
        self.zs.append(z)
        self.ran.append(running)
        self.changes.append(z.new_full(running.shape, torch.nan))


class IDGL(KNNGCN):
    """Algorithm 1 of Chen, Wu and Zaki, exact or with anchors, on one graph or on a batch."""

    settings: IDGLSettings
    warming: Tensor
    uses_edges = True

    def __init__(self, shape: Shape, settings: IDGLSettings) -> None:
        super().__init__(shape, settings)
        widths = (
            shape.features if self.text is None else self.text.vectors.shape[1],
            settings.hidden,
        )
        self.metrics: Any = nn.ModuleList(
            gk.scores.WeightedCosine(width, settings.heads) for width in widths
        )
        self.warmup_epochs = settings.warmup if settings.iterations else 0
        # Saved with the weights: a run that ends within its warm-up never trained to iterate.
        self.register_buffer("warming", torch.tensor(False))

    def set_epoch(self, epoch: int) -> None:
        self.warming.fill_(epoch < self.warmup_epochs)

    def loss(self, output: Output, criterion: Criterion) -> Tensor:
        assert isinstance(output, IDGLOutput)
        losses = torch.stack([criterion(logits) for logits in output.passes])
        shares = output.shares if self.head is not None else output.shares[:, :1]
        return (shares * losses).sum(0).mean() + output.regularizer

    def draw_anchors(self, layout: Layout) -> Anchors | None:
        if self.settings.anchors is None:
            return None
        lots = torch.rand(layout.num_nodes, device=self.first.device)
        return best_nodes(lots, self.settings.anchors, layout)

    def run(self, state: State, iterations: int | None = None, record: bool = False) -> IDGLOutput:
        """`iterations` overrides the stopping rule, and `record` fills in all of `changes`."""
        s, layout = self.settings, state.layout
        dynamic = iterations is None and s.stopping == "dynamic"
        if iterations is None:
            iterations = 0 if self.warming else s.iterations
        measured = iterations if record else iterations - 1 if dynamic else 0

        x, mapped, initial = self.encode(state)
        x, anchors = without_zeros(x), self.draw_anchors(layout)
        trace = _Trace(layout, anchors, mapped, initial, initial, bounding=not record)
        points = x if anchors is None else select_rows(x, anchors[0])
        steady = self._pass_zero(trace, x, points, measured > 0)
        running = trace.ran[0]
        for t in range(1, iterations + 1):
            change = self._iterate(trace, steady, running, t <= measured)
            if dynamic:
                moving = change > s.tolerance
                if not moving.any():
                    break
                if self.head is not None:  # the graphs of a node task are one example
                    running = moving

        terms = (s.smoothness, s.barrier, s.frobenius) if self.regularizing else (0.0, 0.0, 0.0)
        penalty = Penalty(*terms, points, layout if anchors is None else anchors[1])
        if state.wanted is not None:
            self._narrow(trace, state.wanted.unique(), x, points)
        return self._output(trace, *self._second_layer(trace, penalty))

    def _pass_zero(self, trace: _Trace, x: Tensor, points: Tensor, measure: bool) -> Tensor:
        """Returns `Gᵗ X′W₁` less the one term that changes from iteration to iteration."""
        s, mapped = self.settings, trace.mapped
        p = s.feature_dropout if self.training else 0
        running = torch.ones(trace.layout.num_graphs, dtype=torch.bool, device=mapped.device)
        if not p and self._keeps_scores(x, trace):
            weight = self.metrics[0].weight
            links = trace.link(Blocks.of(x, weight, s.epsilon, trace.layout, running))
        elif trace.anchors is not None or not p:
            links = trace.link(self._similar(0, x, points, trace).dropout(p))
        else:
            graph = self._similar(0, x, points, trace)
            seed = int(torch.randint(2**62, ()))  # one mask for both terms of G⁰
            trace.dropped = trace.initial.dropout(p, seed)
            links = Links(graph, graph.dropout(p, seed), graph.dropout(p))
        others = {"norm": links.seen.lazy.squared_norm()} if measure else {}
        given, dropped = trace.given(mapped)
        start = links.begin(mapped, others).lerp(dropped, s.skip)
        trace.add(links, dropout(start.relu(), s.dropout, self.training), running)
        return start.lerp(s.skip * given, s.update)

    def _iterate(self, trace: _Trace, steady: Tensor, running: Tensor, measure: bool) -> Tensor:
        """Returns each graph's change, a lower bound on it that exceeds `tolerance`, or NaN."""
        s, graph, others = self.settings, self._refined(trace, running), {}
        before = trace.links[-1]
        previous: Any = before.seen  # of a kind that `graph` takes
        bound = measure and trace.bounding and not isinstance(previous, Factored)
        if measure and not bound:
            others["distance"] = graph.lazy.squared_distance(previous)
        if bound or (measure and trace.anchors):
            others["norm"] = graph.lazy.squared_norm()
        links = trace.link(graph)
        z = steady.add(links.begin(trace.mapped, others), alpha=s.update * (1 - s.skip)).relu()
        trace.add(links, dropout(z, s.iteration_dropout, self.training), running)
        if not measure:
            return trace.changes[-1]

        with torch.no_grad():
            norm = (links if trace.anchors else trace.links[0]).found["norm"]
            scale = graph_sums(norm, trace.layout).clamp_min(TINY)

            def relative(rows: Tensor) -> Tensor:
                return torch.where(running, graph_sums(rows, trace.layout) / scale, torch.nan)

            if bound:
                least = relative(least_distance(links.found["norm"], before.found["norm"]))
                if not (least <= s.tolerance).any():
                    return least
                trace.bounding = False
                links.found["distance"] = graph.squared_distance(previous)
            trace.changes[-1] = relative(links.found["distance"])
        return trace.changes[-1]

    def _similar(
        self, metric: int, query: Tensor, key: Tensor, trace: _Trace, running: Tensor | None = None
    ) -> gk.Graph:
        s, batch, key_batch = self.settings, None, None
        if trace.layout.num_graphs > 1:
            batch = trace.layout.graph_ids
            key_batch = trace.anchors[1].graph_ids if trace.anchors else None
            if running is not None and not running.all():
                # The keys of a graph that has stopped get an id of their own, and go unscored.
                key_batch = batch if key_batch is None else key_batch
                batch, key_batch = 2 * batch, 2 * key_batch + ~running[key_batch]
        score = self.metrics[metric]
        if s.top_k is None:
            return gk.threshold_graph(
                query, key, s.epsilon, score, batch=batch, key_batch=key_batch
            )
        top = gk.topk(query, key, s.top_k, score, batch=batch, key_batch=key_batch)
        return replace(top, values=top.values.relu()).graph()

    def _factors(self, trace: _Trace) -> bool:
        s = self.settings
        return s.epsilon == 0 and s.top_k is None and trace.layout.num_graphs == 1

    def _keeps_scores(self, x: Tensor, trace: _Trace) -> bool:
        s = self.settings
        if s.top_k is not None or trace.anchors or self._factors(trace) or is_sparse(x):
            return False
        # In half precision, torch's products would not be exact as the kernels' are.
        exact = x.element_size() >= 4 and not torch.is_autocast_enabled(x.device.type)
        return exact and worth_keeping(trace.layout, s.heads * s.hidden)

    def _refined(self, trace: _Trace, running: Tensor) -> Matrix:
        s, z = self.settings, trace.zs[-1]
        if isinstance(trace.links[0].graph, Blocks):
            return Blocks.of(z, self.metrics[1].weight, s.epsilon, trace.layout, running)
        if self._factors(trace):
            # The mask at scores of exactly 0 changes no gradient either: all that it would stop
            # goes to entries of z that are 0, where ReLU or dropout stops it.
            unit = self.metrics[1].lower(z, z).query
            return Factored(unit, trace.keys(unit))
        return self._similar(1, z, trace.keys(z), trace, running)

    def _narrow(self, trace: _Trace, rows: Tensor, x: Tensor, points: Tensor) -> None:
        """Has the second layer compute these rows only, where that spares it passes over tiles."""
        s, layout = self.settings, trace.layout
        few = layout.num_nodes - len(rows) >= max(MIN_UNREAD, len(rows))
        if not few or s.top_k is not None or layout.num_graphs > 1:
            return
        for t, (links, z) in enumerate(zip(trace.links, [x, *trace.zs], strict=False)):
            dropped = t == 0 and self.training and s.feature_dropout
            if isinstance(links.used, gk.Graph) and not dropped:
                keys = points if t == 0 else trace.keys(z)
                links.read = rows, self._similar(min(t, 1), select_rows(z, rows), keys, trace)

    def _second_layer(self, trace: _Trace, penalty: Penalty) -> tuple[Tensor, Tensor]:
        """`Gᵗ Zᵗ W₂` as `[nodes, passes, width]`, and the regularisers as `[passes, graphs]`.

        No iteration needs either, so the graphs that all passes share multiply just once.
        """
        s, links, values = self.settings, trace.links, [z @ self.second for z in trace.zs]
        wide, shape = torch.cat(values, 1), (len(values), self.second.shape[1])
        groups = [a.requests(v, penalty) for a, v in zip(links, [wide, *values[1:]], strict=True)]
        pairs = zip(links, evaluate(groups), strict=True)
        products, penalties = zip(*(a.finish(found, penalty) for a, found in pairs), strict=True)
        given, dropped = trace.given(wide)
        out = products[0].lerp(dropped, s.skip).unflatten(1, shape)
        if len(values) > 1:
            own = torch.stack(products[1:], 1).lerp(given.unflatten(1, shape)[:, 1:], s.skip)
            out = torch.cat((out[:, :1], out[:, 1:].lerp(own, s.update)), 1)
        return out, torch.stack(penalties)

    def _output(self, trace: _Trace, out: Tensor, penalties: Tensor) -> IDGLOutput:
        s, active, layout = self.settings, torch.stack(trace.ran), trace.layout
        counts = active[1:].sum(0)
        shares = active.to(out.dtype) / counts.clamp_min(1)
        shares[0] = 1
        passes, last, embedding = self.finish(out, layout), counts[layout.graph_ids], trace.zs[-1]
        if not active.all():
            latest = torch.arange(len(active), device=out.device)[:, None].minimum(counts)
            passes = passes.take_along_dim(latest[..., None], 0)
            embedding = torch.stack(trace.zs).take_along_dim(last[None, :, None], 0)[0]

        def make_graph() -> gk.Graph:
            graph = trace.dropped.scale(s.skip) + trace.links[0].to_graph().scale(1 - s.skip)
            if len(active) == 1:
                return graph
            graph = graph.scale(1 - s.update) + trace.initial.scale(s.update * s.skip)
            for t in counts.unique().tolist():
                rows = (last == t).to(embedding.dtype) * (s.update * (1 - s.skip))
                graph = graph + trace.links[t].to_graph().scale(rows)
            return graph

        return IDGLOutput(
            passes[-1],
            (shares * penalties).sum(0).mean(),
            embedding=embedding,
            passes=passes,
            shares=shares,
            iterations=counts,
            changes=torch.stack(trace.changes),
            make_graph=make_graph,
        )


register(ModelSpec("idgl", IDGLSettings, IDGL))
register(ModelSpec("idgl-anchor", IDGLSettings, IDGL))
