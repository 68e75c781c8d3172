"""IDGL: learn a graph from the features, then again from each new embedding until it settles."""

from typing import Any

import torch
from torch import Tensor, nn

import gsl_kernels as gk

from ..data.features import dropout
from ..nn import State
from ..nn.similarity import Similarity
from .base import Criterion
from .encoded import KNNGCN
from .idgl_output import IDGLOutput, collect
from .idgl_passes import Pass, Penalty, first_layer, second_layer
from .idgl_settings import IDGLSettings
from .idgl_stopping import Change
from .registry import ModelSpec, register
from .settings import Shape


class IDGL(KNNGCN):
    """Algorithm 1 of Chen, Wu and Zaki, exact or with anchors, on one graph or on a batch.

    It maps a `Data` or a `Batch` to an `IDGLOutput`, whose logits are `[examples, outputs]`.

    Examples:
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.data import Data
        >>> model = gm.IDGL(gm.models.Shape(8, 3, has_edges=False), gm.models.IDGLSettings())
        >>> model(Data(x=torch.randn(50, 8))).logits.shape
        torch.Size([50, 3])
    """

    settings: IDGLSettings
    warming: Tensor
    uses_edges = True

    def __init__(self, shape: Shape, settings: IDGLSettings) -> None:
        super().__init__(shape, settings)
        features = shape.features if self.text is None else self.text.vectors.shape[1]
        scores = [gk.scores.WeightedCosine(d, settings.heads) for d in (features, settings.hidden)]
        self.metrics: Any = nn.ModuleList(scores)
        self.warmup_epochs = settings.warmup if settings.iterations else 0
        # Saved with the weights: a run that ends within its warm-up never trained to iterate.
        self.register_buffer("warming", torch.tensor(False))

    def set_epoch(self, epoch: int) -> None:
        self.warming.fill_(epoch < self.warmup_epochs)

    def run(self, state: State, iterations: int | None = None, record: bool = False) -> IDGLOutput:
        """`iterations` overrides the stopping rule, and `record` fills in all of `changes`."""
        s, layout, anchored = self.settings, state.layout, self.settings.anchors is not None
        dynamic = iterations is None and s.stopping == "dynamic"
        if iterations is None:
            iterations = 0 if self.warming else s.iterations
        x, xw, initial = self.encode(state)  # X, XW₁ and L₀
        learn = Similarity(layout, s.epsilon, s.top_k, s.anchors, s.recall)
        running = torch.ones(layout.num_graphs, dtype=torch.bool, device=xw.device)

        # Below, a.lerp(b, w) is (1-w)a + wb, and λ is `skip`, η `update` and δ `tolerance`.
        # Pass 0: A⁰ from X, G⁰ = λL₀ + (1-λ)f(A⁰), and Z⁰ = ReLU(G⁰XW₁).
        graph = used = seen = learn(x, self.metrics[0])
        dropped, p = initial, s.feature_dropout if self.training else 0
        if p and anchored:
            graph = used = seen = graph.dropout(p)
        elif p:  # one mask for both terms of G⁰, and another for the A⁰ that the loss sees
            seed = int(torch.randint(2**62, ()))
            dropped, used, seen = initial.dropout(p, seed), graph.dropout(p, seed), graph.dropout(p)
        learned, degrees, norm = first_layer(graph, used, xw, anchored, [seen.lazy.squared_norm()])
        given = initial @ xw
        start = learned.lerp(given if dropped is initial else dropped @ xw, s.skip)
        z = dropout(start.relu(), s.dropout, self.training)
        passes = [Pass(used, seen, *degrees, z, running)]
        change = Change(seen, norm[0], layout, s.tolerance, anchored, exact=record)

        # Iteration t: Aᵗ from Zᵗ⁻¹, Gᵗ = η[λL₀ + (1-λ)f(Aᵗ)] + (1-η)G⁰, and Zᵗ = ReLU(GᵗXW₁).
        for t in range(1, iterations + 1):
            graph = learn(z, self.metrics[1], running)
            requests = change.requests(graph) if record or (dynamic and t < iterations) else []
            learned, degrees, sums = first_layer(graph, graph, xw, anchored, requests)
            z = start.lerp(learned.lerp(given, s.skip), s.update).relu()
            z = dropout(z, s.iteration_dropout, self.training)
            passes.append(Pass(graph, graph, *degrees, z, running))
            if requests:  # each graph stops once its change is δ or less
                moved = change.measure(graph, sums, running)
                passes[-1].change = moved if change.exact else None
                if dynamic and not (moved > s.tolerance).any():
                    break
                if dynamic and self.head is not None:  # a node task's graphs are one example
                    running = moved > s.tolerance

        # The logits GᵗZᵗW₂ and the regularisers. No iteration needs them, so all go at once.
        alpha, beta, gamma = (w * self.regularizing for w in (s.smoothness, s.barrier, s.frobenius))
        penalty = Penalty(alpha, beta, gamma, learn.keys(x) if alpha else x, learn.key_layout)
        logits, penalties = self._predict(passes, (initial, dropped), penalty, state)
        return collect(passes, logits, penalties, (initial, dropped), learn, s)

    def _predict(
        self, passes: list[Pass], initials: tuple[gk.Graph, ...], penalty: Penalty, state: State
    ) -> tuple[Tensor, Tensor]:
        """Each pass's logits GᵗZᵗW₂ and regulariser. `initials` is L₀ before and after dropout."""
        s, (initial, dropped) = self.settings, initials
        zw = [step.embedding @ self.second for step in passes]
        zw[0] = torch.cat(zw, 1)  # G⁰ is a part of every pass's graph, so it multiplies them all
        learned, penalties = second_layer(passes, zw, state.wanted, penalty)
        given = initial @ zw[0]
        out = learned[0].lerp(given if dropped is initial else dropped @ zw[0], s.skip)
        out = out.unflatten(1, (len(passes), -1))
        if len(passes) > 1:  # pass 0 takes no share of a graph of its own
            own = torch.stack((torch.zeros_like(learned[1]), *learned[1:]), 1)
            update = out.new_tensor([0, *[s.update] * (len(passes) - 1)])[:, None]
            out = out.lerp(own.lerp(given.view_as(out), s.skip), update)
        return self.finish(out, state.layout), penalties

    def loss(self, output: Any, criterion: Criterion) -> Tensor:
        """That of pass 0 plus the mean over the iterations, each with its regulariser."""
        losses = torch.stack([criterion(logits) for logits in output.passes])
        shares = output.shares if self.head is not None else output.shares[:, :1]
        return (shares * losses).sum(0).mean() + output.regularizer


register(ModelSpec("idgl", IDGLSettings, IDGL))
register(ModelSpec("idgl-anchor", IDGLSettings, IDGL))
