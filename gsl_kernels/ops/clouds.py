"""What the functions with PyG's signatures share: reading points and their batches."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..primitives import checks
from ..primitives.indices import check_batch
from ..primitives.registration import can_wait_for, known_finite


class Clouds(NamedTuple):
    """Queries `[n, d]` and keys `[m, d]` of one float dtype, with both their batches or neither."""

    query: Tensor
    key: Tensor
    batch: Tensor | None
    key_batch: Tensor | None


def as_points(name: str, x: Tensor, device: torch.device | None = None) -> Tensor:
    """`x` as a matrix of floats, with no gradient."""
    checks.check_tensor(name, x, (*checks.FLOATS, *checks.INTEGERS, torch.uint8), device)
    if x.dim() not in (1, 2):
        raise ValueError(f"{name} must have shape [points, features], got {list(x.shape)}")
    x = x.detach() if x.is_floating_point() else x.double()
    return x if x.dim() == 2 else x[:, None]


def as_batch(name: str, batch: Tensor | None, x: Tensor) -> Tensor | None:
    """`batch` on the device of its points `x`."""
    if batch is None:
        return None
    checks.check_tensor(name, batch, checks.INTEGERS)
    batch = batch.to(x.device)
    checks.check_vector(name, batch, checks.INTEGERS, x.device, x.shape[0])
    return batch


def as_clouds(x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None) -> Clouds:
    """`y` as the queries, and `x` as the keys."""
    key = as_points("x", x)
    query = key if y is x else as_points("y", y, key.device)
    if query.shape[1] != key.shape[1]:
        raise ValueError(f"y must have the {key.shape[1]} features of x, got {query.shape[1]}")
    if query.dtype != key.dtype:
        dtype = torch.promote_types(query.dtype, key.dtype)
        query, key = query.to(dtype), key.to(dtype)
    batch_x, batch_y = as_batch("batch_x", batch_x, key), as_batch("batch_y", batch_y, query)
    if batch_x is None or batch_y is None:
        if any(batch is not None and bool(batch.any()) for batch in (batch_x, batch_y)):
            raise ValueError("give both batch_x and batch_y when there is more than one graph")
        batch_x = batch_y = None
    return Clouds(query, key, batch_y, batch_x)


def is_query_first(flow: str) -> bool:
    """Whether PyG's `flow` puts a point in row 0 of its edges, and its neighbours in row 1."""
    checks.check_choice("flow", flow, ("source_to_target", "target_to_source"))
    return flow == "target_to_source"


def finite_rows(x: Tensor) -> Tensor:
    """The rows with no NaN or infinite coordinate."""
    return x.isfinite().all(1).nonzero().squeeze(1)


def finite_clouds(clouds: Clouds) -> tuple[Clouds, tuple[Tensor, Tensor] | None]:
    """The finite points; and if any other was dropped, the rows that each side kept.

    It reads values, so it belongs inside an op. In a captured CUDA graph it drops nothing.
    """
    query, key, batch, key_batch = clouds
    if batch is not None and key_batch is not None and batch is not key_batch:
        check_batch("batch_x", key_batch)  # `topk` would give them other names
        check_batch("batch_y", batch)
    if not can_wait_for(key) or (known_finite(key) and (query is key or known_finite(query))):
        return clouds, None
    columns = finite_rows(key)
    rows = columns if query is key else finite_rows(query)
    if batch is not None and key_batch is not None:
        batch, key_batch = batch[rows], key_batch[columns]
    kept = key.index_select(0, columns)
    query = kept if query is key else query.index_select(0, rows)
    return Clouds(query, kept, batch, key_batch), (rows, columns)
