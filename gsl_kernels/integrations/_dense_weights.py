"""Attention weights in the dense shape that `nn.MultiheadAttention` returns."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ._deferred import Deferred


class Weights(Deferred):
    """Dense attention weights, held as each query's few entries until something reads them."""

    _entries: tuple[Tensor, Tensor]

    def to_sparse(self, *args: Any, **kwargs: Any) -> Tensor:
        """With no arguments, a COO tensor made without the dense one. It has no gradient."""
        if args or kwargs or self._dense is not None:
            return self.detach().to_sparse(*args, **kwargs)
        weights, columns = self._entries
        at = weights.nonzero().unbind(1)
        where = torch.stack((*at[:-1], columns[at]))
        matrix = torch.sparse_coo_tensor(where, weights[at], self.shape, check_invariants=False)
        return matrix.coalesce()


def _scatter(weights: Tensor, columns: Tensor, m: int) -> Tensor:
    return weights.new_zeros((*weights.shape[:-1], m)).scatter_add(-1, columns, weights)


class _Defer(Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, columns: Tensor, m: int) -> Tensor:
        ctx.save_for_backward(columns)
        entries, shape = (weights.detach(), columns), (*weights.shape[:-1], m)
        dense = Weights.of(lambda: _scatter(*entries, m), shape, weights.dtype, weights.device)
        dense._entries = entries
        return dense

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.gather(-1, ctx.saved_tensors[0]), None, None


def dense_weights(weights: Tensor, indices: Tensor, m: int) -> Tensor:
    """`[..., m]` from entries `[..., k]`. Padding has weight 0, and repeated indices add up."""
    columns = indices.clamp_min(0)
    # Neither can trace the subclass. The compiler removes the matrix if nothing reads it.
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return _scatter(weights, columns, m)
    return _Defer.apply(weights, columns, m)
