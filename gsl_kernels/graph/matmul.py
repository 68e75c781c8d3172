"""A dense matrix product that behaves like a graph's: a zero is no edge, and passes no NaN on."""

from math import isfinite
from typing import Any

import torch
from torch import Tensor

from ..backends.contracts import Edges
from ..formula import nodes as f
from ..formula.sweep import Grid, sweep
from ..primitives.edges import aggregate
from ..primitives.registration import Gradients, operator

WIDE = 1024
"""From this many columns in `x`, a CPU's product repays looking for the zeros in `matrix`."""
FEW = 0.1
"""Up to this share of non-zeros, a wide product is quicker over them alone."""


def _like_product(matrix: Tensor, x: Tensor, backend: str) -> Tensor:
    return x.new_empty(matrix.shape[0], x.shape[1])


def _gradient(call: Any, grad: Tensor) -> Gradients:
    found: Gradients = {}
    if "matrix" in call.needs and call.matrix.stride(0) == 1:  # a transpose: keep to its layout
        found["matrix"] = adjacency_matmul(call.x, grad.T, call.backend).T
    elif "matrix" in call.needs:
        found["matrix"] = adjacency_matmul(grad, call.x.T, call.backend)
    if "x" in call.needs:
        found["x"] = adjacency_matmul(call.matrix.T, grad, call.backend)
    return found


@operator(_like_product, gradient=_gradient)
def adjacency_matmul(matrix: Tensor, x: Tensor, backend: str) -> Tensor:
    """`matrix @ x` in their own dtype. A row of `x` reaches only rows with an edge to it."""
    (n, m), matrix, x = matrix.shape, matrix.detach(), x.detach()
    wide = x.is_cpu and x.shape[1] >= WIDE
    if wide and (sample := matrix[::8]).count_nonzero() <= FEW * sample.numel():
        row, col = matrix.nonzero(as_tuple=True)
        return aggregate(matrix[row, col], x, Edges(row, col), [n], backend)
    out = torch.mm(matrix, x, out=_like_product(matrix, x, backend))  # `out` escapes autocast
    if isfinite(min(x, out, key=Tensor.numel).sum()):  # either shows that no NaN was let in
        return out
    rows, cols = (torch.arange(size, device=x.device) for size in (n, m))
    tile = f.leaf("matrix", matrix.flatten(), rows * m, cols)
    return sweep([f.product(tile, x)], Grid((n, m), x[:0], backend))[0]
