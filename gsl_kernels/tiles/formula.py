"""Formulas for an n×m matrix that is never stored, and for the sums along its rows.

A formula is a tree of `Node`s. These are its operations, for entry (i, j), with `a`, `b` and `c`
for the node's `args`. Float tensors all have one dtype, float32 or float64.

    op           data                   entry
    number                              `number`
    row, col     v                      v[i], v[j]
    row_id       v (int32)              v[i], and likewise `col_id`; for `kept` and `within` only
    dot, l2      q, k                   pair(q[i], k[j]), as in `backends.base.Selection`
    l1           q, k, weight
    sparse_dot   q, k (3 tensors each)  q[i]·k[j] on CSR values, ptr and col; `number` columns
    edges        weight, 2 × `Pattern`  the sum of the weights listed at (i, j)
    matrix       flat, rows, cols       flat[rows[i] + cols[j]], or 0 out of range; may be bool
    add                                 a + number·b
    mul                                 a·b, and 0 if either is 0 whatever the other
    exp                                 eᵃ, for a <= 0
    above                               0 if a <= b, else 1
    kept                                1 if mix(a + b) >= number, else 0; see `graph.dropout`
    within                              1 if (a - b) mod 2³² < c mod 2³², else 0

Because `mul` absorbs NaN and infinity, an entry that is not kept leaves no trace. The outputs
below ignore their other factor too where a is 0.

    op           data                   result
    sum                                 [n]: Σ_j mul(a, b)
    copy         x                      [n, d]: Σ_j a·x[j]
    difference   x, own                 [n, d]: Σ_j a·(own[i] - x[j]); `sign` and `distance` take
                                        the sign and the size of that difference
    sparse_copy  as sparse_dot          like q's values: Σ_j a·k[j] at the entries of q
    sample       as edges               like the weight: a at each edge
    count                               [n], int64: the entries of a that are not 0
    columns      like, ptr              like `like`, int64: their columns, row i's from ptr[i] on
    values       like, ptr              like `like`: b at those entries

A pair has the same bits in every sweep and in the transpose, so a threshold keeps the same
entries forward and backward.
"""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._sparse import Sparse

PAIRS = ("dot", "l2", "l1", "sparse_dot")
MASKS = ("above", "kept", "within")
PRODUCTS = ("copy", "difference", "sign", "distance")
OUTPUTS = ("sum", *PRODUCTS, "sparse_copy", "sample", "count", "columns", "values")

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


class Pattern(NamedTuple):
    """Edges by row, then by column. Edge p of that order is number `order[p]` of the list."""

    ptr: Tensor
    col: Tensor
    order: Tensor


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


def sparse_dot(query: Sparse, key: Sparse) -> Node:
    return Node("sparse_dot", (), (*query[:3], *key[:3]), float(query.width))


def sparse_sides(data: Sequence[Tensor], width: float) -> tuple[Sparse, Sparse]:
    """The inverse of `sparse_dot`, from its node's data and number."""
    return Sparse._make((*data[:3], int(width))), Sparse._make((*data[3:], int(width)))


def edges(row: Tensor, col: Tensor, weight: Tensor, shape: tuple[int, int]) -> Node:
    def pattern(row: Tensor, col: Tensor, n: int, m: int) -> Pattern:
        entries, order = (row * m + col).sort(stable=True)
        ptr = torch.searchsorted(entries, torch.arange(n + 1, device=row.device) * m)
        return Pattern(ptr, col[order], order)

    return leaf("edges", weight, *pattern(row, col, *shape), *pattern(col, row, *shape[::-1]))


def row_sums(a: Node) -> Node:
    return Node("sum", a.args if a.op == "mul" else (a, ONE))


def product(a: Node, x: Any) -> Node:
    return Node("copy", (a,), (x,))


def rewriter(change: Callable[[Node], Node]) -> Callable[[Node], Node]:
    """Applies `change` to each leaf with data. Shared nodes stay shared, unchanged ones stay."""
    done: dict[int, tuple[Node, Node]] = {}  # holds the old node, so that its id stays its own

    def rewrite(node: Node) -> Node:
        if id(node) not in done:
            new = change(node) if node.data else node._replace(args=tuple(map(rewrite, node.args)))
            same = new.op == node.op and all(map(is_, new.args + new.data, node.args + node.data))
            done[id(node)] = node, node if same else new
        return done[id(node)][1]

    return rewrite


def transposer() -> Callable[[Node], Node]:
    def flip(node: Node) -> Node:
        if node.op in _MIRRORED:
            return node._replace(op=_MIRRORED[node.op])
        return node._replace(data=tuple(node.data[i] for i in _SWAPPED[node.op]))

    return rewriter(flip)


def taker(rows: Tensor | None, cols: Tensor | None) -> Callable[[Node], Node]:
    """From the formula of A to that of `A[rows][:, cols]`. None takes all. Not for `edges`."""
    taken: dict[tuple[int, int], Any] = {}  # features that were one tensor stay one

    def take(x: Any, index: Tensor | None) -> Any:
        slot = id(x.values if isinstance(x, Sparse) else x), id(index)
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
