"""A tile program as the table of `Step`s in `csrc/cpu/api.h`."""

from functools import lru_cache

import _gsl_kernels as native
import torch
from torch import Tensor

from .opcodes import OUTPUTS, Program, of_kind

_ROW_WISE, _COL_WISE = of_kind("row"), of_kind("col")


def _assign_tiles(program: Program) -> list[int]:
    """The tile that holds each step's result, or -1 if the step needs none.

    A tile is reused once no later step reads it, so that all of them stay in the L1 cache.
    """
    last_use = {arg: i for i, step in enumerate(program) for arg in step.args}
    row_wise: list[bool] = []
    tiles: list[int] = []
    free: list[int] = []
    for i, step in enumerate(program):
        free += [tiles[arg] for arg in set(step.args) if last_use[arg] == i and tiles[arg] >= 0]
        row_wise.append(all(row_wise[a] for a in step.args) if step.args else step.op in _ROW_WISE)
        if row_wise[i] or step.op in _COL_WISE or step.op in OUTPUTS:
            tiles.append(-1)
        else:
            tiles.append(free.pop() if free else max(tiles, default=-1) + 1)
    return tiles


@lru_cache(512)
def step_table(program: Program, inputs: tuple[tuple[int, bool], ...]) -> tuple[Tensor, int]:
    """The table, and the number of tiles that it uses.

    `inputs` has each tensor's number of features (0 for a vector), and whether it is boolean.
    """
    table, tiles, out = bytearray(), _assign_tiles(program), len(inputs)
    for step, tile in zip(program, tiles, strict=True):
        width, boolean = inputs[step.data[0]] if step.data else (0, False)
        places = {"out": out, "tile": tile, "width": width, "boolean": boolean}
        table += native.pack_step(step._asdict() | places)
        out += step.op in OUTPUTS
    return torch.frombuffer(table, dtype=torch.int64), max(tiles) + 1
