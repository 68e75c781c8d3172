"""Plans, on the sample, which cells a query visits. `csrc/cpu/cells/visits.h` makes the visits.

A cell is *near* a query if its centre is within the `horizon` of the query's home, and the border
between the two is within `reach` of the query. Both are in units of the home's spacing.
"""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contracts import Selection
from . import costs
from .partition import partition
from .sample import Sample, is_symmetric, least_effort
from .sketches import Sketches

RADIUS = 23000
"""Of the ball of sketches, as in `csrc/cpu/cells/sketch.h`."""


class Near(NamedTuple):
    reach: float
    horizon: float


class Visits:
    """The cells of one search. It puts the sketches in the order of their cells."""

    def __init__(self, job: Selection, sample: Sample, sketches: Sketches, thorough: bool) -> None:
        self.job, self.sample, self.sketches = job, sample, sketches
        cells = len(job.key) // costs.cell_size(job)
        if job.recall == 1:  # its bounds take a number for each pair of cells
            cells = min(cells, int(4 * len(job.key) ** 0.5))
        self.cells = partition(sketches, cells, thorough)
        self.symmetric = sketches.queries is sketches.keys and is_symmetric(job) and job.recall < 1
        sides = [(sketches.keys, self.cells.keys), (sketches.queries, self.cells.queries)]
        for side, groups in sides[: 1 if sketches.queries is sketches.keys else 2]:
            side.sketch = side.sketch.index_select(0, groups.order)
        self.points = self.cells.queries.take(sketches.queries, sample.rows)
        self.homes = self.cells.queries.group_of(sample.rows)

    def plan(self, recall: float, found: Tensor) -> tuple[float, Near]:
        """The cheapest visits that give `recall`, and their cost. `found` needs none."""
        sample, sketches = self.sample, self.sketches
        found = (
            found | sketches.keys.strays[sample.keys] | sketches.queries.strays[sample.rows, None]
        )
        cells = self.cells.keys.group_of(sample.keys)
        away = (~found & (cells != self.homes[:, None])).nonzero(as_tuple=True)
        homes, cells = self.homes[away[0]], cells[away]
        ways = [self._border(self.points.index_select(0, away[0]), homes, cells)]
        if self.symmetric:  # the neighbour may visit the query's cell
            neighbours = self.cells.keys.take(sketches.keys, sample.keys[away])
            ways.append(self._border(neighbours, cells, homes))
        borders, gaps = (torch.stack(each) for each in zip(*ways, strict=True))

        def efforts(of_ways: Tensor) -> Tensor:
            return of_ways.new_full(found.shape, -inf).index_put_(away, of_ways.amin(0))

        gap_of_nearest = gaps.gather(0, borders.argmin(0, keepdim=True))
        ranked = efforts(gap_of_nearest).flatten().sort(descending=True).values

        def near(share: float) -> tuple[float, Near]:
            """The horizon loses this share of the neighbours that may be lost."""
            horizon = max(float(ranked[int(len(ranked) * (1 - recall) * share)]), 0) * 1.001
            reach = least_effort(efforts(borders.where(gaps <= horizon, inf)), recall)
            found = Near(min(max(reach, 0), 1e6) + 1e-4, horizon)
            return self._cost(found), found

        # Only with many cells is it costly to compare a query with all those within the horizon.
        return min(map(near, (0.05, 0.2, 0.5) if len(self.cells.centres) > 1000 else (0.05,)))

    def _border(self, points: Tensor, homes: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """How far each point is from its home's border with a cell, and their centres apart."""
        home, other = (self.cells.centres.float().index_select(0, x) for x in (homes, cells))
        across, spacing = other.sub_(home), self.cells.spacing[homes]
        gap = across.norm(dim=1).clamp(min=1)
        along = home.sub_(points).mul_(across).sum(1) / gap
        return (gap / 2 + along) / spacing, gap / spacing

    def _cost(self, near: Near) -> float:
        """Of the whole search, as in `costs`."""
        some = slice(None, None, max(len(self.homes) // 48, 1))
        points, homes, job = self.points[some].double(), self.homes[some], self.job
        centres, sizes = self.cells.centres.double(), self.cells.keys.sizes
        gaps = torch.cdist(centres[homes], centres).clamp(min=1)
        spacing = self.cells.spacing[homes, None]
        if job.recall < 1:
            squares = torch.cdist(points, centres).square()
            borders = (squares - squares.gather(1, homes[:, None])) / (2 * gaps)
            compared = gaps <= near.horizon * spacing
            visited = compared & (borders <= near.reach * spacing)
        else:
            compared = torch.ones_like(gaps)
            visited = self._bounds(points, homes) / gaps <= self._farthest()[some]
        visited.scatter_(1, homes[:, None], True)
        # A huge cell holds rows that sketches cannot tell apart, so all its pairs are scored.
        huge = sizes > 16 * len(job.key) / len(sizes) + 1024
        screened = costs.screened_pair(centres.shape[1])
        each = sizes * (screened + huge * costs.scored_pair(job))
        return float((visited * each + compared * screened).sum(1).mean())

    def _bounds(self, points: Tensor, homes: Tensor) -> Tensor:
        """`[points, cells]`: the kernel's min f(key) - f(q), from a few keys of each cell."""
        keys, centres = self.cells.keys, self.cells.centres.double()
        places = keys.ptr[:-1, None] + keys.sizes[:, None] * torch.arange(24, device="cpu") // 24
        members = self.sketches.keys.sketch[places.clamp(max=len(keys.order) - 1)].double()
        least = (members @ centres[:, :, None] - members @ centres[homes].T).amin(1).T
        products = points @ centres.T
        return least - (products - products.gather(1, homes[:, None]))

    def _farthest(self) -> Tensor:
        """`[s, 1]`: the distance of each k-th neighbour, in the units of sketches."""
        sketches, sample = self.sketches, self.sample
        factor = 1 if sketches.factor is None else sketches.factor[sample.rows, None]
        return (
            (sketches.offset - factor * sample.kth).clamp(min=0).sqrt() * RADIUS / sketches.radius
        )

    def fields(self, near: Near) -> dict[str, Any]:
        """Those of the kernel's job that describe the visits."""
        sketches, cells = self.sketches, self.cells
        queries, keys = (
            {"sketch": side.sketch, "order": groups.order, "ptr": groups.ptr}
            for side, groups in ((sketches.queries, cells.queries), (sketches.keys, cells.keys))
        )
        return near._asdict() | {
            "symmetric": self.symmetric,
            "cells": len(cells.centres),
            "width": cells.centres.shape[1],
            "queries": queries,
            "keys": keys,
            "centres": cells.centres,
            "spacing": cells.spacing,
            "radius": sketches.radius,
            "offset": sketches.offset,
            "factor": None if sketches.factor is None else sketches.factor[cells.queries.order],
        }
