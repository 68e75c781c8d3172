"""The CUDA C++ back end: a whole step on small graphs, and the one-pass screen.

Triton prepares the screen's operands, and serves every other case. Each dict names the fields of a
job in `csrc/cuda/api.h`.
"""

from collections.abc import Callable
from typing import Any

import _gsl_kernels_cuda as native
import torch
from torch import Tensor

from . import triton
from .contracts import Attended, GradientJob, Selected, Selection, heads, mean_span
from .dtypes import cast
from .triton import edge_pairs, edge_sum, farthest_points, key_spans, sparse_products, sweep
from .triton.job import Job
from .triton.operands import EXTRA, bytes_per_slot, prepare_keys, prepare_queries
from .triton.routes import route_of
from .triton.screen import can_screen
from .triton.spans import with_spans
from .triton.tuning import tuning_for

# These are Triton's, unchanged.
__all__ = ["edge_pairs", "edge_sum", "farthest_points", "key_spans", "sparse_products", "sweep"]

# The kernels refuse a job that breaks these limits.
MAX_KEPT = 64
MAX_SCREENED_FEATURES = 128
MAX_SUMMED_FEATURES = 256
_BLOCK_ROWS = 128

_NO_OPERANDS = {
    **dict.fromkeys(("padded", "key_rows", "width", "extras", "start", "splits"), 0),
    **dict.fromkeys(("half_keys", "key_extras", "half_queries", "query_extras", "partial")),
}


def describe() -> str:
    found = "" if torch.cuda.is_available() else " (no GPU found)"
    return f"CUDA C++ for {native.architectures}{found}"


def runs_on_host() -> bool:
    return native.emulated and triton.runs_on_host()


def _stream(device: torch.device) -> dict[str, int]:
    if device.index is None:  # the emulator's
        return {"device": 0, "handle": 0}
    return {"device": device.index, "handle": torch.cuda.current_stream(device).cuda_stream}


def _run(kernel: Callable[[Any], None], device: torch.device, fields: dict[str, Any]) -> None:
    if device.index is None or device.index == torch.cuda.current_device():
        return kernel(fields)
    with torch.cuda.device(device):  # which restores the current device after the kernel sets it
        return kernel(fields)


def _graphs(ptr: Tensor | None) -> dict[str, Any]:
    if ptr is None:
        return {"ptr": None, "graphs": 0}
    return {"ptr": cast(ptr, torch.int64).contiguous(), "graphs": ptr.shape[0] - 1}


def _select_fields(job: Job) -> dict[str, Any]:
    """Those of a `SelectJob` that both routes fill alike. Most are named as Triton's."""
    sizes = ("s", "m", "d", "k", "group", "exclude_self", "scale", "slope")
    arrays = ("query", "key", "query_bias", "key_bias", "row_scale", "spans", "indices", "weights")
    return {
        **{name: job.args[name] for name in sizes},
        **{name: getattr(job.tensors, name) for name in arrays},
        "stream": _stream(job.device),
        "dtype": job.tensors.query.dtype,
        "pair": job.selection.pair,
        "values": job.tensors.scores,
    }


def attend(selection: Selection, value: Tensor | None, dtype: torch.dtype | None) -> Attended:
    query = selection.query
    if selection.mask is None and selection.k <= MAX_KEPT and can_screen(selection):
        if mean_span(selection) <= tuning_for(query.device).small_keys:
            alike = value is not None and value.dtype == dtype == query.dtype
            return _step_in_one_launch(Job(selection, value if alike else None, dtype))
        if query.shape[-1] <= MAX_SCREENED_FEATURES and route_of(selection) == "screen":
            return _screen_in_one_pass(Job(with_spans(selection)))
    return triton.attend(selection, value, dtype)


def select(selection: Selection) -> Selected:
    return attend(selection, None, None)[1:]


def _step_in_one_launch(job: Job) -> Attended:
    fields = {
        "select": {**_select_fields(job), **_NO_OPERANDS, "slots": job.heads * job.s},
        **_graphs(job.selection.ptr),
        **{name: job.args[name] for name in ("value_d", "value_group")},
        **{"value": job.tensors.value, "out": job.tensors.out},
    }
    _run(native.attend, job.device, fields)
    return job.results()


def _screen_in_one_pass(job: Job) -> Attended:
    job.tile_by(_BLOCK_ROWS)
    splits = job.splits(_BLOCK_ROWS)
    size = job.chunk_size(8 * splits * job.k + bytes_per_slot(job))
    operands = prepare_keys(job, size)
    fields = _select_fields(job) | {
        **{name: job.args[name] for name in ("padded", "key_rows", "width")},
        "extras": EXTRA.value,
        "splits": splits,
        "half_keys": operands.keys,
        "key_extras": operands.key_extras,
        "half_queries": operands.queries,
        "query_extras": operands.query_extras,
        "partial": job.scratch(torch.int64, size, splits, job.k) if splits > 1 else None,
    }
    for chunk in job.chunks(size):
        prepare_queries(job, chunk)
        _run(native.screen, job.device, fields | {"start": chunk.start, "slots": len(chunk)})
    return job.results()


def _is_small_step(job: GradientJob) -> bool:
    """True for attention in one dtype, if each key has few queries' lists to look through."""
    query, key, value, grad_out = job.query, job.key, job.value, job.grad_out
    if value is None or grad_out is None or not job.grad_values is job.grad_weights is None:
        return False
    alike = query.dtype == value.dtype == grad_out.dtype != torch.float64
    fits = max(key.shape[-1], value.shape[-1]) <= MAX_SUMMED_FEATURES and heads(key) == heads(value)
    rows = query.shape[-2] // (1 if job.ptr is None else max(job.ptr.shape[0] - 1, 1))
    few = rows * heads(query) // heads(key) <= tuning_for(query.device).small_keys
    return alike and fits and few and job.indices.shape[-1] <= MAX_KEPT


def select_gradients(job: GradientJob) -> tuple[Tensor, Tensor]:
    if not _is_small_step(job):
        return triton.select_gradients(job)
    query, key, (*_, s, k) = job.query, job.key, job.indices.shape
    grad_query, joint = query.new_empty(query.shape), query.new_empty(job.joint_like()[0])
    names = "query", "key", "value", "grad_out", "indices", "weights"
    arrays = {name: getattr(job, name).contiguous() for name in names}
    fields = {
        **{"stream": _stream(query.device), "dtype": query.dtype, "pair": job.pair},
        **{"heads": heads(query), "group": heads(query) // heads(key), "s": s, "k": k},
        **{"m": key.shape[-2], "d": key.shape[-1], "value_d": arrays["value"].shape[-1]},
        **{"scale": job.scale, "grad_query": grad_query, "joint": joint},
        **_graphs(job.ptr),
        **arrays,
    }
    _run(native.gradients, query.device, fields)
    return grad_query, joint
