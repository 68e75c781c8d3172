"""Selection in linear time for scores with no pair term.

Queries with one span rank its keys alike. So only the first of each run of equal spans, its
leader, selects, and it keeps one key more than asked, to replace a follower's own row.
"""

import torch
from torch import Tensor

from .. import weights as _weights
from ..contracts import Selection
from . import stream
from .job import Chunk, Job
from .tuning import Tuning


def applies(selection: Selection) -> bool:
    return selection.pair == "none" and selection.mask is None


def _shared_lists(bare: Selection, tuning: Tuning) -> tuple[Tensor, Tensor]:
    """Each query's leader's ranks and indices."""
    query, spans = bare.query, bare.spans
    if spans is None:
        job = Job(bare._replace(query=query[..., :1, :]), tuning)
        stream.select(job)
        ranks, indices = (x.expand(*query.shape[:-1], -1) for x in job.results()[:2])
        return ranks, indices
    job = Job(bare, tuning)
    job.tile_by(stream.tile_of(job).rows)
    leads = torch.ones((job.heads, job.args["padded"]), dtype=torch.int32, device=job.device)
    leads[:, 1 : job.s] = (spans[1:, 1:] != spans[1:, :-1]).any(0)
    stream.scan(job, Chunk(0, job.slots), counts=leads)
    runs = leads[0, : job.s].cumsum(0)
    leader = torch.searchsorted(runs, runs)
    ranks, indices = (x.index_select(-2, leader) for x in job.results()[:2])
    return ranks, indices


def select(selection: Selection, tuning: Tuning) -> tuple[Tensor, Tensor, Tensor | None]:
    k, spans = selection.k, selection.spans
    plain = selection._replace(query_bias=None, row_scale=None, scale=1.0, slope=1.0, softmax=False)
    z, indices = _shared_lists(
        plain._replace(k=k + selection.exclude_self, exclude_self=False), tuning
    )
    if selection.exclude_self:
        rows = torch.arange(z.shape[-2], device=z.device) if spans is None else spans[0]
        past_self = (indices[..., :k] == rows[:, None]).cumsum(-1) > 0
        z, indices = (torch.where(past_self, x[..., 1:], x[..., :k]) for x in (z, indices))
    padding = indices < 0
    values = _weights.final_scores(selection, z, padding).contiguous()
    weights = _weights.softmax(values).masked_fill(padding, 0) if selection.softmax else None
    return values, indices.contiguous(), weights
