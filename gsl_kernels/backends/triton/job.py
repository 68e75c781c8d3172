"""A selection as the kernels see it.

Queries are numbered by *slot*, `head·padded + i`, where `padded` is `s` rounded up so that no
tile crosses heads. A launch covers a *chunk* of slots, and scratch memory is indexed within it.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contracts import Attended, Selection, heads, mean_span
from ..dtypes import accumulator
from ..weights import with_weights
from .csr import panel_of, rows_of
from .launch import Index, Kernel, Size, cdiv, power_of_two, round_up
from .masks import mask_of
from .tuning import Tile, tuning_for

MAX_KEPT = 128
"""The longest list that a kernel holds in registers."""


class Tensors(NamedTuple):
    """The tensors of a `Selection` and of attention, contiguous, and their results."""

    query: Any
    key: Any
    value: Any
    weight: Any
    query_bias: Any
    key_bias: Any
    row_scale: Any
    spans: Any
    scores: Any  # Triton reserves the name `values` in a tuple
    indices: Any
    weights: Any
    out: Any


def contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [x if x is None else x.contiguous() for x in tensors]


@cache
def _options(tile: Tile, gathered: int, value_d: int) -> dict[str, Any]:
    """The tile's, and the kept keys and their values' features in a step of `store_output`."""
    room = max(gathered * 32 * tile.warps // tile.rows, 1)
    depth = min(max(power_of_two(value_d), 4), 64, room)
    return tile.options() | {"PLACES": min(room // depth, 16), "VALUE_DEPTH": depth}


class Job:
    """Allocates a selection's results, and passes each kernel the arguments that it names.

    Given attention's `value`, it has an output of `dtype` too, unless k is above `MAX_KEPT`.
    """

    def __init__(
        self, selection: Selection, value: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> None:
        query, key, mask, sparse = selection.query, selection.key, selection.mask, selection.sparse
        self.selection, self.device, self.k = selection, query.device, selection.k
        self.tuning, self.span = tuning_for(self.device), mean_span(selection)
        self.heads, self.key_heads = heads(query), heads(key)
        *rows, self.d = query.shape
        self.s, self.m = rows[-1], key.shape[-2]

        value = value if self.k <= MAX_KEPT else None
        scores = query.new_empty(*rows, self.k, dtype=accumulator(query.dtype))
        inputs = contiguous(
            *(query, key, value, selection.weight, selection.query_bias, selection.key_bias),
            *(selection.row_scale, selection.spans),
        )
        indices = torch.empty_like(scores, dtype=torch.int64)
        weights = torch.empty_like(scores) if selection.softmax and self.k <= MAX_KEPT else None
        out = None if value is None else value.new_empty(*rows, value.shape[-1], dtype=dtype)
        self.tensors = Tensors._make((*inputs, scores, indices, weights, out))
        self.args: dict[str, Any] = {
            "job": self.tensors,
            "spans": self.tensors.spans,
            "mask": None if mask is None else mask_of(mask, query),
            "csr": sparse and rows_of(sparse[0]),
            "panel": sparse and panel_of(sparse[1], self.tuning.scan_csr.cols),
            "s": self.s,
            "m": self.m,
            "d": self.d,
            "k": self.k,
            "group": self.heads // self.key_heads,
            "value_group": 1 if value is None else self.heads // heads(value),
            "value_d": 0 if value is None else value.shape[-1],
            "exclude_self": int(selection.exclude_self),
            "scale": selection.scale,
            "slope": selection.slope,
            "PAIR": selection.pair if self.d else "none",
            "KEPT": min(max(power_of_two(self.k), 16), MAX_KEPT),
        }

    def tile_by(self, rows: int) -> None:
        """Lays out the slots for tiles whose heights divide `rows`."""
        self.tile_rows = rows
        self.args["padded"] = padded = round_up(self.s, rows)
        self.slots = self.heads * padded

    def splits(self, rows: int) -> int:
        """How many programs should share the keys of one tile of queries, to fill the GPU.

        Programs run in *waves* of two on each multiprocessor.
        """
        if self.span < 2 * self.tuning.split_keys:
            return 1
        tiles, wave = cdiv(self.slots, rows), 2 * self.tuning.processors
        most = min(max(wave // tiles, 3), self.span // self.tuning.split_keys)
        # The cost is the number of waves times a program's time: its share, plus a fixed part.
        return min((1, 2, most), key=lambda n: cdiv(tiles * n, wave) * (1 / n + 0.04))

    def chunk_size(self, bytes_per_slot: int) -> int:
        """As many slots as fit the workspace, rounded down to whole waves."""
        size = max(1, self.tuning.workspace // (bytes_per_slot * self.tile_rows))
        wave = 2 * self.tuning.processors
        if size * self.tile_rows >= self.slots:
            return self.slots
        return (size if size < wave else size // wave * wave) * self.tile_rows

    def chunks(self, size: int) -> Iterator[range]:
        return (range(at, min(at + size, self.slots)) for at in range(0, self.slots, size))

    def scratch(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def launch(self, kernel: Kernel, rows: range, tile: Tile, splits: int = 1, **args: Any) -> None:
        """Runs `splits` programs on each tile of some rows, which are usually a chunk's slots.

        `args` stay for later launches, unless those replace them.
        """
        room = self.tuning.gathered_for(self.args["value_d"], self.tensors.scores.itemsize)
        self.args.update(_options(tile, room, self.args["value_d"]), start=rows.start, **args)
        kernel.launch((len(rows) // tile.rows, splits), self.device, self.args)

    def results(self) -> Attended:
        *_, scores, indices, weights, out = self.tensors
        if weights is None:  # not asked for, or k is too large
            return out, *with_weights(self.selection, scores, indices)
        return out, scores, indices, weights


class Queries(NamedTuple):
    """A tile of slots inside a kernel. Those past a head's end repeat its last query."""

    local: Any
    """The slot within its chunk."""
    live: Any
    head: Any
    """A scalar."""
    at: Any
    """`head·s + i`."""
    origin: Any
    """Its row among all the queries of a head, scored or not."""
    row: Any
    """The same in 32 bits, and at most m."""
    first: Any
    last: Any


@triton.jit
def queries_at(
    spans: tl.tensor,
    local: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    i: tl.tensor,
    s: Index,
    m: Size,
) -> Queries:
    if spans is None:
        origin = i
        first = tl.zeros(i.shape, tl.int32)
        last = first + m
    else:
        origin = tl.load(spans + i)
        first = tl.load(spans + s + i).to(tl.int32)
        last = tl.load(spans + s + s + i).to(tl.int32)
    row = tl.minimum(origin, m).to(tl.int32)
    return Queries(local, live, head, head * s + i, origin, row, first, last)


@triton.jit
def locate(
    spans: tl.tensor, start: Index, padded: Index, s: Index, m: Size, ROWS: tl.constexpr
) -> Queries:
    """The queries of this program, which takes the `program_id(0)`th tile from slot `start`."""
    offset = tl.program_id(0).to(tl.int64) * ROWS
    head, local = (start + offset) // padded, offset + tl.arange(0, ROWS)
    i = start + local - head * padded
    return queries_at(spans, local, i < s, head, tl.minimum(i, s - 1), s, m)


@triton.jit
def key_range(queries: Queries, active: tl.tensor, m: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The smallest range that holds the spans of the active queries."""
    active = active & (queries.first < queries.last)
    return tl.min(tl.where(active, queries.first, m)), tl.max(tl.where(active, queries.last, 0))


@triton.jit
def within(queries: Queries, cols: tl.tensor) -> tl.tensor:
    """`[rows, cols]`: whether each key lies in its query's span."""
    width = (queries.last - queries.first).to(tl.uint32)
    return (cols - queries.first[:, None]).to(tl.uint32) < width[:, None]


@triton.jit
def eligible(queries: Queries, cols: tl.tensor, exclude_self: tl.tensor) -> tl.tensor:
    own = tl.where(exclude_self != 0, queries.row, -1)
    return within(queries, cols) & (cols != own[:, None])


@triton.jit
def scale_of(job: Tensors, queries: Queries, scale: tl.tensor) -> tl.tensor:
    """A scalar or `[rows, 1]`."""
    if job.row_scale is None:
        factor = tl.full((), scale, job.scores.dtype.element_ty)
    else:
        factor = tl.load(job.row_scale + queries.at)[:, None]
    return factor
