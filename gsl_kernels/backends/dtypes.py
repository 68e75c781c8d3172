"""The precision in which kernels compute."""

import torch
from torch import Tensor


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which inputs of `dtype` are scored and summed."""
    return dtype if dtype == torch.float64 else torch.float32


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without the cost of a call when there is nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)
