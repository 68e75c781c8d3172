"""Cuts the keys into cells by k-means on their sketches, and gives each query a home cell.

Rows first join a few large groups. In each later round they choose only among the centres near
their last one, so the cost is close to linear.
"""

from dataclasses import dataclass
from functools import cached_property
from math import sqrt

import torch
from torch import Tensor

from .. import cpu
from ..contracts import Selection
from .sample import draw
from .sketches import Side, Sketches


@dataclass
class Groups:
    """Group g has the rows `order[ptr[g]:ptr[g + 1]]`. After the last come the strays."""

    order: Tensor
    ptr: Tensor

    @cached_property
    def sizes(self) -> Tensor:
        return self.ptr.diff()

    @cached_property
    def places(self) -> Tensor:
        """Where each row is in `order`."""
        counting = torch.arange(len(self.order), device="cpu")
        return torch.empty_like(self.order).scatter_(0, self.order, counting)

    def group_of(self, rows: Tensor) -> Tensor:
        """A stray gets the last group."""
        return torch.bucketize(self.places[rows], self.ptr[1:-1], right=True)

    def take(self, side: Side, rows: Tensor) -> Tensor:
        """The sketches of these rows, from a side that is in this order."""
        return side.sketch.index_select(0, self.places[rows])


@dataclass
class Partition:
    centres: Tensor
    """`[cells, width]`, sketches."""
    spacing: Tensor
    """`[cells]`: how far each centre is from those around it."""
    queries: Groups
    keys: Groups


def partition(sketches: Sketches, cells: int, thorough: bool) -> Partition:
    """`thorough` is for data whose search costs far more than its k-means."""
    count, choices = (6, 128) if thorough else (3, 32)
    side = sketches.keys
    keys = _one_group(side)
    coarse = side.sketch[keys.order[draw(int(keys.ptr[1]), int(1.5 * sqrt(cells)) + 1)]]
    rounds = [(coarse, torch.arange(len(coarse), device="cpu")[None])]
    keys, last = _regroup(side, keys, *rounds[0])
    # Centres drawn along this order are numbered so that neighbours are close in memory.
    centres = side.sketch[keys.order[draw(int(keys.ptr[-1]), cells)]]
    for i in range(count):
        among = choices if i else choices + 2 * len(coarse)
        rounds.append((centres, _nearest(last, centres, among)[1]))
        keys, last = _regroup(side, keys, *rounds[-1])
        centres = last[keys.sizes >= keys.sizes.sum() // (16 * cells)]  # the smallest cells go
    centres, queries = rounds[-1][0], keys
    if sketches.queries is not side:
        queries = _one_group(sketches.queries)
        for centres_and_candidates in rounds:
            queries, _ = _regroup(sketches.queries, queries, *centres_and_candidates)
    spacing = _nearest(centres, centres, 9)[0].neg().mean(1).sqrt().clamp(min=1)
    return Partition(centres, spacing, queries, keys)


def _one_group(side: Side) -> Groups:
    order = torch.arange(len(side.strays), device="cpu")
    count = len(order) - int(side.strays.sum())
    if count < len(order):
        order = side.strays.argsort(stable=True)
    return Groups(order, order.new_tensor([0, count]))


def _nearest(points: Tensor, centres: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Minus the squared distances of each point's nearest centres, and their numbers."""
    return cpu.select(Selection("l2", points.float(), centres.float(), k=min(k, len(centres))))[:2]


def _regroup(
    side: Side, groups: Groups, centres: Tensor, candidates: Tensor
) -> tuple[Groups, Tensor]:
    """Each row joins the nearest of its group's `candidates`. Also returns the new means."""
    order, ptr = groups.order.clone(), groups.ptr.new_empty(len(centres) + 1)
    means = torch.empty_like(centres)
    fields = {
        "width": centres.shape[1],
        "groups": len(candidates),
        "cells": len(centres),
        "choices": candidates.shape[1],
        "sketch": side.sketch,
        "centres": centres,
        "order": groups.order,
        "ptr": groups.ptr,
        "candidates": candidates,
        "new_order": order,
        "new_ptr": ptr,
        "means": means,
    }
    cpu.native.regroup(fields, torch.get_num_threads())
    return Groups(order, ptr), means
