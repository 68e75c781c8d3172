"""Several results, on one graph or on many, from one pass over the tiles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..backends.dtypes import cast
from .base import Graph
from .implicit import Call, answer


@dataclass(eq=False, frozen=True)
class Request:
    """A result that `evaluate` will compute."""

    graph: Graph
    method: str
    x: Any = None


@dataclass(eq=False, frozen=True)
class Lazy:
    """`graph.lazy`: the graph's methods of the same names, as requests for `evaluate`."""

    graph: Graph

    def __matmul__(self, x: Tensor) -> Request:
        return Request(self.graph, "_multiply", x)

    def degree(self) -> Request:
        return Request(self.graph, "degree")

    def squared_norm(self) -> Request:
        return Request(self.graph, "squared_norm")

    def smoothness(self, x: Tensor) -> Request:
        return Request(self.graph, "_smoothness", x)

    def squared_distance(self, other: Graph) -> Request:
        return Request(self.graph._minus(other), "squared_norm")


def evaluate(*requests: Request) -> tuple[Tensor, ...]:
    """The results of some requests made with `graph.lazy`, on stored or implicit graphs.

    Implicit graphs of one shape share a pass, forward and backward, in which each distinct
    matrix of scores or distances is computed once.
    """
    calls: list[Call] = []
    shapes: dict[int, tuple[int, ...]] = {}
    signals: dict[tuple[Any, ...], Any] = {}
    for i, request in enumerate(requests):
        if not isinstance(request, Request):
            raise TypeError(
                f"evaluate takes requests from graph.lazy, got {type(request).__name__}"
            )
        graph, x = request.graph, request.x
        args: tuple[Any, ...] = ()
        if request.method == "_multiply":
            matrix, shapes[i] = graph._factor_of_product(x)
            args = (matrix,)
        elif request.method == "_smoothness":
            same = id(x), graph._form()
            if same not in signals:
                signals[same] = graph._signal(x)
            args = (signals[same],)
        calls.append((graph, request.method, args))
    results = answer(calls)
    for i, shape in shapes.items():
        results[i] = cast(results[i], requests[i].x.dtype).view(shape)
    return tuple(results)
