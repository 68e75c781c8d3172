"""Attend: select, then sum the kept values under their softmax. A GPU does both in one kernel."""

from typing import Any

import torch
from torch import Tensor

from ..backends import cells, resolve
from ..backends.contracts import Edges, EdgeSumJob, Selection
from ..backends.dtypes import cast
from .edges import aggregate, edge_pairs
from .indices import check_ptr, key_spans
from .registration import Gradients, Saves, is_bare_call, operator
from .select import PER_HEAD, checked_job, is_empty, like_select, select_job
from .select_gradient import composed_gradient, fused_gradient


def run_attention(
    job: Selection, value: Tensor, dtype: torch.dtype, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, `[..., s, d_v]` of `dtype`, and then the results of `run_selection`.

    The job's features are dense, and it asks for the softmax.
    """
    if is_bare_call((*job[1:9], value, job.ptr)):
        return _attend_job(job, value, dtype, backend)
    arguments: Any = (*job[:13], value, dtype, job.ptr, backend)
    return attend(*arguments)


def attention_output(job: Selection, value: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
    """The first result of `run_attention`. With no gradient to serve, the CPU stores no edges."""
    if is_bare_call((*job[1:9], value)) and value.is_cpu and job.ptr is None:
        kernels: Any = resolve(backend, value.device)
        # Keys and values may broadcast differently, and `edge_sum` rounds one feature its own way.
        (*rows, width), (*key_rows, _) = value.shape, job.key.shape
        fits = rows == key_rows and width > 1 and not is_empty(job) and not cells.serves(job)
        if fits and hasattr(kernels, "attention_output"):
            return cast(kernels.attention_output(checked_job(job), value), dtype)
    return run_attention(job, value, dtype, backend)[0]


def _like_attend(*args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    value, dtype = args[13:15]
    values, indices, weights = like_select(*args[:13], True)
    out = value.new_empty((*values.shape[:-1], value.shape[-1]), dtype=dtype)
    return out, values, indices, weights


_SAVED: Saves = {
    "values": lambda call, output: None if call.slope == 1 else output[1],
    "indices": lambda call, output: output[2],
    "weights": lambda call, output: output[3],
}


def _gradient(call: Any, grad_out: Any, grad: Any, _: None, grad_weights: Any) -> Gradients:
    if found := fused_gradient(call, grad, grad_weights, grad_out):
        return found
    found, edges, backend = {}, Edges(None, call.indices), call.backend
    if grad_out is not None:
        grad_out = cast(grad_out, call.weights.dtype)
        if "value" in call.needs:
            rows = call.value.shape[:-1]
            found["value"] = aggregate(call.weights, grad_out, edges, rows, backend, True)
        if call.needs != {"value"}:
            own = edge_pairs("dot", grad_out, call.value, None, *edges, backend)
            grad_weights = own if grad_weights is None else grad_weights + own
    return found | composed_gradient(call, grad, grad_weights)


@operator(_like_attend, (*PER_HEAD, "value"), _gradient, _SAVED)
def attend(
    pair: str,
    query: Tensor,
    key: Tensor,
    weight: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    row_scale: Tensor | None,
    mask: Tensor | None,
    spans: Tensor | None,
    scale: float,
    slope: float,
    exclude_self: bool,
    k: int,
    value: Tensor,
    dtype: torch.dtype,
    ptr: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    job = Selection(
        *(pair, query, key, weight, query_bias, key_bias, row_scale, mask, spans),
        *(scale, slope, exclude_self, k, True),
        ptr=ptr,
    )
    return _attend_job(job, value, dtype, backend)


def _attend_job(
    job: Selection, value: Tensor, dtype: torch.dtype, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    kernels: Any = resolve(backend, value.device)
    ptr, empty = job.ptr, is_empty(job)
    if hasattr(kernels, "attend") and not empty:
        if ptr is not None and kernels.runs_on_host():
            check_ptr("ptr", ptr, value.shape[-2])
        out, values, indices, weights = kernels.attend(checked_job(job), value, dtype)
    else:
        if ptr is not None:
            n = value.shape[-2]
            spans = key_spans(ptr, n, n, None, None, ptr, None, ptr, False, 0, backend)
            job = job._replace(spans=spans, ptr=None)
        out, (values, indices, weights, _) = None, select_job(job, backend)
    if out is None:
        *shape, _ = indices.shape
        shape.append(value.shape[-1])
        sums = EdgeSumJob("copy", weights, value, None, Edges(None, indices), False, shape)
        out = weights.new_zeros(shape) if empty or not shape[-1] else kernels.edge_sum(sums)
    return cast(out, dtype), values, indices, weights
