"""Sketches: short int16 rows, whose distances are lower bounds on those of the features.

An inner product is first made a distance. Keys gain a feature that gives them all the length M,
and queries are scaled to M, so that ‖q - k‖² = 2M² - 2·q·k.
"""

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from .. import cpu
from ..contracts import Selection
from . import costs
from .sample import Sample, draw

SHORTEST, LONGEST = 1e-10, 1e15
"""The lengths between which squares keep float32's precision. A longer row is a *stray*."""
WIDTHS = (32, 48, 64, 96, 128, 192)
"""The numbers of principal directions that wide rows may be projected on."""


@dataclass
class Side:
    """The queries or the keys."""

    sketch: Tensor
    """`[rows, width]`."""
    strays: Tensor
    """`[rows]`: True where a row is not finite or too long, so that its sketch means nothing."""


@dataclass
class Sketches:
    """Two rows lie at most √(offset - factor·score) apart, in a ball of `radius`."""

    queries: Side
    keys: Side
    radius: float
    offset: float
    factor: Tensor | None


def make_sketches(job: Selection, sample: Sample) -> Sketches | None:
    """None if the rows are too short or too alike to be told apart."""
    query, key, dim = job.query, job.key, job.key.shape[1]
    offset, factor, scale, extra = 0.0, None, None, None
    if job.pair == "dot":
        lengths = key.norm(dim=1)
        longest = float(lengths.where(lengths <= LONGEST, 0).max())
        if longest < SHORTEST:
            return None
        offset = 2 * longest**2 * (1 + (dim + 16) * 2.0**-21)
        if query is key and not ((lengths > 0) & (lengths < longest * (1 - 1e-5))).any():
            factor = torch.full_like(lengths, 2, dtype=torch.float32)  # the lengths are all M
        else:
            own = lengths if query is key else query.norm(dim=1)
            scale = torch.where((own >= SHORTEST) & (own <= LONGEST), longest / own, 1).float()
            scale = scale.where((own == 0) | (own >= SHORTEST), inf)
            factor, extra = 2 * scale, (longest**2 - lengths.double() ** 2).clamp(min=0).sqrt()

    rows = draw(len(key), 2048)
    rows = rows[key[rows].norm(dim=1) <= LONGEST]
    if len(rows) < 256:
        return None
    centre = key[rows[:: len(rows) // 256]].median(0).values
    keys = (key[rows] - centre).double()
    queries = sample.job.query * (1 if scale is None else scale[sample.rows, None])
    queries = (queries - centre).double()
    squares = torch.cat([keys, queries]).square().sum(1)
    query_extra = None
    if extra is not None:
        middle = float(extra[rows].median())
        extra, query_extra = (
            (extra - middle).float(),
            query.new_full(query.shape[:1], -middle).float(),
        )
        squares += torch.cat([extra[rows], query_extra[sample.rows]]).double() ** 2
    radius = 2 * float(squares.nanquantile(0.99, interpolation="lower").sqrt())
    if not SHORTEST < radius < LONGEST:
        return None

    allowed = offset - sample.kth * (1 if factor is None else factor[sample.rows, None])
    basis = _basis(job, keys, queries, allowed) if dim >= 2 * WIDTHS[2] else None
    key_side = query_side = _sketch(key, centre, None, extra, basis, radius)
    if query is not key or scale is not None:
        query_side = _sketch(query, centre, scale, query_extra, basis, radius)
    return Sketches(query_side, key_side, radius, offset, factor)


def _basis(job: Selection, keys: Tensor, queries: Tensor, allowed: Tensor) -> Tensor | None:
    """As many principal directions of some centred keys as make the search cheapest, or None.

    A query wants the keys whose squared distance is within `allowed`.
    """
    m, dim = job.key.shape
    pairs = m / 4 if job.recall == 1 else 500 + m / 200  # that a query is likely to visit
    cheapest, least = None, pairs * costs.screened_pair(dim)
    if least < 15 * job.k * costs.scored_pair(job):  # no projection lets fewer keys pass
        return None
    widths = [width for width in WIDTHS if 2 * width <= dim]
    # Each product with the covariance leans the directions further towards the principal ones.
    fitted, held = keys[0::2], keys[1::2]
    axes = fitted[draw(len(fitted), widths[-1])].T
    if axes.shape[1] < widths[-1]:
        return None
    for _ in range(2):
        axes = torch.linalg.qr(fitted.T @ (fitted @ axes)).Q
    queries, held, allowed = queries[:64] @ axes, held @ axes, allowed[:64]
    for width in widths:
        squares = torch.cdist(queries[:, :width], held[:, :width]).square()
        passing = min(m * float((squares <= allowed).double().mean()), pairs)
        cost = (
            pairs * costs.screened_pair(width) + passing * costs.scored_pair(job) + dim * width / 14
        )
        if cost < least:
            cheapest, least = axes[:, :width].T.float().contiguous(), cost
    return cheapest


def _sketch(
    x: Tensor,
    centre: Tensor,
    scale: Tensor | None,
    extra: Tensor | None,
    basis: Tensor | None,
    radius: float,
) -> Side:
    rows, dim = x.shape
    directions = dim if basis is None else len(basis)
    width = (directions + (extra is not None) + 1) // 2 * 2
    out, length = (
        x.new_empty(rows, width, dtype=torch.int16),
        x.new_empty(rows, dtype=torch.float32),
    )
    sizes = {"dtype": x.dtype, "rows": rows, "dim": dim, "directions": directions, "width": width}
    steps = {"centre": centre, "scale": scale, "extra": extra, "basis": basis, "radius": radius}
    cpu.native.sketch(
        sizes | steps | {"x": x, "out": out, "length": length}, torch.get_num_threads()
    )
    return Side(out, ~(length <= LONGEST))
