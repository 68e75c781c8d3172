"""The primitives that a back end implements, as functions of its module.

Arguments are already valid. Features have any strides and any of the four float dtypes, not
always the same one; every other float tensor, and every float result, has the *accumulator*
dtype: float64 if the features do, else float32. Results are contiguous. Sizes may be zero,
except that a back end is never asked for an empty result.

Leading dimensions count as one flat dimension of *heads*. The key side may have fewer: query
head `h` then reads key head `h // (heads // key_heads)`.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .csr import CSR
from .opcodes import Program


class Selection(NamedTuple):
    """The best `k` keys of each query, for `z = scale·(pair(q, k) + u + v) + mask`.

    Keys rank by `pair + v`, or by `scale·(pair + v) + mask` under a float mask: NaN first, ties
    to the lower index. A key is eligible if it is within the query's span, is not its own row
    under `exclude_self`, has another id in `groups`, and its mask is neither False nor -inf.
    """

    pair: str  # "dot": q·k, "l2": -‖q - k‖², "l1": Σ weight·|q - k|, "none": 0, with d = 0
    query: Tensor  # [..., s, d]
    key: Tensor  # [..., m, d]
    weight: Tensor | None = None  # [d]
    query_bias: Tensor | None = None  # u, [..., s]
    key_bias: Tensor | None = None  # v, [..., m]
    row_scale: Tensor | None = None  # [..., s], in place of `scale`
    mask: Tensor | None = None  # bool or float; broadcasts to [..., n, m]; read at the span's row
    spans: Tensor | None = None  # [3, s]: row, start (ascending), stop; None is (i, 0, m)
    scale: float = 1.0
    slope: float = 1.0  # the value is z where z > 0, else slope·z
    exclude_self: bool = False
    k: int = 1  # from 1 to m
    softmax: bool = False
    sparse: tuple[CSR, CSR] | None = None  # sparse features, whose q·k replaces the pair "none"
    recall: float = 1.0  # the share of these keys that will do; only `cells` looks for fewer
    start: Tensor | None = None  # [..., s, any]: keys that may be among them, or -1
    ptr: Tensor | None = None  # for `attend`, in place of `spans`: both sides' graphs, unchecked
    groups: Tensor | None = None  # int32 [s + m]: the queries' ids, then the keys'; only for `cpu`


class Edges(NamedTuple):
    """Pairs of a row on the query side and a row (`col`) on the key side.

    Either `row` and `col` are int64 vectors, in any order, and both sides are matrices; or `row`
    is None and `col` is `[..., s, k]`: the keys of each query, numbered within their head.
    A negative `col` is padding, and is skipped.
    """

    row: Tensor | None
    col: Tensor


class EdgeSumJob(NamedTuple):
    """`out[t] = Σ weight[e]·term(target[t], source[s])` over the edges `e = (t, s)`."""

    term: str  # of (a, b). "copy": b, "difference": a - b, "sign": sign(a - b), "distance": |a - b|
    weight: Tensor  # in the shape of `edges.col`
    source: Tensor
    target: Tensor | None  # None for "copy"
    edges: Edges
    transpose: bool  # (t, s) is (col, row), and not (row, col)
    shape: list[int]  # of `out` and `target`

    def sides(self) -> tuple[Sequence[int], Sequence[int]]:
        """The shapes of the edges' query side and key side."""
        source = self.source.shape
        return (source, self.shape) if self.transpose else (self.shape, source)


class SpansJob(NamedTuple):
    """The `spans` of `n` queries, or of those in `rows`, against `m` keys.

    A side's graphs are its sorted `batch` or its `ptr`, of any integer dtype, on both sides or
    neither. A causal row i sees the keys up to i + `causal_offset`.
    """

    device: torch.device
    n: int
    m: int
    rows: Tensor | None = None
    batch: Tensor | None = None
    ptr: Tensor | None = None
    key_batch: Tensor | None = None
    key_ptr: Tensor | None = None
    causal: bool = False
    causal_offset: int = 0


class GradientJob(NamedTuple):
    """The backward pass of a selection by "dot" or "l2", with a plain scale and k ≤ 128."""

    pair: str
    query: Tensor
    key: Tensor
    value: Tensor | None  # with `grad_out`
    ptr: Tensor | None  # the selection's
    indices: Tensor
    weights: Tensor | None  # with `grad_out` or `grad_weights`
    grad_out: Tensor | None  # of any float dtype
    grad_values: Tensor | None
    grad_weights: Tensor | None
    scale: float

    def joint_like(self) -> tuple[int, torch.dtype]:
        """The length and dtype of the gradients of `key` and `value`, end to end."""
        if self.value is None:
            return self.key.numel(), self.key.dtype
        dtype = self.key.dtype if self.key.dtype == self.value.dtype else torch.float32
        return self.key.numel() + self.value.numel(), dtype


class SweepJob(NamedTuple):
    """A program to run on every tile of an n×m grid. Tensors are contiguous, and may be empty."""

    program: Program
    tensors: list[Tensor]
    outputs: list[Tensor]  # zeros, one for each output step, in order
    dtype: torch.dtype  # of every float tensor
    shape: tuple[int, int]
    reach: Tensor | None  # [2, n]: a row adds nothing to an output outside these columns


class FarthestJob(NamedTuple):
    """Farthest point sampling of each cloud, from its `start`. Tensors are contiguous.

    Each sample is the point, not yet taken, whose nearest sample is farthest; ties go to the lower
    row. A cloud gives at least one sample, and no more than it has points.
    """

    points: Tensor  # [n, d], finite and of the accumulator dtype, with d > 0
    ptr: Tensor  # [clouds + 1]: where each cloud's rows begin
    out_ptr: Tensor  # [clouds + 1]: where its samples go
    start: Tensor  # [clouds]: the row of its first sample
    out: Tensor  # [samples]: rows


Selected = tuple[Tensor, Tensor, Tensor | None]
"""What `select` returns: values, indices and softmax weights."""

Attended = tuple[Tensor | None, Tensor, Tensor, Tensor | None]
"""What `attend` returns: the output, and then the same."""


class Backend(Protocol):
    def describe(self) -> str:
        """One line for `gslk info`."""

    def select(self, job: Selection) -> Selected:
        """Values, int64 indices and, if asked, the values' softmax; each `[..., s, k]`.

        Best first. Padding is -inf, -1 and 0. A row with no value above -inf has weights 0.
        """

    def edge_pairs(
        self, pair: str, query: Tensor, key: Tensor, weight: Tensor | None, edges: Edges
    ) -> Tensor:
        """`pair(query[row], key[col])` in the shape of `col`; 0 in padding. Never "none".

        Equal pairs of rows give equal bits.
        """

    def edge_sum(self, job: EdgeSumJob) -> Tensor:
        """The job's `out`."""

    def sparse_products(
        self, query: CSR, key: CSR, row: Tensor, col: Tensor, weight: Tensor | None
    ) -> Tensor:
        """`query[row]·key[col]` for each edge, and 0 where either index is negative.

        With `weight`: `Σ weight[e]·key[col[e]]` over each row's edges, at the entries of `query`.
        """

    def sweep(self, job: SweepJob) -> None:
        """Fills the job's outputs. `opcodes` defines its steps."""

    def farthest_points(self, job: FarthestJob) -> None:
        """Fills the job's `out`."""


class FusedBackend(Backend, Protocol):
    """Optional steps, each of which saves launches. `primitives` composes any that is missing."""

    def runs_on_host(self) -> bool:
        """True if the kernels are interpreted. Otherwise they assert that a `ptr` is in order."""

    def key_spans(self, job: SpansJob) -> Tensor:
        """`[3, s]` for an s above 0, with `0 <= start <= stop <= m` whatever the inputs."""

    def attend(self, job: Selection, value: Tensor, dtype: torch.dtype) -> Attended:
        """`select`, after the sum of the kept rows of `value` under their softmax weights.

        That is `[..., s, d_v]` of `dtype`, or None to leave it to `edge_sum`.
        """

    def select_gradients(self, job: GradientJob) -> tuple[Tensor, Tensor]:
        """The gradient of `query`, and one flat tensor as `job.joint_like` describes it."""


def note_mean_span(spans: Tensor, keys: int) -> Tensor:
    """Returns `spans`, marked with an estimate of their mean length.

    A GPU's host cannot read them without waiting. The estimate only chooses among routes, so it is
    kept beside the tensor and not in any op's arguments.
    """
    spans.__dict__["mean_span"] = keys
    return spans


def mean_span(job: Selection) -> int:
    """About how many keys a query sees; all of them where nothing is known."""
    m = job.key.shape[-2]
    if job.ptr is not None:
        return m // max(job.ptr.shape[0] - 1, 1)
    return getattr(job.spans, "mean_span", m)


def heads(x: Tensor) -> int:
    """The number of matrices in `x`, which is `[..., rows, features]`."""
    return 1 if x.dim() == 2 else prod(x.shape[:-2])


def whole_spans(rows: Tensor, m: int) -> Tensor:
    """The `spans` of queries that have these rows, and see all m keys."""
    return torch.stack((rows, torch.zeros_like(rows), torch.full_like(rows, m)))


def mask_layout(mask: Tensor, query: Tensor) -> tuple[Tensor, int, int]:
    """Each head's offset, the row stride and the key stride, to read a mask in place."""
    mask = mask.expand(*query.shape[:-2], -1, -1)
    offsets = torch.zeros(1, dtype=torch.int64, device=mask.device)
    for size, stride in zip(mask.shape[:-2], mask.stride(), strict=False):
        offsets = (offsets[:, None] + torch.arange(size, device=mask.device) * stride).flatten()
    row_stride, key_stride = (mask.stride(i) if mask.shape[i] > 1 else 0 for i in (-2, -1))
    return offsets, row_stride, key_stride
