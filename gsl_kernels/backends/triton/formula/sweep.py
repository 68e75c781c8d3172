"""The sweep: one pass of a program over all pairs, as one launch of a kernel written for it."""

from typing import Any

import torch
from torch import Tensor
from triton.language import constexpr

from ...contracts import SweepJob
from ...csr import sparse_sides
from ...opcodes import OUTPUTS, PAIRS, PRODUCTS, Step
from ..csr import panel_of, rows_of
from ..launch import cdiv, round_up
from ..tuning import Tuning, tuning_for
from .source import kernel_for

_FUNCTIONS = {
    **{"row_id": "row", "col_id": "col", "sum": "total"},
    **dict.fromkeys(("dot", "l2", "l1"), "pair"),
    **dict.fromkeys(PRODUCTS, "product"),
}
"""For the opcodes whose function has another name."""


_STEP = 16
"""Features in one step of a matrix product."""


def _is_matrix_product(step: Step, job: SweepJob) -> bool:
    """With one feature, the compiler would fold the next step's addition into such a product."""
    single = step.op == "dot" and job.dtype == torch.float32
    return single and job.tensors[step.data[0]].shape[1] > 4


def _transposed(key: Tensor, cols: int) -> Tensor:
    m, d = key.shape
    columns = key.new_zeros(round_up(d, _STEP), round_up(m, cols))
    columns[:d, :m] = key.T
    return columns


def _operands(
    step: Step, job: SweepJob, tuning: Tuning, panels: dict[tuple[int, ...], Any]
) -> list[Any]:
    """What a step's function takes, after the window, its args and its result.

    `panels` keeps the keys that have been laid out for tiles, by their tensors' numbers.
    """
    op, data = step.op, [job.tensors[i] for i in step.data]
    if op in ("number", "add", "kept"):
        return [constexpr(1) if step.number == 1 else float(step.number)]
    # Either way features are added one by one, so the bits do not depend on a kernel's layouts.
    if _is_matrix_product(step, job):
        if step.data[1:] not in panels:
            panels[step.data[1:]] = _transposed(data[1], tuning.sweep.cols)
        columns, d = panels[step.data[1:]], data[0].shape[1]
        return [data[0], columns, columns.shape[1], d, constexpr(_STEP), constexpr(d % _STEP == 0)]
    if op in ("dot", "l2", "l1"):
        d, weight = data[0].shape[1], data[2] if op == "l1" else constexpr(None)
        depth = tuning.sweep_lanes
        return [*data[:2], weight, d, constexpr(op), constexpr(depth), constexpr(d % depth == 0)]
    if op in PRODUCTS:
        x, own, depth = data[0], data[-1], max(tuning.sweep.narrowed(data[0].shape[1]).depth, 16)
        return [x, own, x.shape[1], constexpr(op), constexpr(depth), constexpr(tuning.sweep_lanes)]
    if op in ("sparse_dot", "sparse_copy"):
        (query, key), key_tensors = sparse_sides(data, step.number), step.data[3:]
        if key_tensors not in panels:
            panels[key_tensors] = panel_of(key, tuning.sweep.cols)
        return [rows_of(query), panels[key_tensors]]
    if op in ("edges", "sample"):
        weights, ptr, col, order, *_ = data
        return [ptr, col, order] if op == "sample" else [weights, ptr, col, order]
    if op in ("columns", "values"):
        return [data[1], data[1].clone()]
    return [*data, float(len(data[0]))] if op == "matrix" else data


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
    tuning, calls, panels = tuning._replace(sweep=tile), [], dict[tuple[int, ...], Any]()
    for step in job.program:
        result = [next(results)] if step.op in OUTPUTS else []
        operands = result + _operands(step, job, tuning, panels)
        name = "dot" if _is_matrix_product(step, job) else _FUNCTIONS.get(step.op, step.op)
        calls.append((name, step.args, operands))
    bands = cdiv(n, tile.rows)
    splits = _splits(job, bands, tuning)
    staged = any(step.op in PRODUCTS for step in job.program)
    stage_size = bands * splits * tile.rows * tile.cols if staged else 0
    stage = job.outputs[0].new_empty(stage_size, dtype=job.dtype)
    function, args = kernel_for(calls)
    args |= {"reach": job.reach, "stage": stage, "n": n, "m": m}
    function.launch((bands, splits), device, args | tile.options())
