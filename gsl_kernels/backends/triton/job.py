"""A selection as the kernels see it.

Queries are numbered by *slot*, `head·padded + i`, where `padded` is `s` rounded up so that no
tile crosses heads. A launch covers a *chunk* of slots, and scratch memory is indexed within it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contracts import Selected, Selection, heads, mask_layout
from ..dtypes import accumulator
from ..weights import with_weights
from .csr import panel_of, rows_of
from .launch import Index, Size, cdiv, launch, power_of_two, round_up
from .tuning import Tile, tuning_for

MAX_KEPT = 128
"""The longest list that a kernel holds in registers. A larger k takes several rounds."""


class Tensors(NamedTuple):
    """The tensors of a `Selection`, contiguous except for the mask, and its results."""

    query: Any
    key: Any
    weight: Any
    query_bias: Any
    key_bias: Any
    row_scale: Any
    mask: Any
    mask_offsets: Any
    spans: Any
    scores: Any  # Triton reserves the name `values` in a tuple
    indices: Any
    weights: Any


def is_large(selection: Selection) -> bool:
    """True if the exact scan would take longer than the ten launches of another route."""
    (s, d), m = selection.query.shape[-2:], selection.key.shape[-2]
    work, tuning = heads(selection.query) * s * m * (d + 64), tuning_for(selection.query.device)
    # The host cannot see how short the spans are, and in a batch of graphs most are.
    enough = tuning.large_work * (1 if selection.spans is None else 8)
    return m >= tuning.large_keys and work >= enough


class Job:
    """Allocates a selection's results, and passes each kernel the arguments that it names."""

    def __init__(self, selection: Selection) -> None:
        self.selection, self.tuning = selection, tuning_for(selection.query.device)
        query, key, mask = selection.query, selection.key, selection.mask
        self.device, self.k = query.device, selection.k
        self.heads, self.key_heads = heads(query), heads(key)
        (self.s, self.d), self.m = query.shape[-2:], key.shape[-2]

        values = query.new_empty((*query.shape[:-1], self.k), dtype=accumulator(query.dtype))
        indices = torch.empty_like(values, dtype=torch.int64)
        weights = torch.empty_like(values) if selection.softmax and self.k <= MAX_KEPT else None
        offsets, row_stride, key_stride = (None, 0, 0) if mask is None else mask_layout(mask, query)
        names = ("query", "key", "weight", "query_bias", "key_bias", "row_scale", "spans")
        given = {name: getattr(selection, name) for name in names}
        dense = {name: None if x is None else x.contiguous() for name, x in given.items()}
        results = {"scores": values, "indices": indices, "weights": weights}
        self.tensors = Tensors(mask=mask, mask_offsets=offsets, **dense, **results)
        self.args: dict[str, Any] = {
            "job": self.tensors,
            "csr": selection.sparse and rows_of(selection.sparse[0]),
            "panel": selection.sparse and panel_of(selection.sparse[1], self.tuning.scan_csr.cols),
            "s": self.s,
            "m": self.m,
            "d": self.d,
            "k": self.k,
            "group": self.heads // self.key_heads,
            "exclude_self": int(selection.exclude_self),
            "mask_row_stride": row_stride,
            "mask_key_stride": key_stride,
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
        tiles, wave = cdiv(self.slots, rows), 2 * self.tuning.processors
        most = max(1, min(max(wave // tiles, 3), self.m // self.tuning.split_keys))
        # The cost is the number of waves times a program's time: its share, plus a fixed part.
        return min((1, min(2, most), most), key=lambda n: cdiv(tiles * n, wave) * (1 / n + 0.04))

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

    def launch(self, function: Any, rows: range, tile: Tile, splits: int = 1, **args: Any) -> None:
        """Runs `splits` programs on each tile of some rows, which are usually a chunk's slots."""
        args = self.args | tile.options() | {"start": rows.start} | args
        launch(function, (len(rows) // tile.rows, splits), self.device, **args)

    def results(self) -> Selected:
        if self.tensors.weights is None:  # not asked for, or k takes several rounds
            return with_weights(self.selection, self.tensors.scores, self.tensors.indices)
        return self.tensors.scores, self.tensors.indices, self.tensors.weights


class Queries(NamedTuple):
    """A tile of slots inside a kernel. Those past a head's end repeat its last query."""

    local: Any
    """The slot within its chunk."""
    live: Any
    head: Any
    """A scalar."""
    at: Any
    """`head·s + i`."""
    row: Any
    first: Any
    last: Any


@triton.jit
def locate(
    spans: tl.tensor, start: Index, padded: Index, s: Index, m: Size, ROWS: tl.constexpr
) -> Queries:
    """The queries of this program, which takes the `program_id(0)`th tile from slot `start`."""
    offset = tl.program_id(0).to(tl.int64) * ROWS
    head = (start + offset) // padded
    i = start + offset - head * padded + tl.arange(0, ROWS)
    live = i < s
    i = tl.minimum(i, s - 1)
    if spans is None:
        row = tl.minimum(i, m).to(tl.int32)
        first = tl.zeros((ROWS,), tl.int32)
        last = first + m
    else:
        row = tl.minimum(tl.load(spans + i), m).to(tl.int32)
        first = tl.load(spans + s + i).to(tl.int32)
        last = tl.load(spans + s + s + i).to(tl.int32)
    return Queries(offset + tl.arange(0, ROWS), live, head, head * s + i, row, first, last)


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
