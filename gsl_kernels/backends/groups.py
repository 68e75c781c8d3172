"""A job with `groups`, on a back end that knows only masks: a few queries at a time."""

from math import inf

import torch

from .contracts import Backend, Selected, Selection

MASK_ENTRIES = 1 << 26
"""The most that one chunk's mask holds, if that is at least a row."""


def select_by_masks(kernels: Backend, job: Selection) -> Selected:
    s, m = job.query.shape[-2], job.key.shape[-2]
    masks = 1 if job.mask is None else job.mask.shape[:-2].numel()
    step = max(MASK_ENTRIES // (m * masks), 1)
    parts = [kernels.select(_chunk(job, slice(at, min(at + step, s)))) for at in range(0, s, step)]
    values, indices, weights = zip(*parts, strict=True)
    return (
        torch.cat(values, -2),
        torch.cat(indices, -2),
        torch.cat(weights, -2) if job.softmax else None,
    )


def _chunk(job: Selection, queries: slice) -> Selection:
    assert job.groups is not None
    s = job.query.shape[-2]
    places = torch.arange(queries.start, queries.stop, device=job.query.device)
    rows, spans = places, None
    if job.spans is not None:  # the chunk's mask is read at its own rows
        rows = job.spans[0, queries]
        spans = torch.cat(((places - queries.start)[None], job.spans[1:, queries]))
    mask = job.groups[queries, None] != job.groups[s:]
    if job.exclude_self:
        mask.scatter_(1, rows[:, None], False)
    if job.mask is not None:
        given = job.mask if job.mask.shape[-2] == 1 else job.mask.index_select(-2, rows)
        mask = given.where(mask, -inf) if given.is_floating_point() else given & mask
    bias, scale = (
        None if x is None else x[..., queries].contiguous() for x in (job.query_bias, job.row_scale)
    )
    return job._replace(
        query=job.query[..., queries, :],
        query_bias=bias,
        row_scale=scale,
        mask=mask,
        spans=spans,
        exclude_self=False,
        sparse=job.sparse and (job.sparse[0].index_select(0, places), job.sparse[1]),
        groups=None,
    )
