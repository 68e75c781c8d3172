"""IDGL written out with dense matrices, one graph at a time, for tests and benchmarks.

It shares only its parameters, its text encoder and its random draws with `IDGL`.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .data.features import dropout, to_dense
from .models.base import Criterion, Output
from .models.idgl import IDGL
from .models.idgl_output import IDGLOutput
from .nn import State
from .nn.similarity import draw_anchors

TINY = 1e-12


class _Pass(NamedTuple):
    logits: Tensor
    regularizer: Tensor


def _by_rows(a: Tensor) -> Tensor:
    return a / a.sum(1, keepdim=True).clamp_min(TINY)


class DenseIDGL(IDGL):
    """`IDGL` written out with dense matrices, to test and time against. It returns no `graph`.

    Examples:
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.data import Data
        >>> from gsl_models.reference import DenseIDGL
        >>> arguments = gm.models.Shape(8, 3, has_edges=False), gm.models.IDGLSettings()
        >>> dense = DenseIDGL(*arguments)
        >>> _ = dense.load_state_dict(gm.IDGL(*arguments).state_dict())
        >>> dense(Data(x=torch.randn(50, 8))).logits.shape
        torch.Size([50, 3])
    """

    def drop_entries(self, a: Tensor) -> Tensor:
        return dropout(a, self.settings.feature_dropout, self.training)

    def run(self, state: State, iterations: int | None = None, record: bool = False) -> IDGLOutput:
        layout = state.layout
        if self.text is None:
            source = layout.cached("dense", lambda: to_dense(state.x), state.x)
            initials = layout.cached("initial", lambda: self._initial_graphs(source, state), source)
            x = h = dropout(source, self.settings.feature_dropout, self.training)
        else:
            x, h = self.text(state.x, layout)
            initials = self._initial_graphs(x, state)
        drawn, runs, changes = draw_anchors(self.settings.anchors, layout)[0], [], []
        for (a, b), initial in zip(pairwise(layout.ptr.tolist()), initials, strict=True):
            anchors = None if drawn is None else drawn[(drawn >= a) & (drawn < b)] - a
            passes, change = self._one_graph(x[a:b], h[a:b], initial, anchors)
            runs.append(passes)
            changes.append(change)
        counts = [len(passes) - 1 for passes in runs]
        steps = range(max(counts) + 1)
        share = [[1 if t == 0 else 1 / c if t <= c else 0 for c in counts] for t in steps]
        logits = [torch.cat([r[min(t, len(r) - 1)].logits for r in runs]) for t in steps]
        terms = [
            r[0].regularizer + sum(p.regularizer for p in r[1:]) / max(len(r) - 1, 1) for r in runs
        ]
        padded = [c + [torch.nan] * (len(steps) - len(c)) for c in changes]
        return IDGLOutput(
            logits[-1],
            torch.stack(terms).mean(),
            passes=torch.stack(logits),
            shares=x.new_tensor(share),
            iterations=torch.tensor(counts),
            changes=x.new_tensor(padded).T,
            make_graph=lambda: None,
        )

    def loss(self, output: Output, criterion: Criterion) -> Tensor:
        assert isinstance(output, IDGLOutput)
        losses = [criterion(logits) for logits in output.passes]
        if self.head is None:
            losses = [loss.mean(0, keepdim=True) for loss in losses]
        each = [
            losses[0][g] + sum(loss[g] for loss in losses[1 : count + 1]) / max(count, 1)
            for g, count in enumerate(output.iterations.tolist())
        ]
        return torch.stack(each).mean() + output.regularizer

    def _initial_graphs(self, x: Tensor, state: State) -> list[Tensor]:
        bounds = pairwise(state.layout.ptr.tolist())
        if not (self.shape.has_edges or state.layout.edge_index.numel()):
            return [self._initial(x[a:b], None) for a, b in bounds]
        given = state.graph.to_dense().to(x.dtype)
        return [self._initial(x[a:b], given[a:b, a:b]) for a, b in bounds]

    @torch.no_grad()
    def _initial(self, x: Tensor, given: Tensor | None) -> Tensor:
        n, k = len(x), min(self.settings.k, len(x))
        if given is not None:
            a = given + torch.eye(n, device=x.device)
            factor = a.sum(1).rsqrt()
            return factor[:, None] * a * factor
        cosine = normalize(x) @ normalize(x).T
        nearest = cosine.argsort(dim=1, descending=True, stable=True)[:, :k]
        a = torch.zeros_like(cosine).scatter(1, nearest, 1.0)
        if self.head is None:
            return a.T / k
        factor = a.sum(0).rsqrt().nan_to_num(posinf=0)
        return factor[:, None] * a.T * factor

    def _learn(self, v: Tensor, weight: Tensor, anchors: Tensor | None) -> Tensor:
        unit = normalize(v[:, None] * weight, dim=2).flatten(1)
        similarity = unit @ (unit if anchors is None else unit[anchors]).T / len(weight)
        if self.settings.top_k is None:
            return similarity * (similarity > self.settings.epsilon)
        best = similarity.argsort(dim=1, descending=True, stable=True)[:, : self.settings.top_k]
        return similarity.relu() * torch.zeros_like(similarity).scatter(1, best, 1.0)

    def _one_graph(
        self, x: Tensor, h: Tensor, initial: Tensor, anchors: Tensor | None
    ) -> tuple[list[_Pass], list[float]]:
        s, mapped = self.settings, h @ self.first
        points = x if anchors is None else x[anchors]
        squares = points.square().sum(1)
        distances = squares[:, None] + squares - 2 * points @ points.T if s.smoothness else 0

        def regularizer(a: Tensor) -> Tensor:
            a = a if anchors is None else a.T @ _by_rows(a)
            total = s.smoothness * (a * distances).sum() / 2 + s.frobenius * a.square().sum()
            return total / len(a) ** 2 - s.barrier * a.sum(1).clamp_min(TINY).log().mean()

        def gcn(graph: Callable[[Tensor], Tensor], p: float) -> tuple[Tensor, Tensor]:
            z = dropout(graph(mapped).relu(), p, self.training)
            out = graph(z @ self.second)
            out = out if self.head is None else self.head(out.amax(0, keepdim=True))
            return z, out.sigmoid() if s.sigmoid else out

        def through(r: Tensor, v: Tensor) -> Tensor:
            return s.skip * initial @ v + (1 - s.skip) * _by_rows(r) @ (_by_rows(r.T) @ v)

        def mixed(r: Tensor, v: Tensor) -> Tensor:
            return s.update * through(r, v) + (1 - s.update) * through(start, v)

        a = self._learn(x, self.metrics[0].weight, anchors)
        if anchors is None:
            start = self.drop_entries(s.skip * initial + (1 - s.skip) * _by_rows(a))
            a = self.drop_entries(a)
            z, logits = gcn(start.matmul, s.dropout)
        else:
            start = a = self.drop_entries(a)
            z, logits = gcn(lambda v: through(start, v), s.dropout)
        passes, changes, scale = [_Pass(logits, regularizer(a))], [torch.nan], a.square().sum()
        for _ in range(0 if self.warming else s.iterations):
            previous, a = a, self._learn(z, self.metrics[1].weight, anchors)
            if anchors is None:
                graph = s.update * (s.skip * initial + (1 - s.skip) * _by_rows(a))
                z, logits = gcn((graph + (1 - s.update) * start).matmul, s.iteration_dropout)
            else:
                z, logits = gcn(partial(mixed, a), s.iteration_dropout)
            passes.append(_Pass(logits, regularizer(a)))
            with torch.no_grad():
                scale = scale if anchors is None else a.square().sum()
                changes.append(float((a - previous).square().sum() / scale.clamp_min(TINY)))
            if s.stopping == "dynamic" and not changes[-1] > s.tolerance:
                break
        return passes, changes
