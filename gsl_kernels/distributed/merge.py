"""The exact merge of two top-k lists."""

from math import inf

import torch
from torch import Tensor

from ..ops.topk import topk

ENTRIES = 1 << 17
"""Entries of a list that are merged at a time, so that the temporaries stay in cache."""


def merge_into(
    best: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor], start: int, backend: str
) -> None:
    """Updates `best` with the top-k list of a block of keys that it has not seen.

    Each is scores and indices, `[..., n, k]`, best first and contiguous. Those of `new` count from
    `start`, the block's first key.
    """
    lists = [x.flatten(0, -2) for x in (*best, *new)]
    k, lowest = lists[0].shape[1], torch.finfo(lists[0].dtype).min
    step = max(ENTRIES // k, 1) if lists[0].is_cpu else len(lists[0])
    for old, old_keys, fresh, fresh_keys in zip(*(x.split(step) for x in lists), strict=True):
        # Ties go to the lower index, and the kernels break them by position. So the old keys that
        # come before the block stand to its left, and the others to its right.
        before = old_keys < start
        scores = torch.cat((old, fresh, old), 1)
        keys = torch.cat((old_keys, fresh_keys + start, old_keys), 1)
        absent = torch.cat((~before | (old_keys < 0), fresh_keys < 0, before), 1)
        # With no features, `topk` ranks its mask. There -inf excludes, so no real score may be it.
        mask = scores.clamp_min(lowest).masked_fill_(absent, -inf)
        place = topk(mask[:, :0], mask.T[:, :0], k, attn_mask=mask, backend=backend).indices
        padding, place = place < 0, place.clamp_min_(0)
        old.copy_(scores.gather(1, place).masked_fill_(padding, -inf))
        old_keys.copy_(keys.gather(1, place).masked_fill_(padding, -1))
