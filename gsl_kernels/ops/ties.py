"""`ties="all"`: each query keeps every key that scores at least as much as its k-th.

A row whose next key scores less is an ordinary row of `topk`. The others may keep any number of
keys, so they are a threshold graph whose levels are the rows' own k-th scores.
"""

from dataclasses import replace
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import weights as _weights
from ..backends.contracts import Selection, heads
from ..backends.dtypes import cast
from ..formula import nodes as f
from ..formula.nodes import Node
from ..formula.ranking import Ranking, for_each_head, ranking, unexpanded
from ..formula.sweep import sweep
from ..graph import Graph, StoredGraph, evaluate, listing
from ..graph.implicit import graph_of
from ..primitives import checks
from ..primitives.registration import refuse_export
from ..primitives.select import run_selection


def check_rule(normalize: str, ties: str) -> None:
    checks.check_choice("normalize", normalize, ("softmax", "sparsemax"))
    checks.check_choice("ties", ties, ("first", "all"))


class Tied(NamedTuple):
    """The rows that keep more than k keys."""

    rows: Tensor
    """Among the scored queries of all heads."""
    graph: Graph
    """A row for each, still to be divided by its sum, which is not 0."""

    def attend(self, out: Tensor, value: Tensor, dropout_p: float) -> Tensor:
        """`out`, with these rows' weighted sums of `value` in place of its own."""
        value = for_each_head(cast(value, out.dtype), heads(out))
        sums, total = evaluate(self.graph.dropout(dropout_p).lazy @ value, self.graph.lazy.degree())
        return out.flatten(0, -2).index_copy(0, self.rows, sums / total[:, None]).view_as(out)


def select_weights(
    job: Selection, normalize: str, ties: str, backend: str, lasting: bool = False
) -> tuple[Tensor, Tensor, Tied | None]:
    """The weights and indices of each row's first k keys, and the rows that keep more.

    `job.softmax` says whether `normalize` is "softmax". `lasting` says that the graph of tied rows
    will outlive the call, so that it needs its own copy of the mask.
    """
    if ties == "all":
        return _select_with_ties(job, normalize, backend, lasting)
    values, indices, weights = run_selection(job, backend)
    return weights if job.softmax else _weights.sparsemax(values), indices, None


def _select_with_ties(
    job: Selection, normalize: str, backend: str, lasting: bool
) -> tuple[Tensor, Tensor, Tied | None]:
    refuse_export('ties="all"')
    k = job.k
    values, indices, _ = run_selection(job._replace(k=k + 1, softmax=False, recall=1.0), backend)
    weights = getattr(_weights, normalize)(values[..., :k])
    if values.shape[-1] <= k:
        return weights, indices, None
    # Tied keys that have no weight change nothing. Nor does any key in a row that is NaN.
    last = values[..., k]
    tied = (last == values[..., k - 1]) & (last > -inf) & (weights[..., -1] > 0)
    rows, indices = tied.flatten().nonzero().squeeze(1), indices[..., :k]
    if not len(rows):
        return weights, indices, None
    col = indices.flatten(0, -2)[rows] + (rows // indices.shape[-2] * job.key.shape[-2])[:, None]
    if lasting and job.mask is not None:
        job = job._replace(mask=unexpanded(job.mask).clone())
    graph = _tied_graph(job, ranking(job, backend).take(rows), col, normalize)
    return weights, indices, Tied(rows, graph)


def _tied_graph(job: Selection, tied: Ranking, col: Tensor, normalize: str) -> Graph:
    """For rows whose first k keys are `col`."""
    keep, rank, value, grid, work = tied
    with torch.no_grad():  # the levels are scores, so they must have the tiles' own bits
        row = torch.arange(len(col), device=col.device).repeat_interleave(col.shape[1])
        ranks, values = (
            x.view_as(col) for x in listing.sample((rank, value), row, col.flatten(), grid)
        )
    keep = f.mul(keep, f.add(f.ONE, f.above(f.leaf("row", ranks.amin(1)), rank), -1))
    # The tiles give no gradient for a mask that is a whole matrix, but listed edges do.
    learns = job.mask is not None and job.mask.requires_grad and torch.is_grad_enabled()
    store = True if learns and job.mask is not None and job.mask.shape[-2] > 1 else None
    if normalize == "softmax":
        weight = Node("exp", (f.add(value, f.leaf("row", values.amax(1)), -1),))
        return graph_of(listing.Term(keep, weight), grid, work, store)

    # Every kept key has weight: its lead over the k-th, and an equal share of what is left.
    lead = f.add(value, f.leaf("row", values.amin(1)), -1)
    graph = graph_of(listing.Term(keep, lead), grid, work, store)
    if isinstance(graph, StoredGraph):
        share = (1 - graph.degree()) / graph.row.bincount()
        return replace(graph, weight=graph.weight + share.index_select(0, graph.row))
    leads, counts = sweep([f.row_sums(f.mul(keep, lead)), f.row_sums(keep)], grid)
    weight = f.add(lead, f.leaf("row", (1 - leads) / counts))
    return graph_of(listing.Term(keep, weight), grid, work, False)
