"""Scores that sweeps read from memory, and whose gradient stays a formula.

A sweep that reads cached scores does not differentiate them. It hands back their n×m adjoint as a
formula, autograd adds up those of all sweeps, and `matrix` differentiates the scores once.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import nodes as f
from .nodes import Node


class Cache(NamedTuple):
    """A pair, and the `matrix` leaf that has its values within a grid's reach."""

    pair: Node
    leaf: Node
    """Its number is 1, and -1 once it is transposed."""

    @property
    def learns(self) -> bool:
        return torch.is_grad_enabled() and self.leaf.data[0].requires_grad


def identity(pair: Node) -> tuple[Any, ...]:
    """Equal for leaves that have one opcode and the very same tensors."""
    return pair.op, *map(id, pair.data)


def rewritten(caches: Iterable[Cache], rewrite: Callable[[Node], Node]) -> tuple[Cache, ...]:
    return tuple(Cache(*map(rewrite, cache)) for cache in caches)


def reader(caches: Iterable[Cache]) -> Callable[[Node], Node]:
    """From a formula to one that reads the cached pairs from memory."""
    leaves = {identity(pair): leaf for pair, leaf in caches}
    return f.rewriter(lambda node: leaves.get(identity(node), node))


class Adjoint(Tensor):
    """The gradient of a cache's values: the sum of `formulas`. It can only be added to another."""

    formulas: list[Node]

    @staticmethod
    def of(values: Tensor, formulas: list[Node]) -> "Adjoint":
        zero = torch.zeros((), dtype=values.dtype, device=values.device)
        adjoint = zero.expand(values.shape).as_subclass(Adjoint)
        adjoint.formulas = formulas
        return adjoint

    def __add__(self, other: Any) -> "Adjoint":
        return Adjoint.of(self, self.formulas + other.formulas)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """The calls that autograd makes."""
        if func in (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor):
            return args[0] + args[1]
        if func is torch.ops.aten.isnan.default:  # anomaly detection
            return torch.zeros((), dtype=torch.bool)
        return NotImplemented
