"""A formula as a flat list of steps, in which nothing is computed twice."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.opcodes import OUTPUTS, Program, Step
from ..backends.pages import on_huge_pages
from .nodes import ONE, Node, fold


class Flat(NamedTuple):
    program: Program
    data: list[Any]
    ends: list[int]
    """The step of each formula that was asked for."""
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

    def visit(node: Node, args: list[int]) -> int:
        if node.op in ("mul", "sum", "kept") or (node.op == "add" and node.number == 1):
            args.sort()  # they commute
        step = Step(node.op, tuple(args), tuple(map(slot, node.data)), node.number)
        return steps.setdefault(step, len(steps))

    ends = [fold(node, visit, visited) for node in outputs]
    order = sorted(set(ends))
    return Flat(tuple(steps), data, ends, [order.index(end) for end in ends])


def unflatten(program: Program, data: Sequence[Any]) -> list[Node]:
    """A node for each step."""
    nodes: list[Node] = []
    for op, args, slots, number in program:
        node = Node(op, tuple(nodes[i] for i in args), tuple(data[i] for i in slots), number)
        nodes.append(ONE if (op, number) == ("number", 1) else node)
    return nodes


def shared(formulas: Sequence[Node]) -> list[Node]:
    """The same formulas, in which equal parts are one node."""
    flat = flatten(formulas)
    nodes = unflatten(flat.program, flat.data)
    return [nodes[end] for end in flat.ends]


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
        output = like.new_empty((n, shape[1]) if len(shape) == 2 else shape, dtype=dtype)
        outputs.append(on_huge_pages(output).zero_())
    return outputs
