"""Some queries and their true neighbours: how a search is planned, and how it is measured."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from .. import cpu
from ..contracts import Edges, Selection, whole_spans

SHORTFALL, STANDARD_ERRORS = 0.01, 3.5
"""The sample's recall must be one standard error above the request, and this many above the request
less the shortfall."""


def draw(size: int, count: int) -> Tensor:
    """`count` numbers below `size`, at most: one from each equal part, the same each time."""
    count = min(size, count)
    ends = torch.arange(count + 1, device="cpu") * size // count
    offsets = torch.randint(
        1 << 62, (count,), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    return ends[:-1] + offsets % ends.diff()


def for_queries(job: Selection, rows: Tensor) -> Selection:
    """The job for only these queries."""
    spans = None
    if job.exclude_self:
        own = rows if job.spans is None else job.spans[0, rows]
        spans = whole_spans(own, len(job.key))
    bias, scale = (None if x is None else x[rows] for x in (job.query_bias, job.row_scale))
    groups = job.groups
    groups = None if groups is None else torch.cat((groups[rows], groups[len(job.query) :]))
    return job._replace(
        groups=groups, query=job.query[rows], query_bias=bias, row_scale=scale, spans=spans
    )


def is_symmetric(job: Selection) -> bool:
    """True if query i may take key j just when query j may take key i, at the same score."""
    same_ids = job.groups is None or torch.equal(*job.groups.tensor_split([len(job.query)]))
    return job.query is job.key and job.spans is None and same_ids


class Sample(NamedTuple):
    job: Selection
    """For the sampled queries."""
    rows: Tensor
    """`[s]`: which they are."""
    keys: Tensor
    """`[s, k]`: the true neighbours of each."""
    kth: Tensor
    """`[s, 1]`: the least of those scores, NaN aside."""
    replaceable: Tensor
    """`[s, k]`: the neighbours that tie with a key left out, so that another would do as well."""

    def scores(self, keys: Tensor) -> Tensor:
        """For `[s, any]` keys."""
        return _scores(self.job, keys)

    def recall(self, indices: Tensor) -> float:
        """The share of a whole result's keys that score as well as a true neighbour."""
        return float((~(self.scores(indices[self.rows]) < self.kth)).double().mean())

    def contrast(self) -> float:
        """The distance of a typical query's k-th neighbour, over that of a typical key."""
        others = draw(len(self.job.key), 64)
        best: Tensor | float = 0.0
        if self.job.pair == "dot":
            longest = self.job.key[others].norm(dim=1).nan_to_num(0, 0).max()
            best = self.job.query.norm(dim=1) * longest
        typical = self.scores(others.expand(len(self.rows), -1)).nanmedian(1).values
        return float(((best - self.kth[:, 0]) / (best - typical)).clamp(min=0).nanmedian().sqrt())


def _scores(job: Selection, keys: Tensor) -> Tensor:
    return cpu.edge_pairs(job.pair, job.query, job.key, None, Edges(None, keys))


def take_sample(job: Selection, count: int) -> Sample:
    rows = draw(len(job.query), count)
    own = for_queries(job, rows)
    keys = cpu.select(own._replace(k=job.k + 1, softmax=False))[1]
    scores, following = _scores(own, keys).split(job.k, 1)
    kth = scores.where(~scores.isnan(), inf).amin(1, keepdim=True)
    return Sample(own, rows, keys[:, :-1], kth, (scores == following) | following.isnan())


def least_effort(needed: Tensor, recall: float) -> float:
    """The least effort that reaches `recall` with room for chance; inf if none does.

    Args:
        needed: `[s, k]`, the effort at which each true neighbour of the sample is found.
    """
    s, k = needed.shape
    efforts, places = needed.sort(1).values.flatten().sort(stable=True)
    mean = torch.arange(1, s * k + 1, dtype=torch.float64, device="cpu") / (s * k)
    square = (2 * (places % k) + 1).cumsum(0).double() / (s * k * k)  # of a row's recall
    error = ((square - mean**2 + 0.5 / s) / s).sqrt()  # as if one more row were mostly missed
    enough = (mean - error >= recall) & (mean - STANDARD_ERRORS * error >= recall - SHORTFALL)
    enough[-1] = True
    return float(efforts[enough.byte().argmax()])
