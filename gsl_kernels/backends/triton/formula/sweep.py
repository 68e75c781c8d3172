"""The sweep: one pass of a program over all pairs, as one launch of a kernel written for it."""

from typing import Any

import torch
from torch import Tensor

from ...contracts import SweepJob
from ...csr import sparse_sides
from ...opcodes import OUTPUTS, PAIRS, PRODUCTS, Step
from ..csr import Panel, panel_of, rows_of
from ..launch import cdiv, launch
from ..tuning import Tuning, tuning_for
from .source import Fixed, bind, kernel_for

_FUNCTIONS = {
    **{"row_id": "row", "col_id": "col", "sum": "total"},
    **dict.fromkeys(("dot", "l2", "l1"), "pair"),
    **dict.fromkeys(PRODUCTS, "product"),
}
"""For the opcodes whose function has another name."""


class _Operands:
    """What each step's function takes, after the window, its args and its result."""

    def __init__(self, job: SweepJob, tuning: Tuning) -> None:
        self.job, self.tile, self.lanes = job, tuning.sweep, tuning.sweep_lanes
        self.panels: dict[tuple[int, ...], Panel] = {}

    def __call__(self, step: Step) -> list[Any]:
        op, data = step.op, [self.job.tensors[i] for i in step.data]
        if op in ("number", "add", "kept"):
            return [Fixed(1) if step.number == 1 else float(step.number)]
        if op in ("dot", "l2", "l1"):
            return self._pair(op, data)
        if op in PRODUCTS:
            x, own, depth = data[0], data[-1], max(self.tile.narrowed(data[0].shape[1]).depth, 16)
            return [x, own, x.shape[1], Fixed(op), Fixed(depth), Fixed(self.lanes)]
        if op in ("sparse_dot", "sparse_copy"):
            (query, key), key_tensors = sparse_sides(data, step.number), step.data[3:]
            if key_tensors not in self.panels:
                self.panels[key_tensors] = panel_of(key, self.tile.cols)
            return [rows_of(query), self.panels[key_tensors]]
        if op in ("edges", "sample"):
            weight, ptr, col, order, *_ = data
            return [ptr, col, order] if op == "sample" else [weight, ptr, col, order]
        if op in ("columns", "values"):
            return [data[1], data[1].clone()]
        return [*data, float(len(data[0]))] if op == "matrix" else data

    def _pair(self, op: str, data: list[Tensor]) -> list[Any]:
        """Features are added one by one, so the bits do not depend on a kernel's layouts."""
        d = data[0].shape[1]
        # With one feature, the compiler would fold the next step's addition into a matrix product.
        matrix = op == "dot" and self.job.dtype == torch.float32 and d > 4
        depth = 16 if matrix else self.lanes
        weight = data[2] if op == "l1" else Fixed(None)
        return [*data[:2], weight, d, Fixed(op), Fixed(depth), Fixed(d % depth == 0)]


def _splits(job: SweepJob, bands: int, tuning: Tuning) -> int:
    """How many programs share a band's columns: several, if bands are too few to fill the GPU."""
    lists = any(step.op in ("columns", "values") for step in job.program)
    if lists or torch.are_deterministic_algorithms_enabled():
        return 1
    return max(1, min(16 * tuning.processors // bands, job.shape[1] // (4 * tuning.sweep.cols)))


def sweep(job: SweepJob) -> None:
    (n, m), device = job.shape, job.outputs[0].device
    tuning, results = tuning_for(device), iter(job.outputs)
    tile = tuning.sweep
    if sum(step.op in PAIRS + PRODUCTS for step in job.program) > 4:
        tile = tile._replace(depth=16, warps=max(tile.warps, 8))  # or so many tiles would spill
    operands, calls, values = _Operands(job, tuning._replace(sweep=tile)), [], list[Any]()
    for step in job.program:
        given = [next(results), *operands(step)] if step.op in OUTPUTS else operands(step)
        calls.append(bind(_FUNCTIONS.get(step.op, step.op), step.args, given, values))
    bands = cdiv(n, tile.rows)
    splits = _splits(job, bands, tuning)
    staged = any(step.op in PRODUCTS for step in job.program)
    stage_size = bands * splits * tile.rows * tile.cols if staged else 0
    stage = job.outputs[0].new_empty(stage_size, dtype=job.dtype)
    args: dict[str, Any] = {f"x{i}": x for i, x in enumerate(values)} | tile.options()
    args |= {"reach": job.reach, "stage": stage, "n": n, "m": m, "maxnreg": 255}
    launch(kernel_for(tuple(calls)), (bands, splits), device, **args)
