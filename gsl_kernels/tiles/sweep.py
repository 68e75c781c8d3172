"""One pass over the tiles for any number of outputs. The backward pass recomputes them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._library import operator
from .._products import run
from ..backends import resolve
from ..backends.base import Sweep
from . import gradient
from .formula import Node
from .program import MAX_ARRAYS, Program, decode, encode, flatten, zero_outputs


class Grid(NamedTuple):
    """The pairs that a sweep visits, and where it runs."""

    shape: tuple[int, int]
    like: Tensor
    """Has the dtype and the device."""
    backend: str
    reach: Tensor | None = None
    """`[2, n]`: every output's tile is 0 outside these first and last columns of each row."""
    col_reach: Tensor | None = None
    """`[2, m]`: the same for the transpose."""

    @property
    def T(self) -> "Grid":
        return Grid(self.shape[::-1], self.like, self.backend, self.col_reach, self.reach)

    def take(self, rows: Tensor, on: Tensor | None = None) -> "Grid":
        """The grid of `A[rows]`, in which the rows that are not `on` reach nothing."""
        shape, m = (len(rows), self.shape[1]), self.shape[1]
        if self.reach is None and on is None:
            return Grid(shape, self.like, self.backend)
        whole = rows.new_tensor([[0], [m]]).expand(2, len(rows))
        first, last = reach = whole if self.reach is None else self.reach[:, rows]
        if on is not None:
            first, last = reach = reach * on
        empty, cols = first >= last, torch.arange(m, device=rows.device)
        so_far = last.masked_fill(empty, 0).cummax(0).values
        from_here = first.masked_fill(empty, m).flip(0).cummin(0).values.flip(0)
        ends = (torch.searchsorted(x, cols, right=True) for x in (so_far, from_here))
        return Grid(shape, self.like, self.backend, reach, torch.stack(tuple(ends)))

    def union(self, other: "Grid") -> "Grid":
        reach, col_reach = _union(self.reach, other.reach), _union(self.col_reach, other.col_reach)
        return Grid(self.shape, self.like, self.backend, reach, col_reach)


def _union(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    if a is None or b is None:
        return None
    if a is b:
        return a
    both = torch.stack((torch.minimum(a[0], b[0]), torch.maximum(a[1], b[1])))
    return torch.where(a[0] >= a[1], b, torch.where(b[0] >= b[1], a, both))


def _like_sweep(code: str, tensors: list[Tensor], like: Tensor, n: int, *_: Any) -> list[Tensor]:
    return zero_outputs(decode(code), tensors, n, like)


@operator(_like_sweep)
def sweep_tiles(
    code: str,
    tensors: list[Tensor],
    like: Tensor,
    n: int,
    m: int,
    reach: Tensor | None,
    backend: str,
) -> list[Tensor]:
    program, kernels = decode(code), resolve(backend, like.device)
    outputs = zero_outputs(program, tensors, n, like)
    if len(tensors) + len(outputs) > MAX_ARRAYS:
        raise ValueError(
            f"one pass takes at most {MAX_ARRAYS} tensors and results, got "
            f"{len(tensors) + len(outputs)}: add up fewer graphs, or evaluate fewer requests"
        )
    if n and m:
        tensors = [x.contiguous() for x in tensors]
        reach = None if reach is None else reach.contiguous()
        kernels.sweep(Sweep(program, tensors, outputs, like.dtype, (n, m), reach))
    return outputs


def sweep(outputs: Sequence[Node], grid: Grid) -> list[Tensor]:
    """The values of some outputs of `formula`, differentiable in their float tensors."""
    flat = flatten(outputs)
    results = _run(flat.program, grid, flat.data)
    return [results[i] for i in flat.results]


class _Job:
    """Not a tuple, so that `torch.func` does not look inside. It must hold no tensor."""

    def __init__(self, program: Program, shape: tuple[int, int], backend: str) -> None:
        self.program, self.shape, self.backend = program, shape, backend


def _run(program: Program, grid: Grid, tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    job = _Job(program, grid.shape, grid.backend)
    return run(_Sweep, job, grid.like, grid.reach, grid.col_reach, *tensors)


class _Sweep(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        job, like, reach, _, *tensors = args
        n, m = job.shape
        return tuple(sweep_tiles(encode(job.program), tensors, like, n, m, reach, job.backend))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.job = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        job, needs, (like, reach, col_reach, *slots) = (
            ctx.job,
            ctx.needs_input_grad[4:],
            ctx.saved_tensors,
        )
        program, grid = job.program, Grid(job.shape, like, job.backend, reach, col_reach)
        given, slots = tuple(g is not None for g in grads), [*slots, *grads]
        totals: list[Tensor | None] = [None] * len(needs)
        square = grid.shape[0] == grid.shape[1]
        for flat, targets, (rows, cols) in gradient.backward(program, needs, given, square):
            own = grid.union(grid.T) if rows and cols else grid if rows else grid.T
            results = _run(flat.program, own, (slots[i] for i in flat.data))
            for target, i in zip(targets, flat.results, strict=True):
                part = results[i].sum(0) if target.pooled else results[i]
                part = part if target.times is None else part * slots[target.times]
                total = totals[target.slot]
                totals[target.slot] = part if total is None else total + part
        return None, None, None, None, *totals
