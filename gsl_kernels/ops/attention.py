"""Attention over each query's best k keys."""

from functools import partial
from typing import Any

from torch import Tensor, nn, strided

from .. import backends
from ..backends.contracts import Edges
from ..backends.dtypes import cast
from ..primitives import checks
from ..primitives.attend import attention_output
from ..primitives.edges import aggregate
from ..primitives.lowering import Scope, align_heads, check_operands, plan, with_recall
from ..primitives.score import check_score
from ..scores import Score
from .keep import check_keep, join
from .ties import check_rule, select_weights


def align_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, enable_gqa: bool, sparse: bool
) -> list[Tensor]:
    """Checks attention's operands, and returns the three with aligned heads."""
    check_operands(query, key, sparse)
    checks.check_features("value", value, query)
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value must have the {key.shape[-2]} rows of key, got {value.shape[-2]}")
    checks.check_fraction("dropout_p", dropout_p)
    checks.check_flag("enable_gqa", enable_gqa)
    return align_heads({"query": query, "key": key, "value": value}, enable_gqa)


def attention_scale(scale: Any, score: str | Score, query: Tensor) -> Any:
    """`scale`, or its default: 1/√d for the "dot" score, and no scale for the others."""
    if scale is None and isinstance(score, str) and score == "dot" and query.shape[-1] > 0:
        return query.shape[-1] ** -0.5
    return scale


def cast_output(out: Tensor, query: Tensor) -> Tensor:
    """`out` in the dtype that torch's attention gives for `query`."""
    return cast(out, checks.autocast_dtype(query) or query.dtype)


def topk_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    k: int,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
    *,
    score: str | Score = "dot",
    normalize: str = "softmax",
    ties: str = "first",
    batch: Tensor | None = None,
    key_batch: Tensor | None = None,
    ptr: Tensor | None = None,
    key_ptr: Tensor | None = None,
    rows: Tensor | None = None,
    exclude_self: bool = False,
    exclude_group: tuple[Tensor, Tensor] | None = None,
    keep: Tensor | None = None,
    recall: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """`F.scaled_dot_product_attention` over each query's `k` best keys.

    Arguments not listed here are those of `topk`.

    Args:
        value: `[..., m, d_v]`.
        dropout_p: The chance of dropping each kept weight. As in torch's function, it applies
            whenever it is above 0, in evaluation too.
        scale: 1/√d by default for the "dot" score, and 1 for the others.
        enable_gqa: `key` and `value` may have fewer heads (dimension -3) than `query`.
        normalize: "softmax" or "sparsemax", over the kept keys.
        ties: "first" keeps exactly k keys, the lower index winning a tie. "all" also keeps every
            key that ties with the k-th.
        keep: `[2, edges]`, with keys in row 0 and queries in row 1, as in PyG. In every head these
            edges join the best k, once each, in one softmax. Masks and batches apply to them too.

    Returns:
        `[..., n, d_v]`. A query with no eligible key, or outside `rows`, gives zeros.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> query, key, value = torch.randn(3, 2, 4, 100, 16)  # 2 sequences of 4 heads
        >>> gk.topk_attention(query, key, value, k=8, is_causal=True).shape
        torch.Size([2, 4, 100, 16])
    """
    check_rule(normalize, ties)
    query, key, value = align_attention(query, key, value, dropout_p, enable_gqa, sparse=True)
    scale = attention_scale(scale, score, query)
    scope = Scope(
        attn_mask, is_causal, batch, key_batch, ptr, key_ptr, rows, exclude_self, 0, exclude_group
    )
    softmax, dense = normalize == "softmax", query.layout == strided and key.layout == strided
    one_op = softmax and dense and ties == "first" and dropout_p == 0
    one_op = one_op and recall is None and keep is None and exclude_group is None
    planned = plan(query, key, k, score, scale, scope, backend, softmax, one_op)
    job, rows = with_recall(planned, recall), planned.rows
    if one_op:
        out = attention_output(job, value, checks.autocast_dtype(query) or query.dtype, backend)
    elif keep is not None:
        check_keep(normalize, ties)
        joined = join(job, keep, query.shape[-2], rows, backend)
        out = cast_output(joined.attend(value, dropout_p, backend), query)
    else:
        weights, indices, tied = select_weights(job, normalize, ties, backend)
        if dropout_p > 0:
            weights = nn.functional.dropout(weights, dropout_p)
        out = aggregate(weights, value, Edges(None, indices), indices.shape[:-1], backend)
        out = cast_output(out if tied is None else tied.attend(out, value, dropout_p), query)
    if rows is None:
        return out
    return out.new_zeros((*query.shape[:-1], out.shape[-1])).index_copy(-2, rows, out)


class SparseTopKAttention(nn.Module):
    """`topk_attention` as a module, called like `F.scaled_dot_product_attention`.

    A `score` module becomes a submodule, so that its parameters train and are saved.

    Args:
        k: The keys that each query attends to. The other arguments are those of `topk_attention`.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> attention = gk.SparseTopKAttention(k=8, score=gk.scores.GATv2(16))
        >>> x = torch.randn(100, 16)
        >>> attention(x, x, x, exclude_self=True).shape
        torch.Size([100, 16])
    """

    recall: float | None = None  # for a module pickled without it

    def __init__(
        self,
        k: int = 16,
        score: str | Score = "dot",
        normalize: str = "softmax",
        ties: str = "first",
        backend: str = "auto",
        *,
        recall: float | None = None,
    ) -> None:
        super().__init__()
        check_score(score)
        check_rule(normalize, ties)
        checks.check_choice("backend", backend, backends.NAMES)
        checks.check_recall(recall)
        self.recall = recall
        self.k = checks.check_count("k", k, 1)
        self.score, self.normalize, self.ties, self.backend = score, normalize, ties, backend

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """`[..., n, d_v]`. After `value`, it takes what follows `k` in `topk_attention`."""
        kwargs.setdefault("backend", self.backend)
        kwargs.setdefault("recall", self.recall)
        attend = partial(topk_attention, score=self.score, normalize=self.normalize, ties=self.ties)
        return attend(query, key, value, self.k, *args, **kwargs)

    def reset_parameters(self) -> None:
        if isinstance(self.score, Score):
            self.score.reset_parameters()

    def extra_repr(self) -> str:
        score = f", score={self.score!r}" if isinstance(self.score, str) else ""
        recall = "" if self.recall is None else f", recall={self.recall}"
        return f"k={self.k}{score}, normalize={self.normalize!r}{recall}"
