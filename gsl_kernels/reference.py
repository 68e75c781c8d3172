"""The ops as plain dense formulas in float64, to test against. Memory is O(n·m·d)."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from .backends.weights import activate
from .primitives.unit_rows import unit_rows_formula
from .scores import Score


def score_matrix(query: Tensor, key: Tensor, score: str | Score = "dot") -> Tensor:
    """`[..., n, m]`: the scores of `[..., n, d]` and `[..., m, d]`, before scale and activation.

    Examples:
        >>> import torch
        >>> from gsl_kernels import reference
        >>> reference.score_matrix(torch.ones(1, 1), torch.tensor([[2.0], [4.0]]), "l2").tolist()
        [[-1.0, -9.0]]
    """
    q, k = query.double().contiguous().unsqueeze(-2), key.double().contiguous().unsqueeze(-3)
    if isinstance(score, Score):
        return score.dense(q, k)
    if score == "l2":
        return -(q - k).square().sum(-1)
    if score == "cosine":
        q, k = unit_rows_formula(q), unit_rows_formula(k)
    return (q * k).sum(-1)


def logits(
    query: Tensor,
    key: Tensor,
    score: str | Score = "dot",
    scale: float | Tensor | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    batch: Tensor | None = None,
    key_batch: Tensor | None = None,
    rows: Tensor | None = None,
    exclude_self: bool = False,
    exclude_group: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The scaled and masked scores before activation, and which pairs are eligible.

    Each is `[..., n, m]`, or `[..., s, m]` with `rows`. The arguments are those of `gk.topk`.

    Examples:
        >>> import torch
        >>> from gsl_kernels import reference
        >>> reference.logits(torch.eye(2), torch.eye(2), is_causal=True)[1].tolist()
        [[True, False], [True, True]]
    """
    z = score_matrix(query.to_dense(), key.to_dense(), score) * (1 if scale is None else scale)
    i, j = (torch.arange(size, device=z.device) for size in z.shape[-2:])
    eligible = torch.ones_like(z, dtype=torch.bool)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        eligible &= attn_mask
    elif attn_mask is not None:
        eligible &= attn_mask != -inf
        z = z + attn_mask.masked_fill(attn_mask == -inf, 0)
    if is_causal:
        eligible &= j <= i[:, None]
    if exclude_self:
        eligible &= j != i[:, None]
    if exclude_group is not None:
        eligible &= exclude_group[0][:, None] != exclude_group[1]
    if batch is not None:
        eligible &= batch[:, None] == (batch if key_batch is None else key_batch)
    return (z, eligible) if rows is None else (z[..., rows, :], eligible[..., rows, :])


def topk(
    query: Tensor, key: Tensor, k: int, score: str | Score = "dot", **options: Any
) -> tuple[Tensor, Tensor]:
    """The values and indices of `gk.topk`, each `[..., n, k]`. `options` are those of `logits`.

    Examples:
        >>> import torch
        >>> from gsl_kernels import reference
        >>> reference.topk(torch.eye(3), torch.eye(3), 1)[1].tolist()
        [[0], [1], [2]]
    """
    z, eligible = logits(query, key, score, **options)
    order = z.argsort(dim=-1, descending=True, stable=True)
    order = order.gather(-1, (~eligible).gather(-1, order).argsort(dim=-1, stable=True))[..., :k]
    padding = ~eligible.gather(-1, order)
    values = activate(z.gather(-1, order), score.slope if isinstance(score, Score) else 1)
    return values.masked_fill(padding, -inf), order.masked_fill(padding, -1)


def threshold_graph(
    query: Tensor, key: Tensor, eps: float | Tensor, score: str | Score = "cosine", **options: Any
) -> Tensor:
    """The `[n, m]` matrix of `gk.threshold_graph`. `options` are those of `logits`.

    Examples:
        >>> import torch
        >>> from gsl_kernels import reference
        >>> reference.threshold_graph(torch.eye(2), torch.eye(2), 0.5).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    z, eligible = logits(query, key, score, **options)
    z = activate(z, score.slope if isinstance(score, Score) else 1)
    eps = eps[:, None] if isinstance(eps, Tensor) and eps.dim() == 1 else eps
    matrix = torch.where(eligible & ~(z <= eps), z, 0)
    return torch.block_diag(*matrix.flatten(0, -3)) if matrix.dim() > 2 else matrix


def _sparsemax(z: Tensor) -> Tensor:
    """The level is the largest of (sum of the r best - 1) / r."""
    ranks = torch.arange(1, z.shape[-1] + 1, device=z.device)
    levels = (z.sort(descending=True).values.cumsum(-1) - 1) / ranks
    return (z - levels.amax(-1, keepdim=True)).relu()


def topk_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    k: int,
    score: str | Score = "dot",
    normalize: str = "softmax",
    enable_gqa: bool = False,
    ties: str = "first",
    **options: Any,
) -> Tensor:
    """The `[..., n, d_v]` output of `gk.topk_attention`. `options` are those of `logits`.

    Examples:
        >>> import torch
        >>> from gsl_kernels import reference
        >>> reference.topk_attention(torch.eye(2), torch.eye(2), torch.ones(2, 1), 1).tolist()
        [[1.0], [1.0]]
    """
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if score == "dot" and options.get("scale") is None:
        options["scale"] = max(query.shape[-1], 1) ** -0.5
    values, indices = topk(query, key, k if ties == "first" else key.shape[-2], score, **options)
    if ties == "all" and k < key.shape[-2]:
        ranks = logits(query, key, score, **options)[0].gather(-1, indices.clamp_min(0))
        beaten = ranks < ranks[..., k - 1 : k]
        beaten[..., :k] = False
        values, indices = values.masked_fill(beaten, -inf), indices.masked_fill(beaten, -1)
    empty = (indices < 0).all(-1, keepdim=True)
    weights = values.masked_fill(empty, 0)
    if weights.shape[-1]:
        weights = weights.softmax(-1) if normalize == "softmax" else _sparsemax(weights)
    matrix = weights.new_zeros((*weights.shape[:-1], key.shape[-2]))
    out = matrix.scatter_add(-1, indices.clamp_min(0), weights * (indices >= 0)) @ value.double()
    if options.get("rows") is None:
        return out
    full = out.new_zeros((*out.shape[:-2], query.shape[-2], out.shape[-1]))
    return full.index_copy(-2, options["rows"], out)
