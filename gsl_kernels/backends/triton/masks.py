"""A mask as the kernels read it: in place, with any strides."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..contracts import Selection, mask_layout
from .launch import opaque, revealed


class Mask(NamedTuple):
    """Heads are a grid of rows of `inner`, unless `offsets` lists them. Sizes are `opaque`."""

    entries: Any
    offsets: Any  # int64, or `entries` again: Triton 3.6 cannot test a tuple that holds a None
    inner: Any
    outer_stride: Any
    inner_stride: Any
    row_stride: Any
    key_stride: Any


def _strides(mask: Tensor, query: Tensor) -> list[int]:
    """For each dimension of `query`; 0 where the mask is broadcast."""
    own = [stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True)]
    return [0] * (query.dim() - mask.dim()) + own


def mask_of(mask: Tensor, query: Tensor) -> Mask:
    *strides, row_stride, key_stride = _strides(mask, query)
    grid: list[tuple[int, int]] = []  # the sizes and strides of the heads, merged where they can be
    for size, stride in zip(query.shape, strides, strict=False):
        if grid and grid[-1][1] == size * stride:
            grid[-1] = grid[-1][0] * size, stride
        elif size > 1:
            grid.append((size, stride))
    offsets = mask_layout(mask, query)[0] if len(grid) > 2 else mask
    *_, (_, outer_stride), inner = (1, 0), (1, 0), *grid
    sizes = inner[0], outer_stride, inner[1], row_stride, key_stride
    return Mask(mask, offsets, *map(opaque, sizes))


def masks_keys_only(selection: Selection) -> bool:
    """True if the mask does the same to a key for every query that can see it."""
    query, key, mask = selection.query, selection.key, selection.mask
    if mask is None or (mask.is_floating_point() and selection.row_scale is not None):
        return False
    *strides, row_stride, _ = _strides(mask, query)
    key_heads = [1] * (query.dim() - key.dim()) + list(key.shape)
    shared = zip(strides, query.shape, key_heads, strict=False)
    return row_stride == 0 and all(stride == 0 or a == b for stride, a, b in shared)


@triton.jit
def read_mask(
    mask: Mask, head: tl.tensor, rows: tl.tensor, cols: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Which of the wanted pairs the mask allows, and its entries: at least float32, if floats."""
    if mask.offsets.dtype.element_ty != tl.int64:
        inner = revealed(mask.inner)
        offset = head // inner * revealed(mask.outer_stride)
        offset += head % inner * revealed(mask.inner_stride)
    else:
        offset = tl.load(mask.offsets + head)
    starts = mask.entries + offset + rows * revealed(mask.row_stride)
    pointers, wanted = tl.broadcast(starts + cols * revealed(mask.key_stride), wanted)
    entries = tl.load(pointers, mask=wanted, other=0)
    if mask.entries.dtype.element_ty == tl.int1:
        wanted &= entries != 0
    else:
        if entries.dtype != tl.float64:
            entries = entries.to(tl.float32)
        wanted &= entries != -float("inf")
    return wanted, entries
