"""The additive route, for a score with no pair term and no mask: rank = key_bias[j].

Queries with the same span rank its keys alike. So only the first of each run of equal spans, its
*leader*, scans the keys, and the others copy its list. The list has one key more than asked, in
case one is a query's own row.
"""

import torch
from torch import Tensor

from ..contracts import Selected, Selection
from ..weights import final_scores, with_weights
from .job import Job
from .scan import scan, scan_exactly, tile_of


def _shared_lists(ranking: Selection) -> list[Tensor]:
    """The ranks and indices of each query's leader."""
    query, spans = ranking.query, ranking.spans
    if spans is None:
        job = Job(ranking._replace(query=query[..., :1, :]))
        scan_exactly(job)
        return [x.expand(*query.shape[:-1], -1) for x in (job.tensors.scores, job.tensors.indices)]
    job = Job(ranking)
    tile = tile_of(job)
    job.tile_by(tile.rows)
    leads = torch.ones((job.heads, job.args["padded"]), dtype=torch.int32, device=job.device)
    leads[:, 1 : job.s] = (spans[1:, 1:] != spans[1:, :-1]).any(0)
    scan(job, range(job.slots), tile, flags=leads)
    runs = leads[0, : job.s].cumsum(0)
    leader = torch.searchsorted(runs, runs)
    return [x.index_select(-2, leader) for x in (job.tensors.scores, job.tensors.indices)]


def rank_keys_once(selection: Selection) -> Selected:
    k, spans = selection.k, selection.spans
    bare = selection._replace(query_bias=None, row_scale=None, scale=1.0, slope=1.0, softmax=False)
    ranking = bare._replace(k=k + selection.exclude_self, exclude_self=False)
    z, indices = _shared_lists(ranking)
    if selection.exclude_self:
        rows = torch.arange(z.shape[-2], device=z.device) if spans is None else spans[0]
        past_self = (indices[..., :k] == rows[:, None]).cumsum(-1) > 0
        z, indices = (torch.where(past_self, x[..., 1:], x[..., :k]) for x in (z, indices))
    values = final_scores(selection, z, indices < 0)
    return with_weights(selection, values.contiguous(), indices.contiguous())
