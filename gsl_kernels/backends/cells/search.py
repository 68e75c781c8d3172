"""The search of one graph: it tries the cheapest plan first, and a plain search last."""

from collections.abc import Iterator
from functools import cache, partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from .. import cpu
from ..contracts import Selected, Selection
from . import costs
from .sample import Sample, for_queries, least_effort, take_sample
from .sketches import make_sketches
from .visits import Visits
from .warm import WarmStart, warm_start

Plan = dict[str, Any]
"""The fields of the kernel's job that say which pairs it tries."""

MOST_STRAYS = 256
"""Every query is scored against each key that has no cell, so there must be few."""

_NUMBERS = ("listed", "depth", "cells", "width", "reach", "horizon", "radius", "offset")
_ARRAYS = ("start", "partners", "queries", "keys", "centres", "spacing", "factor")
_UNUSED: dict[str, Any] = dict.fromkeys(_NUMBERS, 0) | dict.fromkeys(_ARRAYS)


def search(job: Selection) -> tuple[Selected, float]:
    """For contiguous matrices, where every query sees every key. Also returns the recall."""
    exact = job.recall == 1
    sample = take_sample(job, 32 if exact else 384 if job.k >= 8 else 1024)
    if sample.keys.min() < 0:  # nearly all keys share some query's id
        return cpu.select(job), 1.0
    for plan in (_exact_plans if exact else _approximate_plans)(job, sample):
        selected = _run(job, plan)
        recall = 1.0 if exact else sample.recall(selected[1])
        if recall >= job.recall:
            return selected, recall
    return cpu.select(job), 1.0


def _exact_plans(job: Selection, sample: Sample) -> Iterator[Plan]:
    # A query whose last neighbours tie may have to be searched again.
    tied = float(sample.replaceable[:, -1].double().mean())
    if tied < 0.5 and (visits := _visits(job, sample, 0)):
        cost, near = visits.plan(0.9, torch.zeros_like(sample.replaceable))
        if cost < (1 - 2 * tied) * costs.budget(job):
            yield visits.fields(near)


def _approximate_plans(job: Selection, sample: Sample) -> Iterator[Plan]:
    warm = warm_start(job, sample)
    visits = cache(partial(_visits, job, sample, MOST_STRAYS, warm is not None))
    # A tie usually has a stand-in nearby. If that hope fails, the very keys must be found.
    hopes = [sample.replaceable, torch.zeros_like(sample.replaceable)]
    for hoped in hopes[: 2 if sample.replaceable.any() else 1]:
        options: list[tuple[float, Plan]] = []
        if warm and (depth := least_effort(warm.depths.masked_fill(hoped, 0), job.recall)) < inf:
            options.append((warm.cost(int(depth)), warm.fields(int(depth))))
        if not (options and options[0][0] < costs.making_cells(job)) and (cells := visits()):
            options += _with_visits(job, cells, warm, hoped)
        cost, plan = min(options, key=lambda option: option[0], default=(inf, {}))
        if cost < costs.budget(job):
            yield plan


def _with_visits(
    job: Selection, visits: Visits, warm: WarmStart | None, found: Tensor
) -> Iterator[tuple[float, Plan]]:
    """Plans that visit cells, with their costs. A warm start saves some of the visits."""
    cold, near = visits.plan(job.recall, found)
    yield cold, visits.fields(near)
    for depth in (0, 2, 6) if warm and warm.symmetric == visits.symmetric else ():
        if warm and depth <= warm.start.shape[1] and warm.cost(depth) < cold / 2:
            cost, near = visits.plan(job.recall, found | (warm.depths <= depth))
            yield warm.cost(depth) + cost, warm.fields(depth) | visits.fields(near)


def _visits(job: Selection, sample: Sample, most_strays: int, warm: bool = False) -> Visits | None:
    contrast = sample.contrast()
    if contrast > costs.most_contrast(job):
        return None
    sketches = make_sketches(job, sample)
    if (
        sketches is None
        or sketches.keys.strays.sum() > most_strays
        or sketches.queries.strays.all()
    ):
        return None
    return Visits(job, sample, sketches, thorough=contrast > 0.45 and not warm)


def _run(job: Selection, plan: Plan) -> Selected:
    select = cpu.select_fields(job)
    unsettled = job.query.new_empty(len(job.query), dtype=torch.bool)
    fields = {"select": select, "exact": job.recall == 1, "unsettled": unsettled}
    cpu.native.neighbours(_UNUSED | plan | fields, torch.get_num_threads())
    selected = select["values"], select["indices"], select["weights"]
    if queries := plan.get("queries"):
        unsettled[queries["order"][queries["ptr"][-1] :]] = True  # the strays
    rows = unsettled.nonzero().squeeze(1)
    if len(rows):
        for whole, part in zip(selected, cpu.select(for_queries(job, rows)), strict=True):
            if whole is not None:
                whole[rows] = part
    return selected
