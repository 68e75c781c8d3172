"""`radius` and `radius_graph`, with PyG's signatures and edge directions."""

from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import cpu
from ..backends.dtypes import accumulator, cast
from ..primitives import checks
from ..primitives.indices import key_spans
from ..primitives.registration import operator
from .clouds import Clouds, as_batch, as_clouds, as_points, finite_clouds, is_query_first
from .topk import topk

TREE_DIM = 8
"""Up to this many features the CPU walks a k-d tree. With more, `topk` chooses how to search."""
FIRST_K = 64
"""`topk` is first asked for no more keys than this, so that a large limit costs no memory."""


def _by_tree(clouds: Clouds, level: Tensor, limit: int, exclude_self: bool, swap: bool) -> Tensor:
    query, key = cast(clouds.query, level.dtype), cast(clouds.key, level.dtype)
    graphs = clouds.batch, None, clouds.key_batch, None
    spans = key_spans(key, len(query), len(key), None, *graphs, False, 0, "cpu")
    job = cpu.Within(query, key, level.expand(len(query)), spans, exclude_self)
    return cpu.nearest_within(job, limit, swap)


def _by_topk(clouds: Clouds, level: Tensor, limit: int, exclude_self: bool, backend: str) -> Tensor:
    """Row 0 has the queries. Those whose k keys are all inside search again, for 4k."""
    query, key, batch, key_batch = clouds
    scope: Any = {"batch": batch, "key_batch": key_batch, "exclude_self": exclude_self}
    parts, rows, k = [], None, min(limit, FIRST_K)
    while rows is None or len(rows):
        top = topk(query, key, k, "l2", rows=rows, backend=backend, **scope)
        inside = top.values > level
        full = inside[:, -1] & (k < limit)
        row, place = (inside & ~full[:, None]).nonzero().T
        rows = torch.arange(len(query), device=key.device) if rows is None else rows
        parts.append(torch.stack((rows[row], top.indices[row, place])))
        rows, k = rows[full], min(limit, 4 * k)
    if len(parts) == 1:
        return parts[0]
    edges = torch.cat(parts, 1)
    return edges.index_select(1, edges[0].argsort(stable=True))


def _like_edges(
    query: Tensor, key: Tensor, _: Any, __: Any, r: float, limit: int, *___: Any
) -> Any:
    count: Any
    if query.is_meta:  # the most that there could be
        count = query.shape[0] * min(limit, key.shape[0])
    else:
        count = torch.library.get_ctx().new_dynamic_size()
    return query.new_empty((2, count), dtype=torch.int64)


@operator(_like_edges)
def radius_edges(
    query: Tensor,
    key: Tensor,
    batch: Tensor | None,
    key_batch: Tensor | None,
    r: float,
    limit: int,
    exclude_self: bool,
    query_first: bool,
    backend: str,
) -> Tensor:
    """The edges of `knn_edges` for k = `limit` that are shorter than `r`."""
    if not r >= 0:
        raise ValueError(f"r must be at least 0, got {r}")
    clouds, kept = finite_clouds(Clouds(query, key, batch, key_batch))
    kernels, limit = backends.resolve(backend, key.device), min(limit, len(clouds.key))
    checks.check_key_count(len(key))
    if not limit or not len(clouds.query):
        return key.new_empty((2, 0), dtype=torch.int64)
    level = torch.tensor(-r * r, dtype=torch.float64, device="cpu").to(accumulator(key.dtype))
    if kernels is cpu and 1 <= key.shape[1] <= TREE_DIM:
        edges = _by_tree(clouds, level, limit, exclude_self, query_first)
    else:
        edges = _by_topk(clouds, level, limit, exclude_self, backend)
        edges = edges if query_first else edges.flip(0)
    if kept is None:
        return edges
    renumbered = torch.empty_like(edges)
    for i, rows in enumerate(kept if query_first else kept[::-1]):
        torch.index_select(rows, 0, edges[i], out=renumbered[i])
    return renumbered


def _search(
    clouds: Clouds, r: float, limit: int | None, exclude_self: bool, query_first: bool, backend: str
) -> Tensor:
    checks.check_number("r", r)
    checks.check_choice("backend", backend, backends.NAMES)
    limit = checks.MAX_KEYS if limit is None else checks.check_count("max_num_neighbors", limit, 1)
    return radius_edges(*clouds, float(r), limit, exclude_self, query_first, backend)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int | None = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """For each point of `y`, the points of `x` that are nearer than `r`.

    A point with a NaN or infinite coordinate has no neighbours, and is no point's neighbour.

    Args:
        x: `[m, d]`, the points to search among.
        y: `[n, d]`, the points to search for.
        r: The radius. A point at exactly this distance is left out.
        batch_x: `[m]`, the sorted graph id of each point of `x`. No edge crosses graphs.
        batch_y: `[n]`, the same for `y`.
        max_num_neighbors: A point with more keeps this many, the nearest. None keeps all.
        num_workers: Unused: `torch.set_num_threads` decides.
        batch_size: Unused: `batch_x` and `batch_y` say all that is needed.
        backend: "auto", or a name from `available_backends()`.

    Returns:
        `[2, edges]`: row 0 indexes `y`, and row 1 `x`. Edges are sorted by `y`, then nearest first;
        ties go to the lower index.

    Examples:
        >>> import torch
        >>> import gsl_kernels as gk
        >>> x, y = torch.tensor([[0.0], [1.0], [3.0], [7.0]]), torch.tensor([[6.0], [2.5]])
        >>> gk.radius(x, y, 2.0)
        tensor([[0, 1, 1],
                [3, 2, 1]])
    """
    return _search(as_clouds(x, y, batch_x, batch_y), r, max_num_neighbors, False, True, backend)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """The graph that joins each point to those nearer than `r`.

    A point with a NaN or infinite coordinate gets no edges, in or out.

    Args:
        x: `[n, d]`, the points.
        r: The radius. A point at exactly this distance is left out.
        batch: `[n]`, the sorted graph id of each point. No edge crosses graphs.
        loop: A point is its own neighbour. Otherwise it is left out by index, and its duplicates
            are not.
        max_num_neighbors: A point with more keeps this many, the nearest. None keeps all.
        flow: "target_to_source" swaps the two rows of the result.
        num_workers: Unused: `torch.set_num_threads` decides.
        batch_size: Unused: `batch` says all that is needed.
        backend: "auto", or a name from `available_backends()`.

    Returns:
        `[2, edges]`: row 0 is the neighbour, and row 1 the point. Edges are sorted by point, then
        nearest first; ties go to the lower index.

    Examples:
        >>> import torch
        >>> import gsl_kernels as gk
        >>> gk.radius_graph(torch.tensor([[0.0], [1.0], [3.0], [7.0]]), 2.5)
        tensor([[1, 0, 2, 1],
                [0, 1, 1, 2]])
    """
    x = as_points("x", x)
    batch = as_batch("batch", batch, x)
    clouds = Clouds(x, x, batch, batch)
    return _search(clouds, r, max_num_neighbors, not loop, is_query_first(flow), backend)
