"""Top-k attention's weights, in the dense shape that torch and transformers return."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..primitives.registration import is_transformed
from .lazy_tensor import LazyTensor
from .masked_attention import is_eager

LAZY_RATIO = 4
"""The matrix is built at once unless it has more than this many entries for each kept weight."""


class LazyWeights(LazyTensor):
    """Held as each query's few weights and their columns, until something reads the matrix."""

    weights: Tensor
    columns: Tensor

    def to_sparse(self, *args: Any, **kwargs: Any) -> Tensor:
        """With no arguments, a COO tensor made without the dense one. It has no gradient."""
        if args or kwargs or self.dense is not None:
            return self.detach().to_sparse(*args, **kwargs)
        kept = self.weights.nonzero().unbind(1)
        indices, values = torch.stack((*kept[:-1], self.columns[kept])), self.weights[kept]
        matrix = torch.sparse_coo_tensor(indices, values, self.shape, check_invariants=False)
        return matrix.coalesce()


def _scatter(weights: Tensor, columns: Tensor, m: int) -> Tensor:
    return weights.new_zeros((*weights.shape[:-1], m)).scatter_add(-1, columns, weights)


class _ScatterLazily(Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, columns: Tensor, m: int) -> Tensor:
        ctx.save_for_backward(columns)
        weights = weights.detach()
        lazy = LazyWeights(lambda: _scatter(weights, columns, m), (*weights.shape[:-1], m), weights)
        lazy.weights, lazy.columns = weights, columns
        return lazy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.gather(-1, ctx.saved_tensors[0]), None, None


def dense_weights(weights: Tensor, indices: Tensor, m: int) -> Tensor:
    """`[..., m]` from entries `[..., k]`. Padding has weight 0, and repeated indices add up."""
    columns = indices.clamp_min(0)
    # A trace cannot hold a lazy tensor, but the compiler drops the matrix if nothing reads it.
    if is_eager(weights) and not is_transformed() and m > LAZY_RATIO * weights.shape[-1]:
        return _ScatterLazily.apply(weights, columns, m)
    return _scatter(weights, columns, m)
