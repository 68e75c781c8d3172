"""Formulas for an n×m matrix that is never stored, and for the sums along its rows.

A formula is a directed acyclic graph of `Node`s, whose opcodes `backends.opcodes` defines.
"""

from collections.abc import Callable
from operator import is_
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..backends.csr import CSR, sparse_sides

Result = TypeVar("Result")

_MIRRORED = {"row": "col", "col": "row", "row_id": "col_id", "col_id": "row_id"}
_SWAPPED = {
    "dot": (1, 0),
    "l2": (1, 0),
    "l1": (1, 0, 2),
    "sparse_dot": (3, 4, 5, 0, 1, 2),
    "edges": (0, 4, 5, 6, 1, 2, 3),
    "matrix": (0, 2, 1),
}


class Node(NamedTuple):
    """Compare nodes with `is`: their data are tensors."""

    op: str
    args: tuple["Node", ...] = ()
    data: tuple[Any, ...] = ()
    number: float = 0.0


def number(value: float) -> Node:
    return Node("number", number=float(value))


ZERO, ONE = number(0), number(1)


def leaf(op: str, *data: Any) -> Node:
    return Node(op, (), data)


def add(a: Node, b: Node, factor: float = 1.0) -> Node:
    return Node("add", (a, b), (), float(factor))


def mul(a: Node, b: Node) -> Node:
    return b if a is ONE else a if b is ONE else Node("mul", (a, b))


def above(a: Node, b: Node) -> Node:
    return Node("above", (a, b))


def activate(z: Node, slope: float) -> Node:
    """z where it is positive, else slope·z."""
    return z if slope == 1 else mul(z, add(number(slope), above(z, ZERO), 1 - slope))


def within(position: Tensor, first: Tensor, width: Tensor) -> Node:
    """1 where `first[i] <= position[j] < first[i] + width[i]`, in 32-bit arithmetic."""
    ids = (leaf("col_id", position.int()), leaf("row_id", first.int()), leaf("row_id", width.int()))
    return Node("within", ids)


def pair(name: str, query: Tensor, key: Tensor, weight: Tensor | None = None) -> Node:
    if name == "none":
        return number(0)
    data: tuple[Tensor, ...] = (query, key) if weight is None else (query, key, weight)
    if query.shape[1] == 0:  # one feature of zeros, so that no back end meets an empty sum
        data = tuple(torch.nn.functional.pad(x, (0, 1)) for x in data)
    return leaf(name, *data)


def sparse_dot(query: CSR, key: CSR) -> Node:
    return Node("sparse_dot", (), (*query.tensors, *key.tensors), float(query.width))


def edges(row: Tensor, col: Tensor, weight: Tensor, shape: tuple[int, int]) -> Node:
    def pattern(row: Tensor, col: Tensor, n: int, m: int) -> tuple[Tensor, ...]:
        """CSR of the edges by row, then by column. Its entry p is edge `order[p]` of the list."""
        entries, order = (row * m + col).sort(stable=True)
        ptr = torch.searchsorted(entries, torch.arange(n + 1, device=row.device) * m)
        return ptr, col[order], order

    return leaf("edges", weight, *pattern(row, col, *shape), *pattern(col, row, *shape[::-1]))


def row_sums(a: Node) -> Node:
    return Node("sum", a.args if a.op == "mul" else (a, ONE))


def product(a: Node, x: Any) -> Node:
    return Node("copy", (a,), (x,))


def fold(
    root: Node, visit: Callable[[Node, list[Result]], Result], done: dict[int, Result]
) -> Result:
    """`visit(node, its args' results)` on each node under `root`, args first, from left to right.

    `done` has the results so far by the nodes' ids, so a shared node is visited once. It is a loop:
    formulas can be deeper than Python's stack, and a recursive closure would keep tensors alive.
    """
    stack = [(root, iter(root.args))]
    while id(root) not in done:
        node, args = stack[-1]
        for arg in args:
            if id(arg) not in done:
                stack.append((arg, iter(arg.args)))
                break
        else:
            done[id(node)] = visit(node, [done[id(arg)] for arg in node.args] if node.args else [])
            stack.pop()
    return done[id(root)]


def rewriter(change: Callable[[Node], Node]) -> Callable[[Node], Node]:
    """Applies `change` to each leaf with data. Shared nodes stay shared, unchanged ones stay."""
    done: dict[int, Node] = {}
    seen: list[Node] = []  # so that no other node can take one of the ids in `done`

    def visit(node: Node, args: list[Node]) -> Node:
        seen.append(node)
        new = change(node) if node.data else Node(node.op, tuple(args), (), node.number)
        same = new.op == node.op and all(map(is_, new.args + new.data, node.args + node.data))
        return node if same else new

    return lambda root: fold(root, visit, done)


def transposer() -> Callable[[Node], Node]:
    def flip(node: Node) -> Node:
        if node.op in _MIRRORED:  # a number marks equal values, which are their own transpose
            return node if node.number else node._replace(op=_MIRRORED[node.op])
        data = tuple(node.data[i] for i in _SWAPPED[node.op])
        return Node(node.op, (), data, -node.number if node.op == "matrix" else node.number)

    return rewriter(flip)


def taker(rows: Tensor | None, cols: Tensor | None) -> Callable[[Node], Node]:
    """From the formula of A to that of `A[rows][:, cols]`. None takes all. Not for `edges`."""
    taken: dict[tuple[int, int], Any] = {}  # features that were one tensor stay one

    def take(x: Any, index: Tensor | None) -> Any:
        slot = id(x.values if isinstance(x, CSR) else x), id(index)
        if slot not in taken:
            taken[slot] = x if index is None else x.index_select(0, index)
        return taken[slot]

    def change(node: Node) -> Node:
        data = node.data
        if node.op == "sparse_dot":
            query, key = sparse_sides(data, node.number)
            return sparse_dot(take(query, rows), take(key, cols))
        if node.op in _MIRRORED:
            return leaf(node.op, take(data[0], rows if node.op.startswith("row") else cols))
        if node.op == "matrix":
            return leaf("matrix", data[0], take(data[1], rows), take(data[2], cols))
        return leaf(node.op, take(data[0], rows), take(data[1], cols), *data[2:])

    return rewriter(change)
