"""Entry dropout as a function of (seed, row, column), so that no mask is ever stored.

Entry (i, j) is kept when `mix(row_key[i] + col_key[j]) >= p·2³²`, in 32-bit arithmetic.
"""

import torch
from torch import Tensor

from ..backends.entrywise import LOW, MIX, mix
from ..formula import nodes as f


def entry_keys(seed: int, shape: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    """A pseudo-random int32 key for each row and for each column."""
    low, high = seed & LOW, (seed >> 32) & LOW
    keys = mix(mix(mix(torch.arange(1, 2 * max(*shape) + 1, device=device)) ^ low) + high).int()
    return keys[0::2][: shape[0]], keys[1::2][: shape[1]]


def kept(row_key: Tensor, col_key: Tensor, p: float) -> Tensor:
    """Whether each entry is kept. It mixes in place and in 32 bits, as the edges are many."""
    x, level = row_key + col_key, round(p * 2**32)
    if level > LOW:
        return torch.zeros_like(x, dtype=torch.bool)
    spare = torch.empty_like(x)
    for shift, factor in MIX:
        x.bitwise_xor_(torch.bitwise_right_shift(x, shift, out=spare).bitwise_and_(LOW >> shift))
        x.mul_(factor - (factor >> 31 << 32))
    # Flipping the top bit makes a signed comparison an unsigned one.
    return x.bitwise_xor_(-(2**31)) >= level - 2**31


def formula(
    p: float, seed: int, shape: tuple[int, int], device: torch.device
) -> tuple[f.Node, f.Node]:
    """`kept` for the tiles, and the factor on the kept entries."""
    level = round(p * 2**32)
    if level > LOW:
        return f.ZERO, f.ONE
    rows, cols = entry_keys(seed, shape, device)
    keys = f.leaf("row_id", rows), f.leaf("col_id", cols)
    return f.Node("kept", keys, (), float(level)), f.number(1 / (1 - p))
