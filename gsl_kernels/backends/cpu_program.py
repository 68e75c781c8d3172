"""A tile program as the table of `Step`s in `csrc/cpu/api.h`."""

import struct
from functools import lru_cache

import torch
from torch import Tensor

from .opcodes import OPCODES, OUTPUTS, Program, of_kind

_OPS = list(OPCODES)
_OPS.insert(_OPS.index("matrix") + 1, "flags")  # a matrix of booleans
_ROW_WISE, _COL_WISE = of_kind("row"), of_kind("col")


def _assign_tiles(program: Program) -> list[int]:
    """Each step's tile, reused once nothing reads it, so that few share the cache."""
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
def step_table(program: Program, widths: tuple[int, ...]) -> tuple[Tensor, int]:
    """The table, and the number of tiles that it uses.

    `widths` has each input's features: 0 for a vector, and -1 for a vector of booleans.
    """
    table, tiles, out = bytearray(), _assign_tiles(program), len(widths)
    for step, tile in zip(program, tiles, strict=True):
        width = widths[step.data[0]] if step.data else 0
        op = _OPS.index("flags" if width < 0 else step.op)
        args, data = (*step.args, 0, 0, 0)[:3], (*step.data, *[0] * 6)[:6]
        table += struct.pack("13qd", op, *args, *data, out, max(width, 0), tile, step.number)
        out += step.op in OUTPUTS
    return torch.frombuffer(table, dtype=torch.int64), max(tiles) + 1
