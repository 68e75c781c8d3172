"""Rows scaled to length 1: a formula for any device, and one fused pass on the CPU."""

from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ._checks import accumulator, cast
from ._library import operator
from ._products import run
from .backends import cpu


def unit_rows(x: Tensor) -> Tensor:
    """Rows scaled to length 1, in at least float32. A zero row stays zero, with zero gradient."""
    x = cast(x, accumulator(x.dtype))
    return run(_UnitRows, x)[0] if x.is_cpu else unit_rows_formula(x)


def unit_rows_formula(x: Tensor) -> Tensor:
    x = x.contiguous()
    if x.shape[-1] == 0:
        return x
    # Dividing by the largest entry keeps the squares in range, and makes the norm 0 or >= 1.
    largest = x.detach().abs().amax(-1, keepdim=True)
    x = x / largest.masked_fill(largest == 0, inf)
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(0.5)


def _like_split(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 1))


@operator(_like_split, ("x",))
def split_lengths(x: Tensor) -> tuple[Tensor, Tensor]:
    """The unit rows and their lengths. That of a zero row is inf, which zeroes its gradient."""
    return cpu.unit_rows(x, *_like_split(x))


class _UnitRows(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        return split_lengths(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_length: Tensor | None) -> Tensor | None:
        unit, length = ctx.saved_tensors
        total = None if grad_length is None else grad_length * unit  # in a second derivative
        if grad is None:
            return total
        along = (grad * unit).sum(-1, keepdim=True)
        across = torch.addcmul(grad, unit, along, value=-1) / length
        return across if total is None else across + total
