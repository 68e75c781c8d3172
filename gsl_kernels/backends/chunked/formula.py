"""`sweep` and `sparse_products` in plain torch, a bounded chunk at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..contracts import SweepJob
from ..csr import CSR, sparse_sides, spread
from ..entrywise import absorbing_product, combine
from ..opcodes import OUTPUTS, Step
from .terms import CHUNK, TERMS, pair_values


def sparse_products(
    query: CSR, key: CSR, row: Tensor, col: Tensor, weight: Tensor | None
) -> Tensor:
    out = query.values.new_zeros(len(col if weight is None else query.col))
    edges = ((row >= 0) & (col >= 0)).nonzero().squeeze(1)
    if not len(edges) or not len(query.col) or not len(key.col):
        return out
    entries = key.rows() * key.width + key.col
    for part in edges.split(max(1, CHUNK // int(query.ptr.diff().max()))):
        _, owner, own = spread(query.ptr, row[part])
        wanted = col[part][owner] * key.width + query.col[own]
        other = torch.searchsorted(entries, wanted).clamp_max_(len(entries) - 1)
        # For each column that an edge's two rows share: the edge, and the entry on either side.
        shared = (entries[other] == wanted).nonzero().squeeze(1)
        edge, own, other = part[owner[shared]], own[shared], other[shared]
        if weight is None:
            out.index_add_(0, edge, query.values[own] * key.values[other])
        else:
            out.index_add_(0, own, weight[edge] * key.values[other])
    return out


def _padded(x: CSR, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
    """Some rows' places, columns and values, padded to one length with column `width` and 0."""
    ptr = x.ptr[rows.start : rows.stop + 1]
    at = ptr[:-1, None] + torch.arange(int(ptr.diff().max()), device=ptr.device)
    real = at < ptr[1:, None]
    at = at * real
    return at, x.col[at].masked_fill_(~real, x.width), x.values[at].masked_fill_(~real, 0)


def _compact(query: CSR, key: CSR, rows: slice, cols: slice) -> tuple[Tensor, ...]:
    """Pads both sides of a tile, and renumbers the columns among those that the queries use.

    Returns the queries' places, columns and values, the keys' columns and values, and a zero
    matrix of used columns by queries. Its last row takes padding and every other column.
    """
    at, query_col, query_values = _padded(query, rows)
    _, key_col, key_values = _padded(key, cols)
    used = torch.cat((query_col.flatten(), query.ptr.new_full((1,), query.width))).unique()
    slot = torch.searchsorted(used, key_col)
    slot.masked_fill_(used[slot] != key_col, len(used) - 1)
    panel = query_values.new_zeros(len(used), len(at))
    return at, torch.searchsorted(used, query_col).T, query_values, slot, key_values, panel


def sparse_dot(query: CSR, key: CSR, rows: slice, cols: slice) -> Tensor:
    """The inner products of some rows of `query` with some of `key`."""
    _, own, query_values, slot, values, panel = _compact(query, key, rows, cols)
    panel.scatter_(0, own, query_values.T)
    total = (values * 0).sum(1, keepdim=True) + (query_values * 0).sum(1)  # NaN if not finite
    for p in range(slot.shape[1]):  # in order, so that the transpose has the same bits
        total += panel[slot[:, p]] * values[:, p, None]
    return total.T


class _Tile:
    """Runs a program's steps on one block of rows and columns."""

    def __init__(self, job: SweepJob, rows: slice, cols: slice) -> None:
        self.job, self.rows, self.cols = job, rows, cols
        self.shape = rows.stop - rows.start, cols.stop - cols.start

    def leaf(self, step: Step, data: list[Tensor]) -> Tensor:
        """The value of a step that has no args. It broadcasts to the tile."""
        rows, cols, op = self.rows, self.cols, step.op
        if op == "number":
            return self.job.outputs[0].new_full((), step.number, dtype=self.job.dtype)
        if op in ("row", "col", "row_id", "col_id"):
            x = data[0][rows, None] if op.startswith("row") else data[0][cols]
            return x.long() if op.endswith("id") else x
        if op == "sparse_dot":
            return sparse_dot(*sparse_sides(data, step.number), rows, cols)
        if op == "edges":
            row, col, edge = self._edges(data)
            return data[0].new_zeros(self.shape).index_put_((row, col), data[0][edge], True)
        if op == "matrix":
            at = data[1][rows, None] + data[2][cols]
            inside = (at >= 0) & (at < len(data[0]))
            out = at.new_zeros(self.shape, dtype=self.job.dtype)
            return out.masked_scatter_(inside, data[0][at[inside]].to(out.dtype))
        return pair_values(op, data[0][rows, None], data[1][cols], [*data, None][2])

    def output(self, step: Step, args: list[Tensor], data: list[Tensor], out: Tensor) -> None:
        """Adds the tile's share to an output."""
        rows, op, a = self.rows, step.op, args[0].expand(self.shape)
        if op == "sum":
            out[rows] += absorbing_product(a, args[1]).sum(1)
        elif op == "count":
            out[rows] += a.count_nonzero(1)
        elif op == "sample":
            row, col, edge = self._edges(data)
            out[edge] = a[row, col]
        elif op == "sparse_copy":
            self._sparse_copy(*sparse_sides(data, step.number), a, out)
        else:
            terms = data[0][self.cols]
            if op != "copy":
                terms = TERMS[op](data[1][rows, None] - terms)
            a = a[..., None]
            out[rows] += (a * terms).masked_fill_(a == 0, 0).sum(1)

    def append(
        self, step: Step, args: list[Tensor], ends: Tensor, cursor: Tensor, out: Tensor
    ) -> None:
        """For "columns" and "values": lists a row's entries from its cursor, up to its end."""
        keep = (args[0] != 0).expand(self.shape)
        at = cursor[self.rows, None] + keep.cumsum(1) - 1
        cursor[self.rows] = at[:, -1] + 1
        row, col = (keep & (at < ends[self.rows, None])).nonzero().unbind(1)
        items = col + self.cols.start if len(args) == 1 else args[1].expand(self.shape)[row, col]
        out[at[row, col]] = items

    def _edges(self, data: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        ptr, col, order = data[1:4]
        _, row, at = spread(ptr, torch.arange(self.rows.start, self.rows.stop, device=ptr.device))
        col = col[at] - self.cols.start
        inside = (col >= 0) & (col < self.shape[1])
        return row[inside], col[inside], order[at[inside]]

    def _sparse_copy(self, query: CSR, key: CSR, a: Tensor, out: Tensor) -> None:
        at, own, _, slot, values, panel = _compact(query, key, self.rows, self.cols)
        for p in range(slot.shape[1]):
            panel.index_add_(0, slot[:, p], absorbing_product(a.T, values[:, p, None]))
        real = own < len(panel) - 1
        out[at.T[real]] += panel.gather(0, own)[real]


def _tiles(job: SweepJob) -> Iterator[_Tile]:
    (n, m), height = job.shape, 128
    depth = max([x.shape[1] for x in job.tensors if x.dim() == 2] + [len(job.program)])
    width = max(1, CHUNK // (height * depth))
    for row in range(0, n, height):
        rows, first, last = slice(row, min(row + height, n)), 0, m
        if job.reach is not None:
            starts, ends = job.reach[:, rows]
            empty = starts >= ends
            first = int(starts.masked_fill(empty, m).min())
            last = int(ends.masked_fill(empty, 0).max())
        for col in range(first, last, width):
            yield _Tile(job, rows, slice(col, min(col + width, last)))


def sweep(job: SweepJob) -> None:
    lists = [(i, step) for i, step in enumerate(job.program) if step.op in ("columns", "values")]
    cursors = {i: job.tensors[step.data[1]][:-1].clone() for i, step in lists}
    for tile in _tiles(job):
        values, outputs = dict[int, Tensor](), iter(job.outputs)
        for i, step in enumerate(job.program):
            args, data = [values[a] for a in step.args], [job.tensors[x] for x in step.data]
            if i in cursors:
                tile.append(step, args, data[1][1:], cursors[i], next(outputs))
            elif step.op in OUTPUTS:
                tile.output(step, args, data, next(outputs))
            elif args:
                values[i] = combine(step.op, step.number, args, job.dtype)
            else:
                values[i] = tile.leaf(step, data)
