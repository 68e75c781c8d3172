"""All the communication: the ranks agree on a call, then blocks of rows pass round a ring."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist
from torch import Tensor

PIECES = 2
"""A shard travels in this many blocks, so that even one of two ranks never holds every row."""

Visit = Callable[[int, Sequence[Tensor]], Sequence[Tensor]]
"""Takes a block's first global row and its tensors. Returns what its owner should add up."""


def agree(
    group: Any, device: torch.device, call: str, numbers: Sequence[int], error: Exception | None
) -> list[list[int]]:
    """Gathers `numbers`: a list over the ranks for each of them.

    If any rank has an `error`, or describes another `call`, all raise, so none is left waiting.
    """
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group first, under torchrun")
    own = torch.tensor([error is not None, crc32(call.encode()), *numbers], device=device)
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, own, group)
    failed, calls, *columns = torch.stack(gathered, 1).tolist()
    if error is not None:
        raise error
    if any(failed):
        raise ValueError(f"rank {failed.index(1)} was given a bad argument: see its error")
    if len(set(calls)) > 1:
        raise ValueError(f"the ranks must make the same call, but not all have this one's: {call}")
    return columns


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
        return range(self.sizes[rank] * piece // PIECES, self.sizes[rank] * (piece + 1) // PIECES)

    def _return(self, parts: Sequence[Tensor], totals: list[Tensor], own: range, step: int) -> None:
        returned, transfers = self._shift(parts, len(own), -step)
        _wait(transfers)
        for total, part in zip(totals, returned, strict=True):
            total[..., own.start : own.stop, :] += part

    def _shift(
        self, tensors: Sequence[Tensor], rows: int, distance: int
    ) -> tuple[list[Tensor], list[Any]]:
        """Starts to send to the rank `distance` ahead, and to receive `rows` rows from behind."""
        arriving = [x.new_empty((*x.shape[:-2], rows, x.shape[-1])) for x in tensors]
        leaving = [x.contiguous() for x in tensors]
        operations = [
            dist.P2POp(
                direction,
                x,
                group=self.group,
                group_peer=(self.rank + offset) % len(self.sizes),
                tag=int(distance < 0),
            )
            for direction, side, offset in (
                (dist.irecv, arriving, -distance),
                (dist.isend, leaving, distance),
            )
            for x in side
            if x.numel()
        ]
        return arriving, dist.batch_isend_irecv(operations) if operations else []


def _wait(transfers: list[Any]) -> None:
    while transfers:  # a finished transfer still holds its tensor
        transfers.pop().wait()
