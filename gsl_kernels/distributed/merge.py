"""The exact merge of two top-k lists."""

from math import inf

import torch
from torch import Tensor

from ..ops.topk import topk

ENTRIES = 1 << 17
"""Of one list, merged at a time: the temporaries stay in cache."""


def merge_into(
    best: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor], start: int, backend: str
) -> None:
    """Updates `best` with the top-k list of a block of keys that it has not seen.

    Each is ranks and indices, `[..., n, k]`, best first and contiguous. Those of `new` count from
    `start`, the block's first key.
    """
    lists = [x.flatten(0, -2) for x in (*best, *new)]
    k, lowest = lists[0].shape[1], torch.finfo(lists[0].dtype).min
    step = max(ENTRIES // k, 1) if lists[0].is_cpu else len(lists[0])
    for old, old_at, fresh, at in zip(*(x.split(step) for x in lists), strict=True):
        # The kernels break ties by position, so put the keys before the block to its left and the
        # others to its right. -inf takes a place out of the running; a real score never does.
        before = old_at < start
        ranks = torch.cat((old, fresh, old), 1)
        absent = torch.cat((~before | (old_at < 0), at < 0, before), 1)
        row = ranks.clamp_min(lowest).masked_fill_(absent, -inf)
        place = topk(row[:, :0], row.T[:, :0], k, attn_mask=row, backend=backend).indices
        padding, place = place < 0, place.clamp_min_(0)
        old.copy_(ranks.gather(1, place).masked_fill_(padding, -inf))
        indices = torch.cat((old_at, at + start, old_at), 1)
        old_at.copy_(indices.gather(1, place).masked_fill_(padding, -1))
