"""Registered ops that check index values and lower them to a range of keys for each query.

On a GPU, checking indices makes the host wait, so it is skipped while a CUDA graph is captured, and
`ptr` is checked on the device. Whatever the inputs, the results are in range.
"""

from typing import Any

import torch
from torch import Tensor

from ..backends import resolve
from ..backends.contracts import SpansJob, note_mean_span
from ..backends.dtypes import cast
from .registration import can_wait_for, operator, require


def _like_index(index: Tensor, *_: Any) -> Tensor:
    return index.new_empty(index.shape, dtype=torch.int64)


@operator(_like_index)
def checked_index(index: Tensor, name: str, low: int, high: int, distinct: bool) -> Tensor:
    """A contiguous int64 copy of `index`, whose values all lie in `[low, high)`."""
    index = cast(index, torch.int64).clone(memory_format=torch.contiguous_format)
    if not index.numel():
        return index
    if not can_wait_for(index) and low < high:
        return index.clamp_(low, high - 1)
    least, most = map(int, index.aminmax())
    if least < low or most >= high:
        found = least if least < low else most
        raise IndexError(f"{name} must hold indices from {low} to {high - 1}, got {found}")
    if distinct:
        seen = torch.zeros(high, dtype=torch.bool, device=index.device).index_fill_(0, index, True)
        if int(seen.count_nonzero()) != index.numel():
            raise ValueError(f"{name} must hold distinct indices, but one is repeated")
    return index


def check_batch(name: str, batch: Tensor) -> None:
    """Graph ids are sorted and not negative."""
    if not batch.numel() or not can_wait_for(batch):
        return
    if bool((batch[1:] < batch[:-1]).any()):
        raise ValueError(f"{name} must be sorted, so that each graph's rows are adjacent")
    if int(batch[0]) < 0:
        raise ValueError(f"{name} must hold graph ids from 0, got {int(batch[0])}")


def check_ptr(name: str, ptr: Tensor, rows: int) -> None:
    message = f"{name} must be sorted and run from 0 to the {rows} rows"
    if not ptr.is_cpu:
        require((ptr[0] == 0) & (ptr[-1] == rows) & (ptr[1:] >= ptr[:-1]).all(), message)
    elif int(ptr[0]) != 0 or int(ptr[-1]) != rows or bool((ptr[1:] < ptr[:-1]).any()):
        raise ValueError(message)  # Python's integers are quicker than four more small tensors


def _like_spans(like: Tensor, n: int, m: int, rows: Tensor | None, *_: Any) -> Tensor:
    return like.new_empty((3, n if rows is None else rows.shape[0]), dtype=torch.int64)


@operator(_like_spans)
def key_spans(
    like: Tensor,
    n: int,
    m: int,
    rows: Tensor | None,
    batch: Tensor | None,
    ptr: Tensor | None,
    key_batch: Tensor | None,
    key_ptr: Tensor | None,
    causal: bool,
    causal_offset: int = 0,
    backend: str = "auto",
) -> Tensor:
    """`[3, s]`: each scored query's row, its first key, and one past its last key.

    `0 <= first <= last <= m` holds whatever the inputs. `like` only gives the device, and
    `rows` has been through `checked_index`. A causal row i sees the keys up to i + offset.
    """
    job = SpansJob(like.device, n, m, rows, batch, ptr, key_batch, key_ptr, causal, causal_offset)
    kernels: Any = resolve(backend, job.device)
    fused = hasattr(kernels, "key_spans") and (n if rows is None else rows.shape[0]) > 0
    if batch is not None:
        check_batch("batch", batch)
    if key_batch is not None and key_batch is not batch:
        check_batch("key_batch", key_batch)
    if not fused or kernels.runs_on_host():
        if ptr is not None:
            check_ptr("ptr", ptr, n)
        if key_ptr is not None and key_ptr is not ptr:
            check_ptr("key_ptr", key_ptr, m)
    if not fused:
        return _spans_in_torch(job)
    spans = kernels.key_spans(job)
    if (batch is not None or key_batch is not None) and can_wait_for(spans):  # as it has, to check
        note_mean_span(spans, int((spans[2] - spans[1]).sum()) // spans.shape[1])
    return spans


def _spans_in_torch(job: SpansJob) -> Tensor:
    device, n, m, rows, batch, ptr, key_batch, key_ptr, causal, causal_offset = job
    row = torch.arange(n, device=device) if rows is None else rows
    graph = None
    if batch is not None:
        graph = (batch if rows is None else batch[rows]).long().contiguous()
    elif ptr is not None:
        graph = torch.searchsorted(ptr[1:].long().contiguous(), row, right=True)

    if graph is not None and key_batch is not None:
        ids = key_batch.long().contiguous()
        first, last = torch.searchsorted(ids, graph), torch.searchsorted(ids, graph, right=True)
    elif graph is not None and key_ptr is not None:
        bounds, graphs = key_ptr.long().clamp(0, m), key_ptr.shape[0] - 1
        first, last = (bounds.index_select(0, i.clamp(0, graphs)) for i in (graph, graph + 1))
    else:
        first, last = torch.zeros_like(row), torch.full_like(row, m)
    if causal:
        last = torch.minimum(last, row + (1 + causal_offset))
    return stack_spans(row, first, last)


def stack_spans(row: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Spans as the kernels read them: a range that ends before it starts becomes an empty one."""
    return torch.stack((row, first, torch.maximum(first, last)))
