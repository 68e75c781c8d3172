"""Blocks of rows pass from rank to rank, round a ring."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch.distributed as dist
from torch import Tensor

PIECES = 2
"""A shard travels in this many blocks, so that even one of two ranks never holds every row."""

Visit = Callable[[int, Sequence[Tensor]], Sequence[Tensor]]
"""Takes a block's first global row and its tensors. Returns what its owner should add up."""


class Ring:
    """The ranks of `group`, which hold `sizes` rows each. Tensors are `[..., rows, features]`."""

    def __init__(self, group: Any, sizes: Sequence[int]) -> None:
        self.group, self.sizes, self.rank = group, sizes, dist.get_rank(group)
        self.starts = [0, *accumulate(sizes)]

    def circulate(self, shard: Sequence[Tensor], visit: Visit) -> list[Tensor]:
        """Calls `visit` on every block of every rank, while the next block is on its way.

        What `visit` returns has a row for each of the block's, and goes to the block's owner.
        Returns its sum over the ranks for this rank's rows, added in a fixed order.
        """
        ranks = len(self.sizes)
        totals: list[Tensor] = []
        for piece in range(PIECES):
            own = self._rows(self.rank, piece)
            held = [x[..., own.start : own.stop, :] for x in shard]
            for step in range(ranks):
                owner = (self.rank - step) % ranks
                rows = self._rows((owner - 1) % ranks, piece)
                arriving, transfers = self._shift(held if step < ranks - 1 else [], len(rows), 1)
                if step:
                    start = self.starts[owner] + self._rows(owner, piece).start
                    self._return(visit(start, held), totals, own, step)
                elif piece == 0:  # the rank's own rows need not travel, and are one block
                    totals = list(visit(self.starts[owner], shard))
                _wait(transfers)
                held = arriving
        return totals

    def _rows(self, rank: int, piece: int) -> range:
        """The rows of one block, counted within its owner's shard."""
        return range(self.sizes[rank] * piece // PIECES, self.sizes[rank] * (piece + 1) // PIECES)

    def _return(self, parts: Sequence[Tensor], totals: list[Tensor], own: range, step: int) -> None:
        """Sends `parts` back to their owner, and adds those that come back for the rows `own`."""
        returned, transfers = self._shift(parts, len(own), -step)
        _wait(transfers)
        for total, part in zip(totals, returned, strict=True):
            total[..., own.start : own.stop, :] += part

    def _shift(
        self, tensors: Sequence[Tensor], rows: int, distance: int
    ) -> tuple[list[Tensor], list[Any]]:
        """Starts to send to the rank `distance` ahead, and to receive `rows` rows from behind."""
        arriving = [x.new_empty((*x.shape[:-2], rows, x.shape[-1])) for x in tensors]
        ahead, behind = ((self.rank + offset) % len(self.sizes) for offset in (distance, -distance))
        transfer = partial(dist.P2POp, group=self.group, tag=int(distance < 0))
        operations = [transfer(dist.irecv, x, group_peer=behind) for x in arriving if x.numel()]
        leaving = [x.contiguous() for x in tensors if x.numel()]
        operations += [transfer(dist.isend, x, group_peer=ahead) for x in leaving]
        return arriving, dist.batch_isend_irecv(operations) if operations else []


def _wait(transfers: list[Any]) -> None:
    while transfers:  # a finished transfer still holds its tensor
        transfers.pop().wait()
