"""The entry-by-entry steps of `formula` in torch, for tensors that broadcast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .formula import Node
from .program import Step

LOW = 0xFFFFFFFF


def mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on the low halves of int64 values."""
    x = x & LOW
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & LOW
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & LOW
    return x ^ (x >> 16)


def absorbing_product(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).masked_fill_((a == 0) | (b == 0), 0)


def combine(step: Node | Step, args: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Ids are int64 here."""
    a, b = args[0], args[1 % len(args)]
    if step.op == "add":
        return a + (b if step.number == 1 else step.number * b)
    if step.op == "mul":
        return absorbing_product(a, b)
    if step.op == "exp":
        return a.exp()
    if step.op == "above":
        return (~(a <= b)).to(dtype)
    if step.op == "kept":
        return (mix(a + b) >= int(step.number)).to(dtype)
    return ((a - b) & LOW < args[2] & LOW).to(dtype)
