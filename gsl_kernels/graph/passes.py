"""Sums along rows that wait to be computed, so that several can share one pass over the tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

from torch import Tensor

from ..backends.csr import CSR
from ..formula.matrix import caching
from ..formula.nodes import Node
from ..formula.sweep import Grid, sweep

GRAPHS_PER_PASS = 16
"""More graphs than this take several passes, as a pass has room for a limited number of tensors."""


class Pending(NamedTuple):
    """`factor · output + known`, where `output` needs a pass over `grid`."""

    output: Node
    grid: Grid
    known: Tensor | None = None
    factor: float = 1.0


Answer = Tensor | Pending


@dataclass(eq=False)
class Signal:
    """The features in `smoothness`, with whatever several requests may derive from them."""

    x: Tensor | CSR
    derived: dict[Any, Any] = field(default_factory=dict)

    def once(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(x, *args)`, computed at the first call."""
        if (function, args) not in self.derived:
            self.derived[function, args] = function(self.x, *args)
        return self.derived[function, args]


def complete(answers: Sequence[Answer]) -> list[Tensor]:
    """The answers as tensors. Pending ones of one shape, dtype and back end share a pass."""
    results: list[Any] = list(answers)
    passes: dict[Any, list[int]] = {}
    graphs: dict[int, int] = {}
    for i, answer in enumerate(answers):
        if isinstance(answer, Pending):
            shape, like, backend, *_ = answer.grid
            turn = graphs.setdefault(id(answer.grid), len(graphs)) // GRAPHS_PER_PASS
            # A traced size has no hash, but it has a name.
            passes.setdefault((str(shape), like.dtype, like.device, backend, turn), []).append(i)
    for places in passes.values():
        outputs, grids, knowns, factors = zip(*(results[i] for i in places), strict=True)
        grid = reduce(Grid.union, grids)
        if grid.caches and (uses := sum(cache.learns for cache in grid.caches)) > 1:
            # Each has a backward pass of its own, which would compute the other pairs again.
            grid = caching(outputs, grid, uses)
        sums = sweep(outputs, grid)
        for i, total, known, factor in zip(places, sums, knowns, factors, strict=True):
            total = total if factor == 1 else total * factor
            results[i] = total if known is None else known + total
    return results
