"""From the arguments that users pass to one job for a back end, checking them on the way."""

import sys
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends.contracts import Selection
from ..backends.dtypes import accumulator, cast
from . import checks
from .checks import FLOATS, INTEGERS
from .indices import checked_index, key_spans
from .registration import has_values
from .score import Lowered, Score, lower_score, lower_sparse_score
from .sparse import check_sparse, is_sparse


class Scope(NamedTuple):
    """The arguments that say which queries are scored, and against which keys."""

    attn_mask: Tensor | None = None
    is_causal: bool = False
    batch: Tensor | None = None
    key_batch: Tensor | None = None
    ptr: Tensor | None = None
    key_ptr: Tensor | None = None
    rows: Tensor | None = None
    exclude_self: bool = False
    causal_offset: int = 0
    """Under `is_causal`, query i sees the keys up to i + `causal_offset`."""
    exclude_group: tuple[Tensor, Tensor] | None = None


class Plan(NamedTuple):
    job: Selection
    rows: Tensor | None
    """The scored rows, in the job's order."""
    order: Tensor | None
    """If they were sorted, their positions in the caller's `rows`."""


def align_heads(named: dict[str, Tensor], grouped: bool = False) -> list[Tensor]:
    """Broadcasts the leading dimensions of the query, which is first, and the other tensors.

    Those keep their last leading dimensions where neighbouring query heads share them.
    """
    query, *others = named.values()
    lead = [*query.shape][:-2]  # slicing a torch.Size is several times slower
    for x in others:
        if [*x.shape][:-2] != lead:
            break
    else:
        return [query, *others]
    if any(map(is_sparse, named.values())):
        raise ValueError("value must be a matrix beside sparse features")
    leads = [list(x.shape[:-2]) for x in named.values()]
    if grouped and query.dim() > 2:
        for name, own in zip(named, leads, strict=True):
            if own and own[-1] != leads[0][-1] and (own[-1] == 0 or leads[0][-1] % own[-1]):
                raise ValueError(
                    f"{name} must have a number of heads that divides the {leads[0][-1]} of "
                    f"query under enable_gqa, got {own[-1]}"
                )
            own[-1:] = leads[0][-1:]
    rank = max(len(own) for own in leads)
    lead = [1] * rank
    for own in leads:
        for i in range(-len(own), 0):
            if own[i] != 1 and lead[i] != 1 and own[i] != lead[i]:
                shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in named.items())
                raise ValueError(f"the leading dimensions must broadcast, got {shapes}")
            lead[i] = lead[i] if own[i] == 1 else own[i]
    aligned = [query.expand(*lead, -1, -1)]
    for x in others:
        own = [1] * (rank + 2 - x.dim()) + list(x.shape[:-2])
        last = max([0] + [i for i in range(rank) if own[i] != 1])
        aligned.append(x.expand(*lead[:last], *own[last:], -1, -1))
    return aligned


def check_operands(query: Tensor, key: Tensor, allow_sparse: bool) -> None:
    checks.check_features("query", query, None, allow_sparse)
    if key is not query:
        checks.check_features("key", key, query, allow_sparse)
    if query.layout != torch.strided or key.layout != torch.strided:
        check_sparse("query", query)
        check_sparse("key", key)
    *_, m, d = key.shape
    if key is not query and d != query.shape[-1]:
        raise ValueError(f"key must have the {query.shape[-1]} features of query, got {d}")
    checks.check_key_count(m)


def align_operands(query: Tensor, key: Tensor, allow_sparse: bool = True) -> list[Tensor]:
    """`check_operands`, then `align_heads`."""
    check_operands(query, key, allow_sparse)
    return [query, key] if key is query else align_heads({"query": query, "key": key})


def _check_side(
    prefix: str, batch: Tensor | None, ptr: Tensor | None, rows: int, device: torch.device
) -> None:
    if batch is not None and ptr is not None:
        raise ValueError(f"give {prefix}batch or {prefix}ptr, not both")
    if batch is not None:
        checks.check_vector(f"{prefix}batch", batch, INTEGERS, device, rows)
    if ptr is not None:
        checks.check_vector(f"{prefix}ptr", ptr, INTEGERS, device)
        if ptr.shape[0] == 0:
            raise ValueError(f"{prefix}ptr must start with 0, but is empty")


def lower_spans(
    query: Tensor, m: int, scope: Scope, rows: Tensor | None, backend: str = "auto"
) -> Tensor | None:
    """Each query's range of keys, or None if every row sees every key."""
    n, batch, ptr = query.shape[-2], scope.batch, scope.ptr
    key_batch, key_ptr = scope.key_batch, scope.key_ptr
    if batch is None and ptr is None:
        if key_batch is not None or key_ptr is not None:
            raise ValueError("key_batch and key_ptr need batch or ptr for the queries")
        if rows is None and not scope.is_causal:
            return None
    else:
        _check_side("", batch, ptr, n, query.device)
        if key_batch is not None or key_ptr is not None:
            _check_side("key_", key_batch, key_ptr, m, query.device)
        elif n != m:
            raise ValueError(f"key_batch or key_ptr is needed for {n} queries against {m} keys")
        else:
            key_batch, key_ptr = batch, ptr
        if ptr is not None and key_ptr is not None and ptr.shape != key_ptr.shape:
            raise ValueError(
                f"key_ptr must have the {ptr.shape[0]} entries of ptr, got {key_ptr.shape[0]}"
            )
    like = torch.empty(0, device=query.device)
    graphs = batch, ptr, key_batch, key_ptr
    return key_spans(like, n, m, rows, *graphs, scope.is_causal, scope.causal_offset, backend)


def _has_only_ptr(scope: Scope) -> bool:
    """True if one `ptr` for both sides is all that limits the queries' ranges."""
    mask, is_causal, batch, key_batch, ptr, key_ptr, rows, *_ = scope
    alone = batch is None and key_batch is None and key_ptr is None and rows is None
    return ptr is not None and alone and is_causal is False and type(mask) in (Tensor, type(None))


def _lower_scale(
    scale: float | Tensor | None, query: Tensor, rows: Tensor | None
) -> tuple[float, Tensor | None]:
    if scale is None:
        return 1.0, None
    if isinstance(scale, Tensor):
        checks.check_tensor("scale", scale, FLOATS, query.device if scale.dim() else None)
        checks.check_broadcast("scale", scale, (*query.shape[:-1], 1))
        scale = scale.to(query.device, accumulator(query.dtype))
        scale = scale.expand(*query.shape[:-1], 1).squeeze(-1)
        return 1.0, scale if rows is None else scale.index_select(-1, rows)
    checks.check_number("scale", scale)
    if not 0 < scale < inf:
        raise ValueError(f"scale must be positive and finite, got {scale}")
    return float(scale), None


def causal_bias_offset(name: str, mask: Any, n: int, m: int) -> int | None:
    """If `mask` is one of torch's causal biases: o such that query i sees the keys up to i + o.

    Those are tensors whose memory is only a placeholder. Any other subclass that redefines torch's
    functions may be one too, so it is refused. A mask whose values count gives None.
    """
    if type(mask) in (Tensor, torch.nn.Parameter) or not isinstance(mask, Tensor):
        return None
    biases = sys.modules.get("torch.nn.attention.bias")  # slow to import, and loaded if in use
    if biases is not None and isinstance(mask, biases.CausalBias):
        if not hasattr(mask, "variant"):
            raise TypeError(f"{name} was computed from a CausalBias, which holds no values")
        sizes = mask.seq_len_q, mask.seq_len_kv
        if mask.variant == biases.CausalVariant.UPPER_LEFT or sizes[0] == sizes[1]:
            return 0
        if sizes[0] != n or sizes[1] != m:
            raise ValueError(f"{name} must be a causal bias of size {(n, m)}, got {sizes}")
        return m - n
    handler = getattr(type(mask).__torch_function__, "__qualname__", "")
    redefines = handler.endswith(".__torch_function__") and not handler.startswith("Tensor.")
    if redefines and type(mask).__torch_dispatch__ is Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(mask).__name__}, whose meaning may not be in its values: if it is, "
            f"pass {name}.as_subclass(torch.Tensor)"
        )
    return None


def _lower_causal_bias(scope: Scope, n: int, m: int) -> Scope:
    offset = causal_bias_offset("attn_mask", scope.attn_mask, n, m)
    if offset is None:
        return scope
    offset = min(offset, 0) if scope.is_causal else offset
    return scope._replace(attn_mask=None, is_causal=True, causal_offset=offset)


def _lower_mask(mask: Tensor, query: Tensor, m: int) -> Tensor:
    checks.check_tensor("attn_mask", mask, (torch.bool, *FLOATS), query.device)
    checks.check_broadcast("attn_mask", mask, (*query.shape[:-1], m))
    return mask if mask.dim() >= 2 else mask.reshape(1, mask.numel())


def check_self(n: int, m: int) -> None:
    """For `exclude_self`, which takes query i to be key i."""
    if n != m:
        raise ValueError(
            f"exclude_self needs as many queries as keys, got {n} and {m}. If the queries are some "
            "of the keys, pass all the keys as query, with rows=; or give each row an id, with "
            "exclude_group=(query_ids, key_ids)"
        )


def _lower_groups(ids: Any, n: int, m: int, rows: Tensor | None, device: torch.device) -> Tensor:
    """A job's `groups`. Ids beyond int32 become their first places among the keys' ids, or -1."""
    if not isinstance(ids, (tuple, list)) or len(ids) != 2:
        raise TypeError("exclude_group must be a pair: the ids of the queries, and of the keys")
    for i, size in enumerate((n, m)):
        checks.check_vector(
            f"exclude_group[{i}]", ids[i], (*INTEGERS, torch.uint8, torch.bool), device, size
        )
    query_ids, key_ids = (x.long() for x in ids)
    both = torch.cat((query_ids if rows is None else query_ids.index_select(0, rows), key_ids))
    if both.is_cpu and has_values(both) and torch.equal(narrow := both.int(), both):
        return narrow
    known = key_ids.sort().values
    places = torch.searchsorted(known, both)
    found = torch.nn.functional.pad(known, (0, 1)).index_select(0, places) == both
    return places.where(found, -1).int()


def checked_keys(job: Selection, name: str, keys: Tensor, width: str) -> Tensor:
    """An int64 copy of some keys, or -1, for each of the job's queries. `width` is for messages."""
    checks.check_tensor(name, keys, INTEGERS, job.query.device)
    if keys.shape[:-1] != job.query.shape[:-1]:
        wanted = ", ".join(str(size) for size in job.query.shape[:-1])
        raise ValueError(f"{name} must have shape [{wanted}, {width}], got {list(keys.shape)}")
    return checked_index(keys, name, -1, job.key.shape[-2], False)


def with_recall(planned: Plan, recall: float | None, start: Tensor | None = None) -> Selection:
    """The plan's job, for which a share `recall` of the best keys will do."""
    job, _, order = planned
    if recall is None and start is None:
        return job
    if start is not None:
        start = checked_keys(job, "start", start, "any")
        start = start if order is None else start.index_select(-2, order)
    return job._replace(recall=checks.check_recall(recall), start=start)


def is_usual(
    query: Tensor, key: Tensor, k: Any, score: Any, scale: Any, scope: Scope, backend: Any
) -> bool:
    """True for valid arguments with nothing to lower. Most of a tiny call's time is Python's."""
    mask, is_causal, batch, key_batch, ptr, key_ptr, rows, exclude_self, _, groups = scope
    return (
        mask is None
        and groups is None
        and batch is None
        and key_batch is None
        and ptr is None
        and key_ptr is None
        and rows is None
        and is_causal is False
        and type(exclude_self) is bool
        and type(k) is int
        and k > 0
        and type(score) is str
        and score in ("dot", "l2")
        and type(backend) is str
        and backend in backends.NAMES
        and (scale is None or (type(scale) is float and 0 < scale < inf))
        and query.layout == torch.strided
        and (key is query or (key.layout == torch.strided and key.dtype == query.dtype))
    )


def plan(
    query: Tensor,
    key: Tensor,
    k: int,
    score: str | Score,
    scale: float | Tensor | None,
    scope: Scope,
    backend: str,
    softmax: bool = False,
    attends: bool = False,
) -> Plan:
    """The job for operands that have passed `check_operands` and `align_heads`.

    `attends` says that it is for `run_attention`, whose kernels can read a `ptr` themselves.
    """
    if scope.exclude_self is True:
        check_self(query.shape[-2], key.shape[-2])
    ptr = None
    if attends and _has_only_ptr(scope) and query.shape[-2] == key.shape[-2]:
        ptr, scope = scope.ptr, Scope(scope.attn_mask, exclude_self=scope.exclude_self)
        _check_side("", None, ptr, 0, query.device)
    if is_usual(query, key, k, score, scale, scope, backend):
        job = Selection(
            *(score, query, key, None, None, None, None, None, None),  # type: ignore[arg-type]
            *(1.0 if scale is None else scale, 1.0, scope.exclude_self, k, softmax),  # type: ignore[arg-type]
            ptr=ptr,
        )
        return Plan(job, None, None)
    k = checks.check_count("k", k, 1)
    checks.check_choice("backend", backend, backends.NAMES)
    checks.check_flag("is_causal", scope.is_causal)
    checks.check_flag("exclude_self", scope.exclude_self)
    rows, order, n, m = scope.rows, None, query.shape[-2], key.shape[-2]
    if scope.attn_mask is not None:
        scope = _lower_causal_bias(scope, query.shape[-2], m)
    if rows is not None:
        checks.check_vector("rows", rows, INTEGERS, query.device)
        rows = checked_index(rows, "rows", 0, query.shape[-2], True)
        if scope.is_causal or scope.batch is not None or scope.ptr is not None:
            rows, order = rows.sort()  # queries that share a tile should share their keys
    spans = lower_spans(query, m, scope, rows, backend)
    mask = None if scope.attn_mask is None else _lower_mask(scope.attn_mask, query, m)
    ids = scope.exclude_group
    groups = None if ids is None else _lower_groups(ids, n, m, rows, query.device)
    scale, row_scale = _lower_scale(scale, query, rows)
    if key.dtype != query.dtype:  # under autocast
        query, key = cast(query, torch.float32), cast(key, torch.float32)
    sparse = None
    if query.layout != torch.strided or key.layout != torch.strided:
        sparse = lower_sparse_score(score, query, key, rows)
        lowered = Lowered("none", sparse[0].featureless(), sparse[1].featureless())
    else:
        lowered = lower_score(score, query if rows is None else query.index_select(-2, rows), key)
    slope = 1.0 if isinstance(score, str) else score.slope
    job = Selection(
        *lowered,
        row_scale,
        mask,
        spans,
        scale,
        slope,
        scope.exclude_self,
        k,
        softmax,
        sparse,
        ptr=ptr,
        groups=groups,
    )
    return Plan(job, rows, order)
