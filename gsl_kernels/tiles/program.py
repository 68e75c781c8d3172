"""A formula as a flat list of steps, in which nothing is computed twice."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .formula import OUTPUTS, Node

MAX_ARRAYS = 256
"""Inputs and outputs of one sweep; `kMaxArrays` in csrc/cpu/api.h."""


class Step(NamedTuple):
    """A `Node` whose args are numbers of earlier steps, and whose data are numbers of tensors."""

    op: str
    args: tuple[int, ...]
    data: tuple[int, ...]
    number: float


Program = tuple[Step, ...]


class Flat(NamedTuple):
    program: Program
    data: list[Any]
    results: list[int]
    """For each output asked for, its place among the program's outputs, which are distinct."""


def flatten(outputs: Sequence[Node], identity: Callable[[Any], int] = id) -> Flat:
    """The steps for some outputs. Data with the same `identity` count as one."""
    steps: dict[Step, int] = {}
    visited: dict[int, int] = {}
    slots: dict[int, int] = {}
    data: list[Any] = []

    def slot(x: Any) -> int:
        at = slots.setdefault(identity(x), len(data))
        if at == len(data):
            data.append(x)
        return at

    def visit(node: Node) -> int:
        at = visited.get(id(node))
        if at is None:
            op, args = node.op, tuple(map(visit, node.args))
            if op in ("mul", "sum", "kept") or (op == "add" and node.number == 1):
                args = tuple(sorted(args))
            step = Step(op, args, tuple(map(slot, node.data)), node.number)
            at = visited[id(node)] = steps.setdefault(step, len(steps))
        return at

    ends = [visit(node) for node in outputs]
    order = sorted(set(ends))
    return Flat(tuple(steps), data, [order.index(end) for end in ends])


@lru_cache(512)
def encode(program: Program) -> str:
    """The program as an argument of a registered op."""
    return json.dumps(program)


@lru_cache(512)
def decode(code: str) -> Program:
    return tuple(Step(op, tuple(args), tuple(data), x) for op, args, data, x in json.loads(code))


def zero_outputs(program: Program, tensors: Sequence[Tensor], n: int, like: Tensor) -> list[Tensor]:
    """Zeros for each output, in the order of the steps. `like` has the dtype and the device."""
    outputs = []
    for step in program:
        if step.op not in OUTPUTS:
            continue
        shape = tensors[step.data[0]].shape if step.data else (n,)
        dtype = torch.int64 if step.op in ("count", "columns") else like.dtype
        outputs.append(like.new_zeros((n, shape[1]) if len(shape) == 2 else shape, dtype=dtype))
    return outputs
