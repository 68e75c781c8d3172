"""A sparse graph whose edges are listed again at each use, a bounded number at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint

from ..primitives.registration import has_values
from . import listing
from .base import Factor, Graph, check_edges
from .passes import Answer, Signal
from .stored import MAX_REPEATS, StoredGraph

PAIRS_PER_EDGE = 64
"""The tiles score about this many pairs in the time that it takes to list and use one edge."""

Part = Callable[[], Any]
"""Lists some of a graph's edges, as a stored graph of the whole graph's shape."""


@dataclass(eq=False, repr=False)
class StreamedGraph(Graph):
    """The sum of its parts. The backward pass lists them again, so only one is held at a time."""

    parts: tuple[Part, ...]
    edges: int
    """At least the number that the parts list."""
    implicit: Graph
    """The same graph as a formula, for what the parts cannot do."""
    requires_grad: bool
    repeats: int = 1
    """The most parts that one entry may be in."""
    whole: Part | None = None
    """Lists all the edges at once, where that is possible. It saves joining the parts."""

    def __post_init__(self) -> None:
        self.shape, self.backend = self.implicit.shape, self.implicit.backend

    def __repr__(self) -> str:
        return f"Graph(shape={self.shape}, streamed, dtype={self.dtype})"

    def _like(self) -> Tensor:
        return self.implicit._like()

    @property
    def T(self) -> Graph:
        return self._changed(lambda graph: graph.T)

    def _multiply(self, x: Tensor) -> Answer:
        return self._sum(lambda graph, x: graph._multiply(x), x)

    def _degree(self) -> Answer:
        return self._sum(lambda graph: graph._degree())

    def _squared_norm(self) -> Answer:
        if self.repeats > 1:  # squares do not add up
            return self.implicit._squared_norm()
        return self._sum(lambda graph: graph._squared_norm())

    def _smoothness(self, signal: Signal) -> Answer:
        x = signal.x
        if isinstance(x, Tensor):
            return self._sum(lambda graph, x: graph._smoothness(Signal(x)), x)
        return self._sum(lambda graph, v: graph._smoothness(Signal(x._replace(values=v))), x.values)

    def _add(self, other: Graph) -> Graph:
        if isinstance(other, StoredGraph):
            stored = other
            learns = stored.weight.requires_grad
            other = StreamedGraph(
                (lambda: stored,), len(stored.row), stored, learns, stored.repeats
            )
        if not isinstance(other, StreamedGraph):
            return self.implicit._add(other)
        implicit, repeats = self.implicit._add(other.implicit), self.repeats + other.repeats
        if repeats > MAX_REPEATS or other.dtype != self.dtype or is_traced(other._like()):
            return implicit
        parts, edges = self.parts + other.parts, self.edges + other.edges
        learns = self.requires_grad or other.requires_grad
        return StreamedGraph(parts, edges, implicit, learns, repeats)

    def _scale(self, rows: Factor, cols: Factor) -> Graph:
        factors = [
            x.to(self.dtype, copy=True) if isinstance(x, Tensor) else x for x in (rows, cols)
        ]
        learns = self.requires_grad or any(
            isinstance(x, Tensor) and x.requires_grad for x in factors
        )
        return replace(self, requires_grad=learns)._changed(
            lambda graph: graph._scale(*factors), *factors
        )

    def _softmax(self) -> Graph:
        if self.edges > listing.MAX_EDGES or is_traced():
            return self.implicit._softmax()
        return StoredGraph(*self._entries(None), self.shape, 1, self.backend)._softmax()

    def _to(self, like: Tensor, backend: str) -> Graph:
        return self.implicit._to(like, backend)

    def _dropout(self, p: float, seed: int) -> Graph:
        return self._changed(lambda graph: graph._dropout(p, seed))

    def _take(self, rows: Tensor, cols: Tensor | None) -> Graph:
        if len(rows) * (self.shape[1] if cols is None else len(cols)) < PAIRS_PER_EDGE * self.edges:
            return self.implicit._take(rows, cols)
        return self._changed(lambda graph: graph._take(rows, cols), rows)

    def _topk(self, k: int) -> Graph:
        if self.repeats > 1 or is_traced():
            return self.implicit._topk(k)
        best = _concatenated([part()._topk(k) for part in self.parts], 1)
        return best if len(self.parts) == 1 else best._topk(k)  # a row may be in several parts

    def _entries(self, max_edges: int | None) -> tuple[Tensor, Tensor, Tensor]:
        max_edges = listing.MAX_EDGES if max_edges is None else max_edges
        if is_traced():
            return self.implicit._entries(max_edges)
        if self.edges > max_edges:
            with torch.no_grad():
                listed = sum(len(part().row) for part in self.parts)
            check_edges(-(-listed // self.repeats), max_edges)
        parts = self.parts if self.whole is None else [self.whole]
        return _concatenated([part() for part in parts], self.repeats)._entries(max_edges)

    def _column_ranges(self) -> Tensor:
        return self.implicit._column_ranges()

    def _changed(self, change: Callable[[Any], Graph], *inputs: Any) -> Graph:
        """The graph after a change that reads `inputs`, and treats each entry by itself."""
        if is_traced(*inputs):
            return change(self.implicit)
        parts = tuple(partial(_apply, change, part) for part in self.parts)
        return replace(self, parts=parts, implicit=change(self.implicit), whole=None)

    def _sum(self, method: Callable[..., Any], *args: Tensor) -> Answer:
        """`method(graph, *args)`, for a method that adds up over the parts."""
        if is_traced(*args):
            return method(self.implicit, *args)
        run: Any = _apply
        if torch.is_grad_enabled() and (self.requires_grad or any(x.requires_grad for x in args)):
            run = partial(checkpoint, _apply, use_reentrant=False, preserve_rng_state=False)
        return reduce(add, (run(method, part, *args) for part in self.parts))


def _apply(method: Callable[..., Any], part: Part, *args: Tensor) -> Any:
    return method(part(), *args)


def is_traced(*inputs: Any) -> bool:
    """True where sizes may not depend on values, so that only the formula will do."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    for x in (*inputs, torch.empty(0, device="cpu")):  # `torch.func.grad` wraps even a new tensor
        if isinstance(x, Tensor) and not (has_values(x) and type(x) in (Tensor, Parameter)):
            return True
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")  # loaded if in use
    return make_fx is not None and make_fx.get_proxy_mode() is not None


def _concatenated(parts: list[StoredGraph], repeats: int) -> StoredGraph:
    if len(parts) == 1:
        return parts[0]
    row, col, weight = map(torch.cat, zip(*((x.row, x.col, x.weight) for x in parts), strict=True))
    return replace(parts[0], row=row, col=col, weight=weight, repeats=repeats)
