"""One pass over the tiles for any number of outputs. The backward pass recomputes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from ..backends import resolve
from ..backends.contracts import SweepJob
from ..backends.opcodes import MAX_ARRAYS, Program
from ..primitives.registration import has_values, is_transformed, operator, register_gradient, run
from . import gradient
from .cache import Adjoint, Cache, identity, reader, rewritten
from .nodes import Node, transposer
from .program import decode, encode, flatten, unflatten, zero_outputs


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
    caches: tuple[Cache, ...] = ()
    """Scores that are read, and not computed again."""

    @property
    def T(self) -> "Grid":
        caches = rewritten(self.caches, transposer()) if self.caches else ()
        return Grid(self.shape[::-1], self.like, self.backend, self.col_reach, self.reach, caches)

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
        caches = tuple({identity(x.pair): x for x in self.caches + other.caches}.values())
        return Grid(self.shape, self.like, self.backend, reach, col_reach, caches)


def _union(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    if a is None or b is None:
        return None
    if a is b:
        return a
    both = torch.stack((torch.minimum(a[0], b[0]), torch.maximum(a[1], b[1])))
    return torch.where(a[0] >= a[1], b, torch.where(b[0] >= b[1], a, both))


def _reading_caches(outputs: Sequence[Node], grid: Grid) -> Sequence[Node]:
    """The outputs with their cached pairs read from memory. No transform can carry an `Adjoint`."""
    if not grid.caches or torch.compiler.is_compiling() or is_transformed():
        return outputs
    read = reader(grid.caches)
    return [output._replace(args=tuple(map(read, output.args))) for output in outputs]


def sweep(outputs: Sequence[Node], grid: Grid) -> list[Tensor]:
    """The values of some outputs, differentiable in their float tensors."""
    flat = flatten(_reading_caches(outputs, grid))
    results = _run(flat.program, grid, flat.data)
    return [results[i] for i in flat.results]


def _run(program: Program, grid: Grid, tensors: list[Tensor]) -> Sequence[Tensor]:
    (n, m), like, backend, reach, col_reach, _ = grid
    if torch.compiler.is_compiling():
        return sweep_tiles(encode(program), tensors, like, n, m, reach, backend, col_reach)
    args = encode(program), like, n, m, reach, backend, col_reach, *tensors
    return run(_SweepFunction, args, tensors)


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
    col_reach: Tensor | None = None,
) -> list[Tensor]:
    """Runs an encoded program on a `Grid`, given by its fields."""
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
        kernels.sweep(SweepJob(program, tensors, outputs, like.dtype, (n, m), reach))
    return outputs


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.code, tensors, like, n, m, reach, ctx.backend, col_reach = inputs
    ctx.shape = n, m
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(like, reach, col_reach, *tensors)


def _gradients(ctx: Any, needs: Sequence[bool], grads: Sequence[Any]) -> list[Tensor | None]:
    like, reach, col_reach, *tensors = ctx.saved_tensors
    grid = Grid(ctx.shape, like, ctx.backend, reach, col_reach)
    return gradients(decode(ctx.code), grid, tensors, needs, grads)


def _is_uniform(grad: Tensor | None) -> bool:
    """Whether a gradient is one constant, expanded."""
    if grad is None or grad.requires_grad or is_transformed() or not has_values(grad):
        return False
    return grad.stride() == (0,)


def gradients(
    program: Program,
    grid: Grid,
    tensors: Sequence[Tensor],
    needs: Sequence[bool],
    grads: Sequence[Any],
) -> list[Tensor | None]:
    """The gradient of each of a sweep's tensors that needs one, from those of its outputs."""
    given, slots = tuple(grad is not None for grad in grads), [*tensors, *grads]
    square = bool(grid.shape[0] == grid.shape[1])
    totals: list[Tensor | None] = [None] * len(needs)
    uniform = tuple(i for i, grad in enumerate(grads) if square and _is_uniform(grad))
    passes = gradient.backward(program, tuple(needs), given, square, uniform)
    for flat, targets, (rows, cols) in passes:
        data = [slots[i] for i in flat.data]
        results: Sequence[Tensor]
        if targets[0].deferred:
            results = [Adjoint.of(slots[targets[0].slot], unflatten(flat.program, data)[-1:])]
        else:
            own = grid.union(grid.T) if rows and cols else grid if rows else grid.T
            results = _run(flat.program, own, data)
        for target, i in zip(targets, flat.results, strict=True):
            part = results[i].sum(0) if target.pooled else results[i]
            part = part if target.times is None else part * slots[target.times]
            total = totals[target.slot]
            totals[target.slot] = part if total is None else total + part
    return totals


def _registered_backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    _code, needs, *others = ctx.needs_input_grad
    return None, _gradients(ctx, needs, grads), *(None for _ in others)


register_gradient("sweep_tiles", _registered_backward, _save)


class _SweepFunction(Function):
    """`sweep_tiles` for eager calls. A `Function` cannot look into a list, so tensors come last."""

    generate_vmap_rule = True
    SETTINGS = 7

    @staticmethod
    def _op_arguments(args: Sequence[Any]) -> tuple[Any, ...]:
        code, *grid = args[: _SweepFunction.SETTINGS]
        return code, list(args[_SweepFunction.SETTINGS :]), *grid

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        return tuple(sweep_tiles(*_SweepFunction._op_arguments(args)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _save(ctx, _SweepFunction._op_arguments(inputs), output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[_SweepFunction.SETTINGS :]
        return *[None] * _SweepFunction.SETTINGS, *_gradients(ctx, needs, grads)
