"""`keep=`: given edges join each query's best k keys, in one softmax."""

from math import inf, prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.contracts import Edges, Selection
from ..primitives.edges import aggregate
from ..primitives.given import Given, score_given
from ..primitives.select import run_selection


class Joined(NamedTuple):
    weights: Tensor
    """`[..., s, k]`, of the best keys."""
    indices: Tensor
    """`[..., s, k]`, with padding in place of each key that is also given."""
    given: Given
    """With weights as its values."""
    factor: Tensor
    """`[..., s]`: what makes each query's weights sum to 1."""

    def attend(self, value: Tensor, dropout_p: float, backend: str) -> Tensor:
        """`[..., s, d_v]`: the weighted sums of `value`."""
        own, other = self.weights, self.given.values.flatten()
        if dropout_p > 0:
            own, other = (torch.nn.functional.dropout(x, dropout_p) for x in (own, other))
        shape = self.indices.shape[:-1]
        out = aggregate(own, value, Edges(None, self.indices), shape, backend)
        edges = self.given.across_heads(shape[-1], value)
        sums = aggregate(other, value.flatten(0, -2), edges, [prod(shape)], backend)
        return (out + sums.view_as(out)) * self.factor[..., None]


def check_keep(normalize: str, ties: str) -> None:
    if normalize != "softmax" or ties != "first":
        raise ValueError('keep needs normalize="softmax" and ties="first"')


def join(job: Selection, keep: Tensor, n: int, rows: Tensor | None, backend: str) -> Joined:
    """For a job that scores `rows` of n queries."""
    given = score_given(job, "keep", keep, n, rows, backend)
    values, indices, _ = run_selection(job._replace(softmax=False), backend)
    *lead, s, _ = indices.shape
    codes = indices + torch.arange(s, device=indices.device)[:, None] * job.key.shape[-2]
    listed = torch.nn.functional.pad(given.codes, (0, 1), value=-1)
    twice = (
        listed.index_select(0, torch.searchsorted(given.codes, codes.flatten())).view_as(codes)
        == codes
    )
    indices = indices.masked_fill(twice, -1)

    with torch.no_grad():
        best = torch.nn.functional.pad(values[..., :1], (0, 1), value=-inf)[..., 0]
        best = best.scatter_reduce(-1, given.row.expand(*lead, -1), given.values, "amax")
        best = best.masked_fill(best == -inf, 0)
    own = (values - best[..., None]).masked_fill_(indices < 0, -inf).exp_()
    other = (
        (given.values - best.index_select(-1, given.row)).masked_fill_(given.col < 0, -inf).exp_()
    )
    total = own.sum(-1).index_add(-1, given.row, other)
    return Joined(own, indices, given._replace(values=other), 1 / total.masked_fill(total == 0, 1))
