"""`knn` and `knn_graph`, with PyG's signatures and edge directions."""

import torch
from torch import Tensor

from ..primitives import checks
from .topk import topk


def _points(name: str, x: Tensor, device: torch.device | None = None) -> Tensor:
    checks.check_tensor(name, x, (*checks.FLOATS, *checks.INTEGERS, torch.uint8), device)
    if x.dim() not in (1, 2):
        raise ValueError(f"{name} must have shape [points, features], got {list(x.shape)}")
    x = x.detach() if x.is_floating_point() else x.double()
    return x if x.dim() == 2 else x[:, None]


def _batch(name: str, batch: Tensor | None, x: Tensor) -> Tensor | None:
    if batch is None:
        return None
    checks.check_tensor(name, batch, checks.INTEGERS)
    batch = batch.to(x.device)
    checks.check_vector(name, batch, checks.INTEGERS, x.device, x.shape[0])
    return batch


def _edges(indices: Tensor, padded: bool, query_first: bool) -> Tensor:
    """`[2, edges]` from each query's neighbours. `padded` says that some may be -1."""
    query = torch.arange(indices.shape[0], device=indices.device)[:, None].expand_as(indices)
    edges = torch.stack((query, indices) if query_first else (indices, query)).flatten(1)
    if padded and (torch.compiler.is_compiling() or bool((indices[:, -1:] < 0).any())):
        return edges.index_select(1, (indices.flatten() >= 0).nonzero().squeeze(1))
    return edges


def nearest(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    cosine: bool,
    backend: str,
    query_first: bool,
) -> Tensor:
    """`knn`, or without `query_first` its flip, at no extra cost."""
    key = _points("x", x)
    query = key if y is x else _points("y", y, key.device)
    if query.shape[1] != key.shape[1]:
        raise ValueError(f"y must have the {key.shape[1]} features of x, got {query.shape[1]}")
    if query.dtype != key.dtype:
        dtype = torch.promote_types(query.dtype, key.dtype)
        query, key = query.to(dtype), key.to(dtype)
    batch_x, batch_y = _batch("batch_x", batch_x, key), _batch("batch_y", batch_y, query)
    if batch_x is None or batch_y is None:
        if any(batch is not None and bool(batch.any()) for batch in (batch_x, batch_y)):
            raise ValueError("give both batch_x and batch_y when there is more than one graph")
        batch_x = batch_y = None
    score = "cosine" if cosine else "l2"
    top = topk(query, key, k, score, batch=batch_y, key_batch=batch_x, backend=backend)
    return _edges(top.indices, batch_x is not None, query_first)


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """For each point of `y`, the `k` nearest of `x`: row 0 indexes `y`, and row 1 `x`.

    Edges are sorted by `y`, then nearest first; ties go to the lower index.

    Args:
        batch_x: The sorted graph id of each point of `x`, and `batch_y` of `y`.
        cosine: Rank by cosine similarity, not by Euclidean distance.
        num_workers: Unused: `torch.set_num_threads` decides.
        batch_size: Unused: `batch_x` and `batch_y` say all that is needed.
    """
    return nearest(x, y, k, batch_x, batch_y, cosine, backend, query_first=True)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """The edges from each point's `k` nearest to that point: row 0 neighbour, row 1 point.

    Args:
        loop: A point may be its own neighbour. Otherwise it is left out by index, so a point with
            duplicates still gets exactly `k` edges.
        flow: "target_to_source" swaps the rows. The other arguments are those of `knn`.
    """
    checks.check_choice("flow", flow, ("source_to_target", "target_to_source"))
    x = _points("x", x)
    batch, score = _batch("batch", batch, x), "cosine" if cosine else "l2"
    indices = topk(x, x, k, score, batch=batch, exclude_self=not loop, backend=backend).indices
    return _edges(indices, batch is not None or x.shape[0] <= k, flow == "target_to_source")
