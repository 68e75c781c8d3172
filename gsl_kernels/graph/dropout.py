"""Entry dropout as a function of (seed, row, column), so that no mask is ever stored.

Entry (i, j) is kept when `mix(row_key[i] + col_key[j]) >= p·2³²`, in 32-bit arithmetic.
"""

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on the low halves of int64 values."""
    x = x & _LOW
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW
    return x ^ (x >> 16)


def entry_keys(seed: int, shape: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    """A pseudo-random 32-bit key for each row and for each column."""
    low, high = seed & _LOW, (seed >> 32) & _LOW
    rows, cols = (
        mix(mix(mix(2 * torch.arange(size, device=device) + side + 1) ^ low) + high)
        for side, size in enumerate(shape)
    )
    return rows, cols


def kept(row_key: Tensor, col_key: Tensor, p: float) -> Tensor:
    return mix(row_key + col_key) >= round(p * 2**32)
