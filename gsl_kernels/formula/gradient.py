"""The backward pass of a program, as programs of the same kind.

Reverse mode runs on the formula: each node's adjoint is another n×m formula, and each input's
gradient is a sum along its rows or its columns. Column sums are row sums of the transpose, so
every result has one owner and one order of summation. In a square matrix both kinds share a
sweep, and where query and key are one tensor they share the scores and the last product too.
"""

from functools import lru_cache
from typing import NamedTuple

from ..backends.opcodes import MASKS, OUTPUTS, Program
from . import nodes as f
from .nodes import Node
from .program import Flat, flatten, unflatten


class Target(NamedTuple):
    """Where an output of the backward pass goes."""

    slot: int
    times: int | None = None
    """The slot of a weight that multiplies it."""
    pooled: bool = False
    """Its rows are added up first."""
    deferred: bool = False
    """It is no output but a formula: the adjoint of cached scores."""


class BackwardPass(NamedTuple):
    """One sweep of the backward pass."""

    flat: Flat
    """Its data are slots: the forward pass's inputs, then the gradients of its outputs."""
    targets: list[Target]
    sides: tuple[bool, bool]
    """Whether it sums along the forward pass's rows, and along its columns."""


def plus(a: Node | None, b: Node) -> Node:
    """`a + b`, with a common factor taken out."""
    if a is None:
        return b
    if a.op == b.op == "mul":
        for i in (0, 1):
            for j in (0, 1):
                if a.args[i] is b.args[j]:
                    return f.mul(a.args[i], f.add(a.args[1 - i], b.args[1 - j]))
    return f.add(a, b)


class _Adjoints:
    """Sends adjoints from the outputs to the leaves, and collects the sums that they call for."""

    def __init__(self, needs: tuple[bool, ...], square: bool) -> None:
        self.needs, self.square = needs, square
        self.transpose = f.transposer()
        self.varies: set[int] = set()  # the ids of nodes that depend on an input in `needs`
        self.adjoints: dict[int, Node] = {}
        # By (transposed, target, op, data, number): contributions that can be added as tiles.
        self.tiles: dict[tuple[bool, Target, str, tuple[int, ...], float], Node] = {}
        self.deferred: list[BackwardPass] = []
        self.sides = [False, False]  # whether any sum runs along rows, and along columns

    def send(self, node: Node, adjoint: Node) -> None:
        if id(node) in self.varies:
            self.adjoints[id(node)] = plus(self.adjoints.get(id(node)), adjoint)

    def emit(self, flip: bool, target: Target, op: str, tile: Node, like: Node) -> None:
        """Adds the output `op` of `tile`, or of its transpose, with the data of `like`."""
        if self.needs[target.slot]:
            self.sides[flip] = True
            key = flip and not self.square, target, op, like.data, like.number
            self.tiles[key] = plus(self.tiles.get(key), self.transpose(tile) if flip else tile)

    def output(self, node: Node, grad: int, uniform: bool) -> None:
        a, data = node.args[0], node.data
        if node.op == "sum":
            b, g = node.args[1], Node("row", (), (grad,), float(uniform))
            if a is b:
                return self.send(a, f.mul(f.mul(f.number(2), g), a))
            self.send(a, f.mul(g, b))
            self.send(b, f.mul(g, a))
        elif node.op == "copy":
            self.send(a, f.leaf("dot", grad, data[0]))
            self.emit(True, Target(data[0]), "copy", a, f.leaf("", grad))
        elif node.op == "sparse_copy":
            scores = Node("sparse_dot", (), (grad, *data[1:]), node.number)
            self.send(a, scores)
            self.emit(True, Target(data[3]), "sparse_copy", a, self.transpose(scores))
        elif node.op == "sample":
            self.send(a, f.leaf("edges", grad, *data[1:]))
        else:
            raise NotImplementedError("the l2 and L1 scores have no second derivative")

    def inner(self, node: Node, adjoint: Node) -> None:
        a, b = node.args[0], node.args[-1]
        if node.op == "add":
            self.send(a, adjoint)
            self.send(b, adjoint if node.number == 1 else f.mul(f.number(node.number), adjoint))
        elif node.op == "mul":
            self.send(a, f.mul(adjoint, b))
            self.send(b, f.mul(adjoint, a))
        else:
            self.send(a, f.mul(adjoint, node))

    def leaf(self, node: Node, adjoint: Node) -> None:
        op, data = node.op, node.data
        if op in ("row", "col"):
            return self.emit(op == "col", Target(data[0]), "sum", adjoint, f.ZERO)
        if op == "edges":
            return self.emit(False, Target(data[0]), "sample", adjoint, node)
        if op == "matrix" and node.number:  # a cache, perhaps read as its transpose
            flat = flatten([adjoint if node.number > 0 else self.transpose(adjoint)], int)
            targets = [Target(data[0], deferred=True)]
            return self.deferred.append(BackwardPass(flat, targets, (False, False)))
        if op == "l2":
            adjoint = f.mul(f.number(-2), adjoint)
        for flip, side in ((False, node), (True, self.transpose(node))):
            own, other = side.data[:2]
            if op == "sparse_dot":
                self.emit(flip, Target(own), "sparse_copy", adjoint, side)
            elif op == "dot":
                self.emit(flip, Target(own), "copy", adjoint, f.leaf("", other))
            elif op == "l2":
                self.emit(flip, Target(own), "difference", adjoint, f.leaf("", other, own))
            else:
                self.emit(flip, Target(own, data[2]), "sign", adjoint, f.leaf("", other, own))
        if op == "l1":
            target = Target(data[2], pooled=True)
            self.emit(False, target, "distance", adjoint, f.leaf("", data[1], data[0]))

    def sweeps(self) -> list[BackwardPass]:
        found = self.deferred[:]
        for transposed in (False, True):
            outputs, targets = [], []
            for (flip, target, op, data, number), tile in self.tiles.items():
                if flip == transposed:
                    summed = f.row_sums(tile) if op == "sum" else Node(op, (tile,), data, number)
                    outputs.append(summed)
                    targets.append(target)
            if outputs:
                sides = (
                    (self.sides[0], self.sides[1]) if self.square else (not transposed, transposed)
                )
                found.append(BackwardPass(flatten(outputs, int), targets, sides))
        return found


@lru_cache(512)
def backward(
    program: Program,
    needs: tuple[bool, ...],
    given: tuple[bool, ...],
    square: bool,
    uniform: tuple[int, ...] = (),
) -> list[BackwardPass]:
    """The sweeps for the inputs in `needs`, from the gradients of the outputs in `given`.

    In a square matrix, the outputs in `uniform` have one gradient for all rows, as under a sum. The
    terms along rows and along columns of a symmetric formula are then the same steps.
    """
    state, nodes = _Adjoints(needs, square), unflatten(program, range(len(needs)))
    for step, node in zip(program, nodes, strict=True):
        varies = any(needs[i] for i in step.data) or any(id(x) in state.varies for x in node.args)
        if varies and step.op not in MASKS:
            state.varies.add(id(node))
    for i, node in enumerate(node for node in nodes if node.op in OUTPUTS):
        if given[i]:
            state.output(node, len(needs) + i, i in uniform)
    for node in reversed(nodes):
        if id(node) in state.adjoints:
            (state.inner if node.args else state.leaf)(node, state.adjoints[id(node)])
    return state.sweeps()
