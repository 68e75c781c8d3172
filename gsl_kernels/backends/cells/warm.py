"""Plans a warm start on the sample. `csrc/cpu/cells/join.h` carries it out.

A query tries the keys that it had before, and then those of its first few *partners*: queries
that are likely to be like it.
"""

from math import inf
from typing import Any

import torch
from torch import Tensor

from ..contracts import Selection
from . import costs
from .sample import Sample, is_symmetric

DEEPEST = 16
"""The most partners that a query takes."""


class WarmStart:
    depths: Tensor
    """`[s, k]`: the number of partners with which each true neighbour is found, or inf."""

    def __init__(self, job: Selection, start: Tensor, sample: Sample) -> None:
        self.job, self.start = job, start
        self.symmetric = is_symmetric(job)
        self.partners = start if job.query is job.key else _other_queries(start, len(job.key))
        rows, keys = sample.rows.repeat_interleave(job.k), sample.keys.flatten()
        depths = self._depths(rows, keys, 0)
        missing = depths.nonzero().squeeze(1)
        self.useful = len(missing) < 0.7 * len(depths)
        if self.useful:
            deepest = max(min(DEEPEST, 512 // start.shape[1]), 1)
            depths[missing] = self._depths(rows[missing], keys[missing], deepest)
        self.depths = depths.view_as(sample.keys)

    def _depths(self, rows: Tensor, keys: Tensor, deepest: int) -> Tensor:
        if self.symmetric:
            rows, keys = torch.cat([rows, keys]), torch.cat([keys, rows])
        sources = torch.cat([rows[:, None], self.partners[rows, :deepest]], 1)
        valid = (sources >= 0) & (sources < len(self.start))
        lists = self.start.index_select(0, sources.where(valid, 0).flatten())
        has = (lists.view(*sources.shape, self.start.shape[1]) == keys[:, None, None]).any(
            2
        ) & valid
        depths = torch.where(has.any(1), has.byte().argmax(1), inf)
        return depths.view(2, -1).amin(0) if self.symmetric else depths

    def cost(self, depth: int) -> float:
        return costs.join(self.job, self.start.shape[1], depth)

    def fields(self, depth: int) -> dict[str, Any]:
        """Those of the kernel's job that describe the start."""
        sizes = {"listed": self.start.shape[1], "depth": depth, "symmetric": self.symmetric}
        return sizes | {"start": self.start, "partners": self.partners}


def warm_start(job: Selection, sample: Sample) -> WarmStart | None:
    """None if the job has no start, or one that holds few of the true neighbours."""
    warm = None if job.start is None else WarmStart(job, job.start, sample)
    return warm if warm and warm.useful else None


def _other_queries(start: Tensor, keys: int) -> Tensor:
    """In place of each key, the query that ranks it highest; -1 if none ranks it high."""
    n = len(start)
    start = start.where((start >= 0) & (start < keys), keys)
    owners = start.new_full((keys + 1,), -1)
    for column in reversed(start[:, :4].unbind(1)):
        owners.scatter_reduce_(0, column, torch.arange(n, device="cpu"), "amax", include_self=False)
    owners[keys] = -1
    return owners[start]
