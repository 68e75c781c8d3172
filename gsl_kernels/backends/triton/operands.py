"""Operands whose tensor-core product bounds every exact rank from above or from below.

With centres μ (equal for l2) and powers of two a (a query's own) and b (its key head's), let
X = a(q - μ_q) and Y = b(k - μ_k). Up to a positive factor and a constant, both per query,

    rank = X·Y + a·β,    β = b·v + μ_q·Y (dot),    β = b·v/2 - ‖Y‖²/2b (l2).

X and Y are rounded to fp16, and R is the measured norm of what that loses; N bounds a row's norm
before and after. Sixteen more bf16 columns carry β, in three exact pieces, and the margin:

    column   0-2     3      4             5              6                   7
    query    a       ±R     ±N            ±a             ±ρ(N + a‖μ_q‖)      ±ρN²b/a
    key      β       N      R + γN        (γ + 2ρ)T      N + b‖μ_k‖          1
                                                         (dot only)          (l2 only)

Columns 3 and 4 cover the rounding to fp16, by Cauchy-Schwarz. T is the sum of the magnitudes of
β's terms. γ = (width + 32)·2⁻²² covers the centring, the computing of β, and tensor cores that
truncate every addend to float32's last place. ρ = (d + 8)·2⁻²⁴ covers the exact scorer's own
rounding. Margins are rounded up by at least 2⁻⁶, which covers their own errors.

A row that is not finite, or so large that these could overflow, is not `bounded`. It gets a margin
larger than any score, so such a key is every query's candidate, and such a query takes all keys.
Every bound is finite.

A mask over the keys alone joins β: a float one as mask/scale added to v, and a masked key as a β
whose bounds are below the *floor*, -2⁹¹a, which those of all other keys are above. A key that a
huge negative mask *sinks* below every bounded one gets bounds between the two.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .job import Job, Tensors, locate, scale_of
from .launch import Index, Kernel, Size, power_of_two, round_up
from .masks import Mask, read_mask
from .pairs import load_features

MAX_FEATURES = 8192
"""Keeps γ and ρ far below the 2⁻⁶ by which margins are rounded up."""

KEY_ALIGNMENT = 128
EXTRA = tl.constexpr(16)
_SAMPLE = tl.constexpr(64)


class Operands(NamedTuple):
    """The keys are padded with at least one row, which counts as masked."""

    centres: Any  # [key heads, 2, d]: μ_k and μ_q
    scalars: Any  # [key heads, 4]: b, ‖μ_k‖ and ‖μ_q‖
    keys: Any  # [key heads, key rows, width] of fp16
    key_extras: Any  # [key heads, key rows, EXTRA] of bf16
    queries: Any  # [slots, width]
    query_extras: Any  # [slots, 2, EXTRA]: for the upper bound, then the lower
    units: Any  # [slots, 2]: a, and what a mask of 1 adds to a bound


@triton.jit
def _scale_for(largest: tl.tensor) -> tl.tensor:
    """The power of two, within 2^±32, that brings `largest` to about 2⁶."""
    exponent = (largest.to(tl.int32, bitcast=True) >> 23) & 255
    exponent = tl.minimum(tl.maximum(260 - exponent, 95), 159)
    return tl.where(largest == 0, 1.0, (exponent << 23).to(tl.float32, bitcast=True))


@triton.jit
def _sample(
    x: tl.tensor, rows: Index, start: tl.tensor, d: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """Evenly spaced rows of this program's key head, which has `rows` of them in `x`."""
    at = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, _SAMPLE).to(tl.int64) * rows // _SAMPLE
    sample = load_features(x + at * d, start, d, DEPTH, tl.float32)
    return tl.where(tl.abs(sample) < 2.0**40, sample, 0)


@triton.jit
def _centre(sample: tl.tensor) -> tl.tensor:
    """The mean without the extremes: an outlier does not move it, and mostly zeros give 0."""
    low, high = tl.min(sample, 0), tl.max(sample, 0)
    inner = (sample > low[None, :]) & (sample < high[None, :])
    count = tl.sum(inner.to(tl.float32), 0)
    mean = tl.sum(tl.where(inner, sample, 0), 0) / tl.maximum(count, 1)
    return tl.where(count >= _SAMPLE // 2, mean, tl.minimum(tl.maximum(low, 0), high))


@Kernel
def centre_kernel(
    job: Tensors,
    operands: Operands,
    s: Index,
    m: Size,
    d: tl.tensor,
    group: Index,
    PAIR: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Finds the centres and b from a sample: they affect only how tight the bounds are."""
    head = tl.program_id(0).to(tl.int64)
    largest = tl.zeros((_SAMPLE,), tl.float32)
    key_squares, query_squares = tl.zeros((DEPTH,), tl.float32), tl.zeros((DEPTH,), tl.float32)
    for start in range(0, d, DEPTH):
        keys = _sample(job.key, m, start, d, DEPTH)
        key_centre = _centre(keys)
        query_centre = key_centre
        if PAIR == "dot":
            query_centre = _centre(_sample(job.query, s * group, start, d, DEPTH))
        features = start + tl.arange(0, DEPTH)
        tl.store(operands.centres + 2 * head * d + features, key_centre, mask=features < d)
        tl.store(operands.centres + (2 * head + 1) * d + features, query_centre, mask=features < d)
        largest = tl.maximum(largest, tl.max(tl.abs(keys - key_centre[None, :]), 1))
        key_squares += key_centre * key_centre
        query_squares += query_centre * query_centre
    # Scale by the fourth largest row: an outlier would push all the others out of fp16's range.
    rivals = tl.sum((largest[None, :] >= largest[:, None]).to(tl.int32), 1)
    usual = tl.max(tl.where(rivals >= 4, largest, 0))
    tl.store(operands.scalars + 4 * head, _scale_for(tl.where(usual > 0, usual, tl.max(largest))))
    tl.store(operands.scalars + 4 * head + 1, tl.sqrt(tl.sum(key_squares)))
    tl.store(operands.scalars + 4 * head + 2, tl.sqrt(tl.sum(query_squares)))


@triton.jit
def _centred(
    rows: tl.tensor, centre: tl.tensor, start: tl.tensor, d: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    features = start + tl.arange(0, DEPTH)
    centre = tl.load(centre + features, mask=features < d, other=0.0)
    return load_features(rows, start, d, DEPTH, tl.float32) - centre[None, :]


@triton.jit
def _store_half(x: tl.tensor, rows: tl.tensor, start: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Stores `x` as fp16, with 0 for what does not fit, and returns each row's squared loss."""
    half = tl.where(tl.abs(x) <= 65504, x, 0).to(tl.float16)
    features = start + tl.arange(0, x.shape[1])[None, :]
    tl.store(rows[:, None] + features, half, mask=features < width)
    loss = x - half.to(tl.float32)
    return tl.sum(loss * loss, 1)


@triton.jit
def _norms(squares: tl.tensor, losses: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """N and R. Their floors cover squares that underflow, and subnormal fp16 operands."""
    loss = tl.sqrt(losses) + 2.0**-40
    return tl.sqrt(squares) + loss + 2.0**-7, loss


@triton.jit
def _truncate(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def _store_extras(rows: tl.tensor, columns: tl.tensor, sign: tl.tensor) -> None:
    """Stores eight columns and zeros, with the margins rounded up and multiplied by `sign`."""
    at = tl.arange(0, EXTRA)[None, :]
    tile = tl.zeros((rows.shape[0], EXTRA), tl.float32)
    for i in tl.static_range(8):
        tile = tl.where(at == i, columns[i][:, None], tile)
    tile = tl.where(at < 3, tile, tile * (sign * (1 + 2.0**-5)))
    bits = (tile.to(tl.int32, bitcast=True) >> 16).to(tl.int16)
    tl.store(rows[:, None] + at, bits.to(tl.bfloat16, bitcast=True))


@Kernel
def keys_kernel(
    job: Tensors,
    key_mask: Mask,
    operands: Operands,
    key_rows: Index,
    m: Size,
    d: tl.tensor,
    width: tl.tensor,
    group: Index,
    scale: tl.float64,
    PAIR: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * ROWS
    head, at = offset // key_rows, offset + tl.arange(0, ROWS)
    cols = at - head * key_rows
    source = head * m + tl.minimum(cols, m - 1)
    b, centre = tl.load(operands.scalars + 4 * head), operands.centres + 2 * head * d
    zero = tl.zeros((ROWS,), tl.float32)
    squares, losses, bias, size = zero, zero, zero, zero
    for start in range(0, width, DEPTH):
        y = _centred(job.key + source * d, centre, start, d, DEPTH) * b
        losses += _store_half(y, operands.keys + at * width, start, width)
        squares += tl.sum(y * y, 1)
        if PAIR == "dot":
            features = start + tl.arange(0, DEPTH)
            terms = y * tl.load(centre + d + features, mask=features < d, other=0.0)[None, :]
            bias += tl.sum(terms, 1)
            size += tl.sum(tl.abs(terms), 1)
    norm, loss = _norms(squares, losses)
    extent = zero
    if PAIR == "dot":
        extent = norm + b * tl.load(operands.scalars + 4 * head + 1)
    else:
        size = squares * (0.5 / b)
        bias = -size
        b *= 0.5
    if job.key_bias is not None:
        v = b * tl.load(job.key_bias + source)
        bias += v
        size += tl.abs(v)

    gamma, rho = (width + 32) * 2.0**-22, (d + 8) * 2.0**-24
    real, sunk = cols < m, cols < 0
    bounded = (norm < 2.0**24) & (size < 2.0**80) & (extent < 2.0**56)
    if key_mask is not None:
        real, v = read_mask(key_mask, head * group, 0, cols, real)
        if key_mask.entries.dtype.element_ty != tl.int1:
            v = b * (v.to(tl.float32) / tl.full((), scale, tl.float32))
            bias += v
            size += tl.abs(v)
            sunk = real & bounded & (v < -(2.0**89))
    bounded &= real & (size < 2.0**80)
    bias = tl.where(bounded, bias, tl.where(sunk, -(2.0**89), tl.where(real, 0, -(2.0**92))))
    unbounded = tl.where(sunk, 2.0**88, 2.0**90)
    high = _truncate(bias)
    middle = _truncate(bias - high)
    columns = (
        high,
        middle,
        bias - high - middle,
        tl.where(bounded, norm, 0),
        tl.where(bounded, loss + gamma * norm, 0),
        tl.where(bounded, (gamma + 2 * rho) * size + 2.0**-60, unbounded),
        tl.where(bounded, extent, 0),
        real.to(tl.float32),
    )
    _store_extras(operands.key_extras + at * EXTRA, columns, 1.0)


@Kernel
def queries_kernel(
    job: Tensors,
    operands: Operands,
    start: Index,
    padded: Index,
    s: Index,
    m: Size,
    d: tl.tensor,
    width: tl.tensor,
    group: Index,
    scale: tl.float64,
    PAIR: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    queries = locate(None, start, padded, s, m, ROWS)
    head = queries.head // group
    rows, centre = job.query + queries.at * d, operands.centres + (2 * head + 1) * d
    zero = tl.zeros((ROWS,), tl.float32)
    largest, squares, losses = zero, zero, zero
    for first in range(0, d, DEPTH):
        largest = tl.maximum(largest, tl.max(tl.abs(_centred(rows, centre, first, d, DEPTH)), 1))
    a = _scale_for(largest)
    for first in range(0, width, DEPTH):
        x = _centred(rows, centre, first, d, DEPTH) * a[:, None]
        losses += _store_half(x, operands.queries + queries.local * width, first, width)
        squares += tl.sum(x * x, 1)
    norm, loss = _norms(squares, losses)

    rho = (d + 8) * 2.0**-24
    b, extent, constant = tl.load(operands.scalars + 4 * head), zero, zero
    if PAIR == "dot":
        extent = rho * (norm + a * tl.load(operands.scalars + 4 * head + 2))
    else:
        constant = rho * norm * norm * (b / a)
        b *= 0.5
    bounded = (norm < 2.0**24) & (extent < 2.0**56)
    columns = (
        a,
        a,
        a,
        tl.where(bounded, loss, 0),
        tl.where(bounded, norm, 0),
        a,
        tl.where(bounded, extent, 0),
        tl.where(bounded, constant, 2.0**125),
    )
    extras = operands.query_extras + queries.local * (2 * EXTRA)
    _store_extras(extras, columns, 1.0)
    _store_extras(extras + EXTRA, columns, -1.0)
    unit = (a * b)[:, None] / scale_of(job, queries, scale)
    unit = tl.where(unit > 2.0**-120, unit, float("nan"))  # which bounds nothing
    units = operands.units + 2 * queries.local[:, None]
    tl.store(units, a[:, None])
    tl.store(units + 1, unit)


def width_of(d: int) -> int:
    """The operands' number of columns: whole steps of every kernel that multiplies them."""
    return max(16, power_of_two(d)) if d <= 128 else round_up(d, 64)


def bytes_per_slot(job: Job) -> int:
    return 2 * (width_of(job.d) + 2 * EXTRA.value) + 8


def prepare_keys(job: Job, slots: int, key_mask: Mask | None = None) -> Operands:
    """Computes the keys' operands, and makes room for those of `slots` queries."""
    width, rows, extra = width_of(job.d), round_up(job.m + 1, KEY_ALIGNMENT), EXTRA.value
    operands = Operands(
        centres=job.scratch(torch.float32, job.key_heads, 2, job.d),
        scalars=job.scratch(torch.float32, job.key_heads, 4),
        keys=job.scratch(torch.float16, job.key_heads, rows, width),
        key_extras=job.scratch(torch.bfloat16, job.key_heads, rows, extra),
        queries=job.scratch(torch.float16, slots, width),
        query_extras=job.scratch(torch.bfloat16, slots, 2, extra),
        units=job.scratch(torch.float32, slots, 2),
    )
    job.args |= {"operands": operands, "width": width, "key_rows": rows}
    tile = job.tuning.prepare.narrowed(width)
    job.launch(centre_kernel, range(job.key_heads), tile._replace(rows=1, warps=8))
    job.launch(keys_kernel, range(job.key_heads * rows), tile, key_mask=key_mask)
    return operands


def prepare_queries(job: Job, chunk: range) -> None:
    job.launch(queries_kernel, chunk, job.tuning.prepare.narrowed(job.args["width"]))
