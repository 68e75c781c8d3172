"""Inner products of CSR rows, at a cost that follows their entries.

On listed edges, each entry of the query is looked up in the key's row. On tiles of pairs, the keys
are first spread into a `Panel`, so that one entry of a query meets a whole block of keys.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..csr import CSR
from .launch import ROOMY, Index, Kernel, cdiv
from .tuning import tuning_for


class Extent(NamedTuple):
    """Ranges of places, and a scalar that none is longer than."""

    first: Any
    last: Any
    longest: Any


class Rows(NamedTuple):
    """The tensors of a `CSR`."""

    entries: Any  # Triton reserves the name `values` in a tuple
    ptr: Any
    col: Any


class Panel(NamedTuple):
    """Keys in blocks, with a line of values for each feature of a block: one value a key."""

    lines: Any
    features: Any
    """Each line's feature, ascending in its block; None if every block has a line for each."""
    bounds: Any
    """Where each block's lines start."""
    nans: Any
    """NaN for a key that is not finite, and 0 for the others. It is added to their scores."""


def rows_of(x: CSR) -> Rows:
    return Rows(x.values.contiguous(), x.ptr.contiguous(), x.col.contiguous())


def panel_of(key: CSR, block: int) -> Panel:
    """Spreads the keys into blocks of `block`.

    The panel takes at most `Tuning.panel_bytes`, or `block` values an entry if that is more.
    """
    (m, width), values, row = key.shape, key.values, key.rows()
    blocks, features = cdiv(m, block), None
    line = row // block * width + key.col
    starts = torch.arange(blocks + 1, device=row.device)
    spare = tuning_for(row.device).panel_bytes // (block * values.element_size())
    if blocks * width <= max(len(line), spare):
        count, bounds = blocks * width, starts * width
    else:  # A feature that several keys share uses the first of their lines.
        ordered = line.sort().values
        count, bounds = len(line), key.ptr[(starts * block).clamp_max_(m)]
        line, features = torch.searchsorted(ordered, line), ordered % width
    lines = values.new_zeros(count * block).scatter_(0, line * block + row % block, values)
    nans = values.new_zeros(blocks * block).index_add_(0, row, values * 0)
    return Panel(lines, features, bounds, nans)


@triton.jit
def search(values: tl.tensor, ranges: Extent, target: tl.tensor) -> tl.tensor:
    """Each range's first place whose value is at least `target`, or its end. The values ascend."""
    low, high, longest = ranges
    low += tl.zeros_like(target)
    high += tl.zeros_like(low)
    while longest > 0:
        middle, unsettled = (low + high) >> 1, low < high
        less = tl.load(values + middle, mask=unsettled, other=0) < target
        low = tl.where(unsettled & less, middle + 1, low)
        high = tl.where(unsettled & ~less, middle, high)
        longest >>= 1
    return low


@triton.jit
def find(
    values: tl.tensor, ranges: Extent, target: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`search`, and whether it found the target itself, which is not negative."""
    at = search(values, ranges, target)
    return at, tl.load(values + at, mask=live & (at < ranges.last), other=-1) == target


@triton.jit
def extent(ptr: tl.tensor, rows: tl.tensor, live: tl.tensor) -> Extent:
    """The entries of the live rows."""
    first = tl.load(ptr + rows, mask=live, other=0)
    last = tl.load(ptr + rows + 1, mask=live, other=0)
    return Extent(first, last, tl.max(last - first))


@triton.jit
def panel_lines(
    panel: Panel, block: tl.tensor, features: tl.tensor, live: tl.tensor, COLS: tl.constexpr
) -> tl.tensor:
    """`[rows, COLS]`: each row's feature in all the keys of a block."""
    low = tl.load(panel.bounds + block)
    if panel.features is None:
        line = low + features
    else:
        high = tl.load(panel.bounds + block + 1)
        line, live = find(panel.features, Extent(low, high, high - low), features, live)
    pointers = panel.lines + line[:, None] * COLS + tl.arange(0, COLS)[None, :]
    return tl.load(pointers, mask=live[:, None], other=0.0)


@triton.jit
def panel_products(
    query: Rows, rows: tl.tensor, panel: Panel, block: tl.tensor, COLS: tl.constexpr
) -> tl.tensor:
    """`[rows, COLS]`: inner products with the keys of a block; NaN if either row is not finite.

    Shared features are added in ascending order, so the bits are the same with sides exchanged.
    """
    first, last, longest = extent(query.ptr, rows, rows >= 0)
    nans = tl.zeros(rows.shape, query.entries.dtype.element_ty)
    total = nans[:, None] + tl.load(panel.nans + block * COLS + tl.arange(0, COLS))[None, :]
    for place in range(longest):
        live = first + place < last
        value = tl.load(query.entries + first + place, mask=live, other=0.0)
        feature = tl.load(query.col + first + place, mask=live, other=0)
        keys = panel_lines(panel, block, feature, live, COLS)
        total = tl.fma(tl.broadcast_to(value[:, None], keys.shape), keys, total)
        nans += value * 0
    return total + nans[:, None]


@Kernel.compiled_with(ROOMY)
def csr_pairs_kernel(
    out: tl.tensor,
    query: Rows,
    key: Rows,
    row: tl.tensor,
    col: tl.tensor,
    count: Index,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    edges = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    i = tl.load(row + edges, mask=edges < count, other=-1)[:, None]
    j = tl.load(col + edges, mask=edges < count, other=-1)[:, None]
    first, last, longest = extent(query.ptr, i, (i >= 0) & (j >= 0))
    keys = extent(key.ptr, j, (i >= 0) & (j >= 0))
    total = tl.zeros((ROWS, COLS), out.dtype.element_ty)
    for done in range(0, longest, COLS):
        own = first + done + tl.arange(0, COLS)[None, :]
        feature = tl.load(query.col + own, mask=own < last, other=0)
        other, shared = find(key.col, keys, feature, own < last)
        a = tl.load(query.entries + own, mask=shared, other=0.0)
        total = tl.fma(a, tl.load(key.entries + other, mask=shared, other=0.0), total)
    tl.store(out + edges, tl.sum(total, 1), mask=edges < count)


@Kernel.compiled_with(ROOMY)
def csr_sums_kernel(
    out: tl.tensor,
    features: tl.tensor,
    owner: tl.tensor,
    edges: Rows,
    key: Rows,
    count: Index,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """For each entry of the queries, a sum over the edges of its `owner`, in their order."""
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    feature = tl.load(features + own, mask=own < count, other=0)[:, None]
    i = tl.load(owner + own, mask=own < count, other=-1)[:, None]
    first, last, longest = extent(edges.ptr, i, i >= 0)
    total = tl.zeros((ROWS, COLS), out.dtype.element_ty)
    for done in range(0, longest, COLS):
        edge = first + done + tl.arange(0, COLS)[None, :]
        j = tl.load(edges.col + edge, mask=edge < last, other=-1)
        other, shared = find(key.col, extent(key.ptr, j, j >= 0), feature, j >= 0)
        weight = tl.load(edges.entries + edge, mask=shared, other=0.0)
        total = tl.fma(weight, tl.load(key.entries + other, mask=shared, other=0.0), total)
    tl.store(out + own, tl.sum(total, 1), mask=own < count)


def sparse_products(
    query: CSR, key: CSR, row: Tensor, col: Tensor, weight: Tensor | None
) -> Tensor:
    out = query.values.new_empty(len(col if weight is None else query.col))
    tile = tuning_for(out.device).csr
    args: dict[str, Any] = {"out": out, "key": rows_of(key), "count": len(out), **tile.options()}
    grid = cdiv(len(out), tile.rows), 1
    if weight is None:
        ends = {"row": row.contiguous(), "col": col.contiguous()}
        csr_pairs_kernel.launch(grid, out.device, args | ends | {"query": rows_of(query)})
    elif len(out):
        row, order = row.sort(stable=True)
        ptr = torch.searchsorted(row, torch.arange(len(query.ptr), device=row.device))
        args |= {"features": query.col.contiguous(), "owner": query.rows()}
        edges = Rows(entries=weight[order], ptr=ptr, col=col[order])
        csr_sums_kernel.launch(grid, out.device, args | {"edges": edges})
    return out
