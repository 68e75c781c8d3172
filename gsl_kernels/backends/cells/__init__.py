"""Searches on the CPU that score only some pairs: to a given recall, or exactly, by bounds.

The keys are cut into *cells* by k-means, and a query visits only the cells near it. A *sample* of
the queries is searched exactly first. It shows how far the rest must look, and what that will
cost, so that a plain search can run where it is quicker.
"""

import torch
from torch import Tensor

from .. import cpu
from ..contracts import Selected, Selection, whole_spans
from ..dtypes import accumulator, cast
from . import costs
from .costs import serves
from .search import search

__all__ = ["select", "serves"]


def select(job: Selection) -> tuple[Selected, float]:
    """For a job that it `serves`: what a back end's `select` returns, and the recall reached."""
    graphs = _large_graphs(job)
    if not graphs:
        return cpu.select(job), 1.0
    *heads, queries, _ = job.query.shape
    if not heads and graphs == [(0, queries, 0, job.key.shape[-2])]:
        return search(_block(job, 0, *graphs[0]))

    # A plain search fills in the small graphs. The large ones follow, each on its own.
    rows = torch.arange(queries, device=job.query.device)
    spans = whole_spans(rows, job.key.shape[-2]) if job.spans is None else job.spans.clone()
    for begin, end, first, _ in graphs:
        spans[2, begin:end] = first
    selected, missed = cpu.select(job._replace(spans=spans)), 0.0
    count = job.query.shape[:-2].numel()
    for head in range(count):
        for begin, end, first, last in graphs:
            found, recall = search(_block(job, head, begin, end, first, last))
            found[1].add_(first).masked_fill_(found[1] < first, -1)
            missed += (1 - recall) * (end - begin)
            for whole, part in zip(selected, found, strict=True):
                if whole is not None and part is not None:
                    whole.view(count, queries, job.k)[head, begin:end] = part
    return selected, 1 - missed / (count * queries)


def _large_graphs(job: Selection) -> list[tuple[int, int, int, int]]:
    """Where the queries and the keys begin and end, for each graph that may repay cells."""
    if job.spans is None:
        return [(0, job.query.shape[-2], 0, job.key.shape[-2])]
    _, first, last = job.spans
    counts = torch.unique_consecutive(first << 32 | last, return_counts=True)[1]
    ends = counts.cumsum(0)
    graphs = torch.stack([ends - counts, ends, first[ends - 1], last[ends - 1]], 1)
    queries, keys = costs.fewest_rows(job)
    large = (counts >= queries) & (graphs[:, 3] - graphs[:, 2] >= keys)
    return [tuple(graph) for graph in graphs[large].tolist()]


def _block(job: Selection, head: int, begin: int, end: int, first: int, last: int) -> Selection:
    """One graph of one head as a job of its own, whose queries all see every key."""
    count = job.query.shape[:-2].numel()

    def part(x: Tensor, leading: torch.Size, rows: slice) -> Tensor:
        own = head * leading.numel() // count  # several heads of queries may share one of keys
        for i, size in enumerate(leading):
            x = x[own // leading[i + 1 :].numel() % size]
        return x[rows]

    def of_queries(x: Tensor | None) -> Tensor | None:
        return None if x is None else part(x, job.query.shape[:-2], slice(begin, end))

    dtype = accumulator(job.query.dtype)
    query = part(job.query, job.query.shape[:-2], slice(begin, end)).detach()
    key = part(job.key, job.key.shape[:-2], slice(first, last)).detach()
    same = query.is_set_to(key)
    key = cast(key, dtype).contiguous()
    spans, start, groups = None, of_queries(job.start), job.groups
    if job.spans is not None and job.exclude_self:
        rows = job.spans[0, begin:end] - first
        if not torch.equal(rows, torch.arange(len(rows), device=rows.device)):
            spans = whole_spans(rows.where(rows >= 0, len(key)), len(key))
    return job._replace(
        query=key if same else cast(query, dtype).contiguous(),
        key=key,
        query_bias=of_queries(job.query_bias),
        row_scale=of_queries(job.row_scale),
        spans=spans,
        groups=None
        if groups is None
        else torch.cat((groups[begin:end], groups[job.query.shape[-2] :][first:last])),
        start=None
        if start is None or not start.numel()
        else (start - first if first else start).contiguous(),
    )
