"""The backward pass of a selection, or of attention, in one kernel.

A program reads each kept row of `value` and of `key` once. It writes its queries' gradients, and
adds to those of the keys and values atomically.
"""

from functools import cache
from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contracts import GradientJob, heads
from ..dtypes import accumulator, cast
from .job import contiguous
from .launch import Index, Kernel, Size, cdiv, power_of_two
from .pairs import load_features, store_features
from .tuning import Tile, tuning_for


@triton.jit
def _add_to_rows(
    rows: tl.tensor, terms: tl.tensor, real: tl.tensor, start: tl.tensor, d: tl.tensor
) -> None:
    features = start + tl.arange(0, terms.shape[2])[None, None, :]
    wanted = real[:, :, None] & (features < d)
    tl.atomic_add(rows[:, :, None] + features, terms, mask=wanted, sem="relaxed")


@Kernel
def gradients_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    grad_out: tl.tensor,
    grad_values: tl.tensor,
    grad_weights: tl.tensor,
    grad_query: tl.tensor,
    joint: tl.tensor,
    rows: Index,
    rows_per_key_head: Index,
    rows_per_value_head: Index,
    keys: Index,
    m: Index,
    k: Size,
    d: tl.tensor,
    value_d: tl.tensor,
    scale: tl.float64,
    PAIR: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    FLOAT: tl.constexpr = joint.dtype.element_ty
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    at, places = tl.minimum(own, rows - 1)[:, None], tl.arange(0, COLS)[None, :]
    edges = at * k + places
    cols = tl.load(indices + edges, mask=(own < rows)[:, None] & (places < k), other=-1)
    real = (cols >= 0) & (cols < m)
    cols = tl.where(real, cols, 0)

    grad = tl.zeros((ROWS, COLS), FLOAT)
    if weights is not None:
        weight = tl.load(weights + edges, mask=real, other=0.0)
        if grad_weights is not None:
            grad = tl.load(grad_weights + edges, mask=real, other=0.0)
        if grad_out is not None:
            kept = (at // rows_per_value_head * m + cols) * value_d
            for start in range(0, value_d, DEPTH):
                above = load_features(grad_out + at * value_d, start, value_d, DEPTH, FLOAT)
                grad += tl.sum(above * load_features(value + kept, start, value_d, DEPTH, FLOAT), 2)
                terms = weight[:, :, None] * above
                _add_to_rows(joint + keys * d + kept, terms, real, start, value_d)
        grad = tl.where(real, weight * grad, 0)
        grad -= weight * tl.sum(grad, 1, keep_dims=True)
    if grad_values is not None:
        grad += tl.load(grad_values + edges, mask=real, other=0.0)
    grad = (grad * tl.full((), scale, FLOAT))[:, :, None]

    kept = (at // rows_per_key_head * m + cols) * d
    for start in range(0, d, DEPTH):
        for_query = load_features(key + kept, start, d, DEPTH, FLOAT)
        for_key = load_features(query + at * d, start, d, DEPTH, FLOAT)
        if PAIR == "l2":
            for_query, for_key = 2 * (for_query - for_key), 2 * (for_key - for_query)
        total = tl.sum(tl.where(real[:, :, None], grad * for_query, 0), 1)
        store_features(grad_query + own * d, total, own < rows, start, d)
        _add_to_rows(joint + kept, grad * for_key, real, start, d)


@cache
def _options(tile: Tile, gathered: int, k: int, d: int) -> dict[str, Any]:
    """Longer lists take more warps, which keeps each load of a row wide."""
    cols = power_of_two(k)
    warps = min(tile.warps * cdiv(cols, 16), 8)
    room = gathered * 32 * warps // (tile.rows * cols)
    return tile._replace(cols=cols, depth=min(tile.depth, room), warps=warps).narrowed(d).options()


def select_gradients(job: GradientJob) -> tuple[Tensor, Tensor]:
    query, key, value = job.query, job.key, job.key if job.value is None else job.value
    (size, dtype), device, key_heads = job.joint_like(), query.device, heads(key)
    k, (*_, m, d), value_d = job.indices.shape[-1], key.shape, value.shape[-1]
    rows, tuning = job.indices.numel() // k, tuning_for(device)
    joint = torch.zeros(size, dtype=accumulator(query.dtype), device=device)
    grad_query = torch.empty_like(query, memory_format=torch.contiguous_format)
    gathered = tuning.gathered_for(gcd(d, value_d), joint.itemsize)
    args = {
        **dict(zip(job._fields[1:-1], contiguous(*job[1:-1]), strict=True)),  # its tensors
        **{"grad_query": grad_query, "joint": joint, "rows": rows, "keys": key_heads * m},
        **{"rows_per_key_head": rows // key_heads, "rows_per_value_head": rows // heads(value)},
        **{"m": m, "k": k, "d": d, "value_d": value_d, "scale": job.scale, "PAIR": job.pair},
        **_options(tuning.gradients, gathered, k, max(d, value_d)),
    }
    gradients_kernel.launch((cdiv(rows, tuning.gradients.rows), 1), device, args)
    return grad_query, cast(joint, dtype)
