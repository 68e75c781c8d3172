"""Top-k attention for Hugging Face transformers, which is an optional dependency."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from .. import backends
from ..primitives import checks
from ._attend import Mask, Ranges, Rows, attend, can_inspect, merge_heads, row_slices, split_padding
from ._deferred import Deferred

__all__ = ["register"]

_RESERVED = ("eager", "sdpa", "flash", "flex_attention", "paged", "/")
"""transformers gives a meaning of its own to any name that contains one of these."""


def register(k: int = 16, name: str | None = None, *, backend: str = "auto") -> str:
    """Registers top-k attention and its mask function, and returns their `attn_implementation`.

    `name` is `f"topk_{k}"` by default, so that models with different `k` can live together.
    """
    k = checks.check_count("k", k, 1)
    checks.check_choice("backend", backend, backends.NAMES)
    name = f"topk_{k}" if name is None else name
    if not isinstance(name, str) or not name or any(word in name for word in _RESERVED):
        raise ValueError(f"name must be a string with none of {_RESERVED} in it, got {name!r}")
    AttentionInterface.register(name, partial(_attention, k, backend))
    AttentionMaskInterface.register(name, _mask)
    return name


class _Rules(NamedTuple):
    ranges: Ranges | None
    masks: list[Mask]


class _RuleMask(Deferred):
    """Carries the rules through the model. Model code that reads it sees the eager mask."""

    rules: _Rules


def _find_ranges(pattern: Rows, size: int, n: int, m: int) -> Ranges | None:
    """The pattern as ranges, if it is made of them, as windows and packed sequences are."""
    found = []
    for rows in row_slices(n, size * m):
        allowed = nn.functional.pad(pattern.make(rows)[:, 0], (1, 1))
        changes = allowed[..., 1:] != allowed[..., :-1]
        count = allowed.shape[:2].numel()
        if int(changes.count_nonzero()) != 2 * count:
            return None
        row, at = changes.flatten(0, 1).nonzero().unbind(1)
        if not torch.equal(row[::2], torch.arange(count, device=row.device)):
            return None
        found.append(at.view(*allowed.shape[:2], 2))
    first, last = torch.cat(found, 1).unbind(2)
    return Ranges(first, last) if bool((first.diff() >= 0).all()) else None


def _mask(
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
) -> Tensor | _Rules | None:
    """What `masking_utils.eager_mask` says, in memory linear in the lengths."""
    device = torch.device(device)
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache counts on in place
    common = {"kv_length": kv_length, "kv_offset": kv_offset, "mask_function": mask_function}
    common |= {"batch_size": batch_size, "device": device, "use_vmap": options.get("use_vmap")}
    whole: dict[str, Any] = {"q_length": q_length, "q_offset": q_offset, "dtype": dtype, **common}
    eager = partial(masking_utils.eager_mask, attention_mask=attention_mask, **whole)
    compiling = torch.compiler.is_compiling()
    causal = mask_function is masking_utils.causal_mask_function
    unlimited = mask_function is masking_utils.bidirectional_mask_function
    if q_length == 1:  # a step of decoding: the mask is one row, and most often only padding
        unlimited |= causal and isinstance(q_offset, int) and q_offset + 1 >= kv_offset + kv_length
        if compiling or not unlimited:
            return eager()

    def pattern(rows: slice) -> Any:
        lengths = {"q_length": rows.stop - rows.start, "q_offset": q_offset + rows.start}
        return masking_utils.sdpa_mask(allow_is_causal_skip=False, **lengths, **common)

    ranges: Ranges | None = None
    masks: list[Mask] = []
    if causal and not unlimited:
        ranges = Ranges.causal(q_length, device, q_offset - kv_offset)
    elif not unlimited:
        ranges = None if compiling else _find_ranges(Rows(pattern), batch_size, q_length, kv_length)
        masks = [Rows(pattern)] if ranges is None else []
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:, kv_offset : kv_offset + kv_length].bool()
    if padding is not None and not (can_inspect(padding) and bool(padding.all())):
        if q_length == 1:
            masks = [padding[:, None, None]]
        else:
            unpadded, holes = split_padding(padding)
            ranges, masks = unpadded if ranges is None else ranges.within(unpadded), masks + holes
    if compiling:  # the subclass cannot be traced
        return _Rules(ranges, masks)

    def build() -> Any:
        warnings.warn(
            "this model reads its attention mask itself, so the whole matrix is built; layers that "
            "do not use transformers' AttentionInterface stay dense",
            stacklevel=1,
        )
        return eager()

    mask = _RuleMask.of(build, (batch_size, 1, q_length, kv_length), dtype, device)
    mask.rules = _Rules(ranges, masks)
    return mask


def _attention(
    k: int,
    backend: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | _Rules | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """`[B, n, H, d_v]` from `[B, H, n, d]`. As under "sdpa", no weights are returned."""
    (size, heads, n, d), (groups, m) = query.shape, key.shape[1:3]
    if isinstance(attention_mask, _RuleMask):
        # Once model code has read the mask, it may have changed it too.
        unread = attention_mask._dense is None
        attention_mask = attention_mask.rules if unread else attention_mask._read()
    if isinstance(attention_mask, _Rules):
        ranges, masks = attention_mask
    elif attention_mask is not None:
        checks.check_tensor("attention_mask", attention_mask, (torch.bool, *checks.FLOATS))
        ranges, masks = None, [_four_dimensions("attention_mask", attention_mask, query, m)]
    else:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        ranges, masks = Ranges.causal(n, query.device) if causal and n > 1 else None, []
    if position_bias is not None:
        masks = [*masks, _four_dimensions("position_bias", position_bias, query, m)]
    sinks = sinks if s_aux is None else s_aux
    if sinks is not None:
        sinks = sinks.reshape(1, heads, 1, 1).expand(size, heads, n, 1)
    elif (
        n == 1 and ranges is None and all(isinstance(x, Tensor) and x.shape[1] == 1 for x in masks)
    ):
        query = query.reshape(size, groups, heads // groups, d)  # a group reads its keys once
    options = {"scale": scaling, "dropout": dropout, "softcap": softcap, "sinks": sinks}
    out = attend(query, key, value, k, ranges, masks, backend=backend, **options).out  # type: ignore[arg-type]
    return merge_heads(out.reshape(size, heads, n, value.shape[-1]), query), None


def _four_dimensions(name: str, mask: Tensor, query: Tensor, m: int) -> Tensor:
    checks.check_broadcast(name, mask, (*query.shape[:-1], m))
    return mask[(None,) * (4 - mask.dim())]
