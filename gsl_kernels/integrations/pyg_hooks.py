"""Puts our searches where PyG looks for those of pyg-lib (from 2.8) or torch-cluster (before)."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import torch_geometric.typing
from torch import Tensor

from ..ops.fps import fps
from ..ops.knn import knn, knn_graph, nearest
from ..ops.radius import radius, radius_graph


def _batch(ptr: Tensor | None, x: Tensor) -> Tensor | None:
    if ptr is None:
        return None
    return torch.searchsorted(ptr[1:], torch.arange(x.shape[0], device=ptr.device), right=True)


def _batches(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> tuple[Any, Any]:
    batch_x = _batch(ptr_x, x)
    return batch_x, batch_x if y is x and ptr_y is ptr_x else _batch(ptr_y, y)


# These four have the arguments and the defaults of pyg-lib's ops.
def _knn(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    return knn(x, y, k, *_batches(x, y, ptr_x, ptr_y), cosine=cosine)


def _radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int | None = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    batch_x, batch_y = _batches(x, y, ptr_x, ptr_y)
    if not ignore_same_index:
        return radius(x, y, r, batch_x, batch_y, max_num_neighbors)
    if y is x and batch_y is batch_x:
        return radius_graph(x, r, batch_x, False, max_num_neighbors, "target_to_source")
    # PyG never asks for this. A query may find one more, in case that one has its index.
    more = None if max_num_neighbors is None else max_num_neighbors + 1
    edges = radius(x, y, r, batch_x, batch_y, more)
    edges = edges[:, edges[0] != edges[1]]
    place = torch.arange(edges.shape[1], device=x.device) - torch.searchsorted(edges[0], edges[0])
    return edges if max_num_neighbors is None else edges[:, place < max_num_neighbors]


def _nearest(
    x: Tensor, y: Tensor, ptr_x: Tensor | None = None, ptr_y: Tensor | None = None
) -> Tensor:
    return nearest(x, y, *_batches(x, y, ptr_x, ptr_y))


def _fps(src: Tensor, ptr: Tensor, ratio: float = 0.5, random_start: bool = True) -> Tensor:
    return fps(src, _batch(ptr, src), ratio, random_start)


_OPS: dict[str, Callable[..., Tensor]] = {
    "knn": _knn,
    "radius": _radius,
    "nearest": _nearest,
    "fps": _fps,
}


@cache  # an op is registered once, and for as long as its library lives
def _register_ops() -> torch.library.Library:
    library = torch.library.Library("pyg", "FRAGMENT")
    for name, function in _OPS.items():
        if hasattr(torch.ops.pyg, name):  # this key comes before pyg-lib's kernels on any device
            library.impl(name, function, "BackendSelect")
        else:
            library.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
            library.impl(name, function, "CompositeImplicitAutograd")
    return library


def _replace_torch_cluster() -> None:
    """PyG's flag for it stays as it is, since that also promises random walks and clustering."""
    functions = fps, knn, knn_graph, nearest, radius, radius_graph
    ours = SimpleNamespace(**{function.__name__: function for function in functions})
    for module, name, value in (
        ("pool", "torch_cluster", ours),
        ("conv.edge_conv", "knn", knn),
        ("conv.gravnet_conv", "knn", knn),
        ("conv.x_conv", "knn_graph", knn_graph),
    ):
        setattr(import_module(f"torch_geometric.nn.{module}"), name, value)


def enable() -> None:
    """Makes PyG's own functions, layers and transforms search for neighbours with this package.

    That is `knn`, `knn_graph`, `radius`, `radius_graph`, `nearest` and `fps`, and all that is built
    on them, with or without pyg-lib or torch-cluster. Call it before you construct a layer; imports
    may come before or after. It holds for the rest of the process, and a second call does nothing.

    Examples:
        >>> import torch
        >>> from torch_geometric.nn import GravNetConv
        >>> from gsl_kernels.integrations import pyg
        >>> pyg.enable()
        >>> conv = GravNetConv(8, 16, space_dimensions=3, propagate_dimensions=4, k=6)
        >>> conv(torch.rand(50, 8)).shape
        torch.Size([50, 16])
    """
    if not hasattr(torch_geometric.typing, "WITH_KNN"):
        return _replace_torch_cluster()
    _register_ops()
    for name in _OPS:
        setattr(torch_geometric.typing, f"WITH_{name.upper()}", True)
