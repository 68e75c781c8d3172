"""Rows scaled to length 1: a formula for any device, and one fused pass on the CPU."""

from math import inf, sqrt
from typing import Any

import torch
from torch import Tensor

from ..backends import cpu
from ..backends.dtypes import accumulator, cast
from .registration import Gradients, Saves, operator


def unit_rows(x: Tensor) -> Tensor:
    """Rows scaled to length 1, without overflow. A zero row stays zero, with zero gradient.

    Args:
        x: `[..., n, d]`.

    Returns:
        `[..., n, d]`, in at least float32.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> gk.scores.unit_rows(torch.tensor([[3e30, 4e30], [0.0, 0.0]]))
        tensor([[0.6000, 0.8000],
                [0.0000, 0.0000]])
    """
    x = cast(x, accumulator(x.dtype))
    return split_lengths(x)[0] if x.is_cpu else unit_rows_formula(x)


def unit_heads(x: Tensor, weight: Tensor) -> Tensor:
    """Rows whose inner products are the mean of the cosines under each row of `weight`."""
    weighted = x.unsqueeze(-2) * cast(weight, accumulator(x.dtype))
    return unit_rows(weighted).flatten(-2) / sqrt(weight.shape[0])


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


_SAVED: Saves = {
    "x": lambda call, output: None,
    "unit": lambda call, output: output[0],
    "length": lambda call, output: output[1],
}


def _gradient(call: Any, grad: Tensor | None, grad_length: Tensor | None) -> Gradients:
    total = None if grad_length is None else grad_length * call.unit  # in a second derivative
    if grad is None:
        return {"x": total}
    along = (grad * call.unit).sum(-1, keepdim=True)
    across = torch.addcmul(grad, call.unit, along, value=-1) / call.length
    return {"x": across if total is None else across + total}


@operator(_like_split, ("x",), _gradient, _SAVED)
def split_lengths(x: Tensor) -> tuple[Tensor, Tensor]:
    """The unit rows and their lengths. That of a zero row is inf, which zeroes its gradient."""
    return cpu.unit_rows(x, *_like_split(x))
