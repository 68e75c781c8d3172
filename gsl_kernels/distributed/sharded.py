"""The public sharded ops: their checks, and what happens between the trips round the ring."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends.contracts import Selection
from ..backends.dtypes import cast
from ..backends.weights import final_scores, softmax, sparsemax
from ..ops.attention import align_attention, attention_scale, cast_output
from ..ops.ties import check_rule
from ..ops.topk import TopK
from ..primitives import checks
from ..primitives.indices import check_batch
from ..primitives.lowering import Scope, align_operands, plan
from ..scores import Score
from .agreement import Call, agree
from .functions import RingAggregate, RingSelect, Search
from .ring import Ring

_NUMBERS = ("queries", "keys", "first batch", "last batch", "first key_batch", "last key_batch")
"""What the ranks tell each other of a top-k: their counts of rows and ranges of graph ids."""


def _graph_ids(call: Call, name: str, batch: Tensor | None, x: Tensor) -> Tensor | None:
    if batch is None:
        return None
    checks.check_vector(name, batch, checks.INTEGERS, x.device, x.shape[-2])
    check_batch(name, batch)
    if len(batch):
        call.numbers[f"first {name}"], call.numbers[f"last {name}"] = batch[[0, -1]].tolist()
    return batch.long().contiguous()


def _plan(
    call: Call,
    query: Tensor,
    key: Tensor,
    k: int,
    score: str | Score,
    scale: float | Tensor | None,
    scope: Scope,
    backend: str,
) -> tuple[Selection, Scope]:
    """Checks this rank's part of a top-k, and describes it in `call`."""
    checks.check_flag("is_causal", scope.is_causal)
    checks.check_flag("exclude_self", scope.exclude_self)
    job = plan(query, key, k, score, scale, Scope(), backend).job
    job = job._replace(exclude_self=scope.exclude_self)
    if job.row_scale is not None and bool((job.row_scale <= 0).any()):
        raise ValueError("scale must be positive")
    if scope.batch is None and scope.key_batch is not None:
        raise ValueError("key_batch needs batch for the queries")
    batch = _graph_ids(call, "batch", scope.batch, query)
    key_batch = batch if scope.key_batch is None else scope.key_batch
    scope = scope._replace(batch=batch, key_batch=_graph_ids(call, "key_batch", key_batch, key))
    trained = [x is not None and x.requires_grad for x in (job.weight, job.key_bias)]
    call.numbers.update(queries=query.shape[-2], keys=key.shape[-2])
    call.arguments.update(query=query, key=key, k=job.k, score=score, batch=batch is not None)
    call.arguments.update(trained=trained, is_causal=scope.is_causal, exclude_self=job.exclude_self)
    return job, scope


def _search(
    call: Call, job: Selection, scope: Scope, group: Any, backend: str
) -> tuple[Tensor, Tensor, Ring]:
    """Runs a top-k on which the ranks have agreed: scores, global indices, and the ring of keys."""
    for name in ("batch", "key_batch"):
        ends = zip(call.gathered[f"first {name}"], call.gathered[f"last {name}"], strict=True)
        if any(a > b for a, b in pairwise(i for pair in ends for i in pair if i >= 0)):
            raise ValueError(f"{name} must hold global graph ids, sorted across the ranks too")
    counts = sum(call.gathered["queries"]), sum(call.gathered["keys"])
    if job.exclude_self and counts[0] != counts[1]:
        raise ValueError(f"exclude_self needs as many queries as keys over all ranks, got {counts}")
    ring = Ring(group, call.gathered["keys"])
    # The blocks' lists merge on unscaled scores: once scaled or activated, distinct ones could tie.
    k = min(job.k, ring.starts[-1])
    unscaled = job._replace(query_bias=None, row_scale=None, scale=1.0, slope=1.0, k=k)
    search = Search(ring, unscaled, sum(call.gathered["queries"][: ring.rank]), scope, backend)
    scores, indices = RingSelect.apply(search, job.query, job.key, job.weight, job.key_bias)
    return final_scores(job, scores, indices < 0), indices, ring


def topk(
    query: Tensor,
    key: Tensor,
    k: int,
    score: str | Score = "dot",
    scale: float | Tensor | None = None,
    *,
    is_causal: bool = False,
    batch: Tensor | None = None,
    key_batch: Tensor | None = None,
    exclude_self: bool = False,
    group: Any = None,
    backend: str = "auto",
) -> TopK:
    """This rank's rows of `gk.topk` over the rows of all ranks. Indices are global.

    Self, causality and ties go by global row, and `batch` holds global graph ids. The gradient of
    a key reaches the rank that owns it; that of a score's parameters or of `scale` is this rank's
    part of a sum over the ranks. Arguments not listed here are those of `gk.topk`.

    Args:
        query: `[..., n_r, d]`, this rank's queries.
        key: `[..., m_r, d]`, this rank's keys.
        group: The process group; all ranks by default.

    Returns:
        A `TopK` of `[..., n_r, min(k, m)]` scores and indices, where m counts all ranks' keys.

    Examples:
        >>> import torch, torch.distributed as dist, gsl_kernels as gk
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> x = torch.randn(100, 16)  # this rank's rows
        >>> gk.distributed.topk(x, x, 8, "cosine", exclude_self=True).indices.shape
        torch.Size([100, 8])
        >>> dist.destroy_process_group()
    """
    scope = Scope(is_causal=is_causal, batch=batch, key_batch=key_batch, exclude_self=exclude_self)
    with agree(group, query, *_NUMBERS) as call:
        query, key = align_operands(query, key, allow_sparse=False)
        job, scope = _plan(call, query, key, k, score, scale, scope, backend)
    values, indices, ring = _search(call, job, scope, group, backend)
    return TopK(values, indices, None, (query.shape[-2], ring.starts[-1]), backend)


def topk_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    k: int,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
    score: str | Score = "dot",
    normalize: str = "softmax",
    batch: Tensor | None = None,
    key_batch: Tensor | None = None,
    exclude_self: bool = False,
    group: Any = None,
    backend: str = "auto",
) -> Tensor:
    """This rank's rows of `gk.topk_attention` over the rows of all ranks.

    Arguments not listed here are those of `gk.topk_attention`, sharded as in `topk`.

    Args:
        query: `[..., n_r, d]`, this rank's queries.
        key: `[..., m_r, d]`, this rank's keys.
        value: `[..., m_r, d_v]`, their values.
        group: The process group; all ranks by default.

    Returns:
        `[..., n_r, d_v]`.

    Examples:
        >>> import torch, torch.distributed as dist, gsl_kernels as gk
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> x = torch.randn(100, 16)  # this rank's rows
        >>> gk.distributed.topk_attention(x, x, x, 8, is_causal=True).shape
        torch.Size([100, 16])
        >>> dist.destroy_process_group()
    """
    scope = Scope(is_causal=is_causal, batch=batch, key_batch=key_batch, exclude_self=exclude_self)
    with agree(group, query, *_NUMBERS) as call:
        check_rule(normalize, "first")
        query, key, value = align_attention(query, key, value, dropout_p, enable_gqa, sparse=False)
        scale = attention_scale(scale, score, query)
        job, scope = _plan(call, query, key, k, score, scale, scope, backend)
        call.arguments.update(value=value)
    scores, indices, ring = _search(call, job, scope, group, backend)
    weights = softmax(scores) if normalize == "softmax" else sparsemax(scores)
    weights = torch.nn.functional.dropout(weights, dropout_p)
    return cast_output(RingAggregate.apply(ring, weights, indices, value, backend), query)


def aggregate(
    weights: Tensor, indices: Tensor, value: Tensor, *, group: Any = None, backend: str = "auto"
) -> Tensor:
    """`out[i] = Σ_j weights[i, j]·value[indices[i, j]]`: a graph convolution on `topk`'s graph.

    Args:
        weights: `[..., n_r, k]`, for this rank's queries.
        indices: Their global neighbours, in the same shape; -1 is skipped.
        value: `[..., m_r, d]`, this rank's rows, with the leading dimensions of `weights`.
        group: The process group; all ranks by default.
        backend: "auto", or a name from `available_backends()`.

    Returns:
        `[..., n_r, d]`.

    Examples:
        >>> import torch, torch.distributed as dist, gsl_kernels as gk
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> x = torch.randn(100, 16)  # this rank's rows
        >>> top = gk.distributed.topk(x, x, 8)
        >>> gk.distributed.aggregate(top.values.softmax(-1), top.indices, x).shape
        torch.Size([100, 16])
        >>> dist.destroy_process_group()
    """
    with agree(group, value, "rows", "highest") as call:
        checks.check_features("value", value)
        checks.check_features("weights", weights)
        checks.check_tensor("weights", weights, checks.FLOATS, value.device)
        checks.check_tensor("indices", indices, checks.INTEGERS, value.device)
        checks.check_choice("backend", backend, backends.NAMES)
        if indices.shape != weights.shape or value.shape[:-2] != weights.shape[:-2]:
            shapes = ", ".join(str(list(x.shape)) for x in (weights, indices, value))
            raise ValueError(
                "weights, indices and value must have the shapes [..., n, k], [..., n, k] and "
                f"[..., m, d], got {shapes}"
            )
        low, high = map(int, indices.aminmax()) if indices.numel() else (-1, -1)
        if low < -1:
            raise IndexError(f"indices must hold global rows or -1, got {low}")
        call.numbers.update(rows=value.shape[-2], highest=high)
        call.arguments.update(weights=weights, value=value)
    sizes, highest = call.gathered["rows"], max(call.gathered["highest"])
    if highest >= sum(sizes):
        raise IndexError(f"indices must be below the {sum(sizes)} rows of value, got {highest}")
    out = RingAggregate.apply(Ring(group, sizes), weights, indices.long(), value, backend)
    return cast(out, value.dtype)
