"""transformers' attention masks as a range of keys for each query, with no n×m matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import masking_utils

from .lazy_tensor import LazyTensor
from .masked_attention import KeyRanges, can_inspect, row_slices, split_padding


class MaskRules(NamedTuple):
    """A mask as `attend` takes it: ranges of keys, and masks for what ranges cannot say."""

    ranges: KeyRanges | None
    masks: list[Tensor]


class LazyMask(LazyTensor):
    """Carries the rules through the model. Model code that reads it sees the "eager" mask."""

    rules: MaskRules


def _find_ranges(pattern: Callable[..., Tensor], size: int, n: int, m: int) -> KeyRanges | None:
    """The pattern as ranges, if each query sees one run of keys, as in packed sequences."""
    found = []
    for rows in row_slices(n, size * m):
        allowed = nn.functional.pad(pattern(rows.start, rows.stop)[:, 0], (1, 1))
        changes = allowed[..., 1:] != allowed[..., :-1]  # a run has two: its start and its end
        count = allowed.shape[:2].numel()
        if int(changes.count_nonzero()) != 2 * count:
            return None
        row, column = changes.flatten(0, 1).nonzero().unbind(1)
        if not torch.equal(row[::2], torch.arange(count, device=row.device)):
            return None
        found.append(column.view(*allowed.shape[:2], 2))
    first, last = torch.cat(found, 1).unbind(2)
    return KeyRanges(first, last) if bool((first.diff() >= 0).all()) else None


def _plain_window(options: dict[str, Any]) -> int | None:
    """The width of a causal sliding window that nothing else is laid over, or None."""
    width, config = options.get("local_size"), options.get("config")
    chunked = width == getattr(config, "attention_chunk_size", None)
    sliding = width == getattr(config, "sliding_window", None)
    return width if sliding and not chunked and options.get("allow_is_causal_skip") else None


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor | MaskRules:
    """What `masking_utils.eager_mask` says, from its arguments."""
    device, tracing = torch.device(device), torch.compiler.is_compiling()
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache counts on in place
    common = {"kv_length": kv_length, "kv_offset": kv_offset, "mask_function": mask_function}
    common |= {"batch_size": batch_size, "device": device, "use_vmap": options.get("use_vmap")}
    whole: dict[str, Any] = {"q_length": q_length, "q_offset": q_offset, "dtype": dtype, **common}
    eager_mask = partial(masking_utils.eager_mask, attention_mask=attention_mask, **whole)
    causal = mask_function is masking_utils.causal_mask_function
    sees_all = mask_function is masking_utils.bidirectional_mask_function
    if q_length == 1:  # a step of decoding: the mask is one row, and most often only padding
        sees_all |= causal and isinstance(q_offset, int) and q_offset + 1 >= kv_offset + kv_length
        if tracing or not sees_all:
            return eager_mask()

    def pattern(start: int, stop: int) -> Any:
        rows: dict[str, Any] = {"q_length": stop - start, "q_offset": q_offset + start}
        return masking_utils.sdpa_mask(allow_is_causal_skip=False, **rows, **common)

    ranges: KeyRanges | None = None
    masks, window = [], _plain_window(options)
    if (causal or window) and not sees_all:
        ranges = KeyRanges.causal(q_length, device, q_offset - kv_offset, window)
    elif not sees_all:
        ranges = None if tracing else _find_ranges(pattern, batch_size, q_length, kv_length)
        masks = [pattern(0, q_length)] if ranges is None else []
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:, kv_offset : kv_offset + kv_length].bool()
    if padding is not None and not (can_inspect(padding) and bool(padding.all())):
        if q_length == 1:
            masks = [padding[:, None, None]]
        else:
            unpadded, holes = split_padding(padding)
            ranges = unpadded if ranges is None else ranges.intersect(unpadded)
            masks += holes
    if tracing:  # a trace cannot hold a lazy tensor
        return MaskRules(ranges, masks)
    like = torch.empty(0, dtype=dtype, device=device)
    mask = LazyMask(eager_mask, (batch_size, 1, q_length, kv_length), like)
    mask.rules = MaskRules(ranges, masks)
    return mask
