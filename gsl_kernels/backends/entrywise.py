"""The entry-by-entry opcodes in torch, for tensors that broadcast."""

from collections.abc import Sequence

import torch
from torch import Tensor

LOW = 0xFFFFFFFF
MIX = (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)
"""The shift and the factor in each round of `mix`."""


def mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on the low halves of int64 values."""
    x = x & LOW
    for shift, factor in MIX:
        x = ((x ^ (x >> shift)) * factor) & LOW
    return x


def absorbing_product(a: Tensor, b: Tensor) -> Tensor:
    """`a·b`, and 0 where either is 0, even beside NaN or infinity."""
    return (a * b).masked_fill_((a == 0) | (b == 0), 0)


def combine(op: str, number: float, args: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Applies an opcode of the kind "arithmetic" or "mask". Ids are int64 here."""
    a, b = args[0], args[1 % len(args)]
    if op == "add":
        return a + (b if number == 1 else number * b)
    if op == "mul":
        return absorbing_product(a, b)
    if op == "exp":
        return a.exp()
    if op == "above":
        return (~(a <= b)).to(dtype)
    if op == "kept":
        return (mix(a + b) >= int(number)).to(dtype)
    return ((a - b) & LOW < args[2] & LOW).to(dtype)
