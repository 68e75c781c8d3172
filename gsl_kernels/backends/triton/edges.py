"""Products on given edges: `edge_pairs` scores them, and `edge_sum` adds weighted terms over them.

A sum goes row by row when edges come as each query's list of keys, and by atomic adds otherwise.
In deterministic mode the edges are sorted by target first, so that it goes row by row too.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contracts import Edges, EdgeSumJob
from ..dtypes import accumulator
from .launch import Index, Kernel, cdiv
from .pairs import add_pairs, load_features
from .tuning import tuning_for


def _edge_args(edges: Edges, key_shape: Sequence[int]) -> dict[str, Any]:
    """The arguments of `_ends`."""
    row, col = edges
    return {
        "edges": Edges(None if row is None else row.contiguous(), col.contiguous()),
        "count": col.numel(),
        "k": col.shape[-1],
        "per_head": col.numel() // prod(key_shape[:-2]),
        "m": key_shape[-2],
    }


@triton.jit
def _ends(
    edges: Edges, at: tl.tensor, count: Index, k: Index, per_head: Index, m: Index
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each edge's flat rows on the query and key sides, and whether it is real; 0 where not."""
    key = tl.load(edges.col + at, mask=at < count, other=-1)
    real = (key >= 0) & (key < m)
    if edges.row is None:
        query = at // k
        key += at // per_head * m
    else:
        query = tl.load(edges.row + at, mask=real, other=0)
    return tl.where(real, query, 0), tl.where(real, key, 0), real


@Kernel
def edge_pairs_kernel(
    out: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    weight: tl.tensor,
    edges: Edges,
    count: Index,
    k: Index,
    per_head: Index,
    m: Index,
    d: tl.tensor,
    PAIR: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    i, j, real = _ends(edges, at, count, k, per_head, m)
    total = tl.zeros((ROWS,), out.dtype.element_ty)
    total = add_pairs(total, query + i * d, key + j * d, weight, d, PAIR, DEPTH, EVEN)
    tl.store(out + at, tl.where(real, total, 0), mask=at < count)


def edge_pairs(
    pair: str, query: Tensor, key: Tensor, weight: Tensor | None, edges: Edges
) -> Tensor:
    out = query.new_empty(edges.col.shape, dtype=accumulator(query.dtype))
    tile = tuning_for(out.device).edge_pairs.narrowed(query.shape[-1])
    args: dict[str, Any] = {
        "out": out,
        "query": query.contiguous(),
        "key": key.contiguous(),
        "weight": None if weight is None else weight.contiguous(),
        "d": query.shape[-1],
        "PAIR": pair,
    }
    args |= _edge_args(edges, key.shape) | tile.options()
    edge_pairs_kernel.launch((cdiv(out.numel(), tile.rows), 1), out.device, args)
    return out


@triton.jit
def edge_terms(
    weights: tl.tensor,
    real: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    start: tl.tensor,
    d: tl.tensor,
    TERM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`[..., DEPTH]`: the weighted terms of some edges, given pointers to their rows."""
    terms = load_features(sources, start, d, DEPTH, weights.dtype)
    if TERM != "copy":
        terms = load_features(targets, start, d, DEPTH, weights.dtype) - terms
    if TERM == "sign":
        terms = tl.where(terms > 0, 1, tl.where(terms < 0, -1, terms))
    if TERM == "distance":
        terms = tl.abs(terms)
    return tl.where(tl.expand_dims(real, -1), tl.expand_dims(weights, -1) * terms, 0)


@triton.jit
def sum_runs(
    weight: tl.tensor,
    col: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    m: tl.tensor,
    start: tl.tensor,
    d: tl.tensor,
    TERM: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`[rows, DEPTH]`: the sums over runs of edges, whose `col` counts `m` rows from `sources`."""
    total = tl.zeros((first.shape[0], COLS, DEPTH), weight.dtype.element_ty)
    for done in range(0, tl.max(length), COLS):
        places = done + tl.arange(0, COLS)[None, :]
        edges, live = first[:, None] + places, places < length[:, None]
        cols = tl.load(col + edges, mask=live, other=-1)
        real = (cols >= 0) & (cols < m)
        weights = tl.load(weight + edges, mask=live, other=0.0)
        rows = sources + tl.where(real, cols, 0) * d
        total += edge_terms(weights, real, rows, targets, start, d, TERM, DEPTH)
    return tl.sum(total, 1)


@Kernel
def segments_kernel(
    out: tl.tensor,
    weight: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    col: tl.tensor,
    bounds: tl.tensor,
    rows: Index,
    k: Index,
    rows_per_head: Index,
    m: Index,
    d: tl.tensor,
    TERM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Sums each row's run of edges, in order: `k` of them, or those between its `bounds`."""
    blocks = tl.cdiv(d, DEPTH)
    start = tl.program_id(0) % blocks * DEPTH
    at = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    own = tl.minimum(at, rows - 1)
    if bounds is None:
        first, length = own * k, tl.zeros_like(own) + k
    else:
        first = tl.load(bounds + own)
        length = tl.load(bounds + own + 1) - first
    sources, targets = source + (own // rows_per_head * m)[:, None] * d, target + own[:, None] * d
    total = sum_runs(weight, col, first, length, sources, targets, m, start, d, TERM, COLS, DEPTH)
    features = start + tl.arange(0, DEPTH)[None, :]
    wanted = (at < rows)[:, None] & (features < d)
    tl.store(out + at[:, None] * d + features, total, mask=wanted)


@Kernel
def scatter_kernel(
    out: tl.tensor,
    weight: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    edges: Edges,
    count: Index,
    k: Index,
    per_head: Index,
    m: Index,
    d: tl.tensor,
    TERM: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Adds each edge's term atomically."""
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    to, origin, real = _ends(edges, at, count, k, per_head, m)
    if TRANSPOSE:
        to, origin = origin, to
    weights = tl.load(weight + at, mask=real, other=0.0)
    sources, targets = source + origin * d, target + to * d
    for start in range(0, d, DEPTH):
        terms = edge_terms(weights, real, sources, targets, start, d, TERM, DEPTH)
        features = start + tl.arange(0, DEPTH)[None, :]
        wanted = real[:, None] & (features < d)
        tl.atomic_add(out + to[:, None] * d + features, terms, mask=wanted, sem="relaxed")


def _sorted_by_target(
    args: dict[str, Any], transpose: bool, rows: int, sources: int
) -> dict[str, Any]:
    """The edges as runs for `segments_kernel`. Padding sorts before the first run."""
    row, col = args["edges"].row, args["edges"].col.view(-1)
    padding = col < 0
    if row is None:
        edges = torch.arange(len(col), device=col.device)
        row, col = edges // args["k"], col + edges // args["per_head"] * args["m"]
    to, origin = (col, row) if transpose else (row, col)
    to, order = to.masked_fill(padding, -1).sort(stable=True)
    return {
        "weight": args["weight"].view(-1)[order],
        "col": origin[order],
        "bounds": torch.searchsorted(to, torch.arange(rows + 1, device=to.device)),
        "rows_per_head": rows,
        "m": sources,
    }


def edge_sum(job: EdgeSumJob) -> Tensor:
    weight, source, shape, transpose = job.weight, job.source.contiguous(), job.shape, job.transpose
    tuning, rows, d = tuning_for(source.device), prod(shape[:-1]), shape[-1]
    args: dict[str, Any] = _edge_args(job.edges, job.sides()[1]) | {
        "weight": weight.contiguous(),
        "source": source,
        "target": source if job.target is None else job.target.contiguous(),  # unread by "copy"
        "d": d,
        "TERM": job.term,
        "TRANSPOSE": transpose,
    }
    if job.edges.row is None and not transpose:
        args.update(col=args["edges"].col, bounds=None, rows_per_head=args["per_head"] // args["k"])
    elif torch.are_deterministic_algorithms_enabled():
        args |= _sorted_by_target(args, transpose, rows, source.numel() // d)
    else:
        out, tile = weight.new_zeros(shape), tuning.scatter.narrowed(d)
        grid = cdiv(args["count"], tile.rows), 1
        scatter_kernel.launch(grid, out.device, args | tile.options() | {"out": out})
        return out
    out, tile = weight.new_empty(shape), tuning.segments.narrowed(d)
    grid = cdiv(rows, tile.rows) * cdiv(d, tile.depth), 1
    segments_kernel.launch(grid, out.device, args | tile.options() | {"out": out, "rows": rows})
    return out
