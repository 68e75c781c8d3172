"""Launchers of the C++ kernels for point clouds, which are in `csrc/cpu/tree/`."""

from math import inf
from typing import Any, NamedTuple

import _gsl_kernels as native
import torch
from torch import Tensor

from .contracts import FarthestJob
from .csr import offsets

_ROOM = 128
"""The edges a query that `nearest_within` allows for at first. Unused room is never touched."""


class Within(NamedTuple):
    """The keys whose l2 score is above their query's level, or is NaN. Only this back end has it.

    All floats are float32, or all float64. No size is zero.
    """

    query: Tensor  # [n, d]
    key: Tensor  # [m, d]
    level: Tensor  # [n]
    spans: Tensor  # as in `Selection`; the keys of two queries are the same or disjoint
    exclude_self: bool


def _search(job: Within, room: int, most_work: float, limit: int) -> tuple[Tensor, dict[str, Any]]:
    """Each query's count, or -1 past `most_work`; and the fields that say where its list is."""
    queries, dim = job.query.shape
    counts = job.key.new_full((queries,), -1, dtype=torch.int64)
    lists = {
        "starts": torch.empty_like(counts),
        "keys": counts.new_empty(room, dtype=torch.int32),
        "scores": None if limit else job.key.new_empty(room),
    }
    common = {"dtype": job.query.dtype, "queries": queries, "lists": lists}
    arrays = {name: getattr(job, name).contiguous() for name in ("query", "key", "level", "spans")}
    sizes = {"keys": len(job.key), "dim": dim, "room": room, "most_work": most_work, "limit": limit}
    fields = common | arrays | sizes | {"exclude_self": job.exclude_self, "counts": counts}
    native.within(fields, torch.get_num_threads())
    return counts, common


def within(
    job: Within, room: int, most_work: float = inf, first_row: int = 0
) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor] | None] | None:
    """How many keys each query keeps; and if `room` holds them all, their rows, columns and scores.

    Edges are sorted by row, which counts from `first_row`, and then by column. The whole result is
    None if a sample shows that the search would score over `most_work` keys for a query.
    """
    counts, lists = _search(job, room, most_work, 0)
    if int(counts[0]) < 0:
        return None
    ptr = offsets(counts)
    if (edges := int(ptr[-1])) > room:
        return counts, None
    row, col, values = ptr.new_empty(edges), ptr.new_empty(edges), job.key.new_empty(edges)
    out = {"first_row": first_row, "ptr": ptr, "row": row, "col": col, "values": values}
    native.gather_lists(lists | out, torch.get_num_threads())
    return counts, (row, col, values)


def nearest_within(job: Within, limit: int, query_first: bool) -> Tensor:
    """`[2, edges]`: the nearest `limit` of each query's keys, by query and then nearest first.

    The points are finite. Row 0 has the keys, or under `query_first` the queries.
    """
    room = len(job.query) * min(limit, _ROOM)
    counts, lists = _search(job, room, inf, limit)
    ptr = offsets(counts)
    edges = ptr.new_empty(2, int(ptr[-1]))
    if edges.shape[1] > room:
        _, lists = _search(job, edges.shape[1], inf, limit)
    row, col = edges[1 - query_first], edges[int(query_first)]
    out = {"first_row": 0, "ptr": ptr, "row": row, "col": col, "values": None}
    native.gather_lists(lists | out, torch.get_num_threads())
    return edges


def farthest_points(job: FarthestJob) -> None:
    sizes = {"dtype": job.points.dtype, "clouds": len(job.start), "dim": job.points.shape[1]}
    native.farthest_points(sizes | job._asdict(), torch.get_num_threads())
