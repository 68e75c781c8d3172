"""Top-k attention for Hugging Face transformers, which is an optional dependency."""

from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from .. import backends
from ..ops.attention import cast_output
from ..primitives import checks
from ..primitives.lowering import causal_bias_offset
from .attention_weights import dense_weights
from .masked_attention import KeyRanges, attend
from .transformers_checks import check_class, check_keywords, check_layers, has_attention
from .transformers_masks import LazyMask, MaskRules, make_mask

__all__ = ["convert", "register"]

Model = TypeVar("Model", bound=nn.Module)

_RESERVED = ("eager", "sdpa", "flash", "flex_attention", "paged", "/")
"""transformers gives a meaning of its own to any name that contains one of these."""
_registered: set[str] = set()


def register(k: int = 16, name: str | None = None, *, backend: str = "auto") -> str:
    """Registers top-k attention with transformers, for `from_pretrained` and `from_config`.

    Building a model with this name raises a `ValueError` if that model would stay dense.

    Args:
        k: Keys that each query of each head attends to.
        name: `f"topk_{k}"` by default, so that models with different `k` can live together.
        backend: "auto", or a name from `available_backends()`.

    Returns:
        The name, to pass as `attn_implementation`.

    Examples:
        >>> from transformers import AutoModel, GPT2Config
        >>> from gsl_kernels.integrations.transformers import register
        >>> config = GPT2Config(n_embd=16, n_layer=1, n_head=2)
        >>> model = AutoModel.from_config(config, attn_implementation=register(k=8))
    """
    k = checks.check_count("k", k, 1)
    checks.check_choice("backend", backend, backends.NAMES)
    name = f"topk_{k}" if name is None else name
    if not isinstance(name, str) or not name or any(word in name for word in _RESERVED):
        raise ValueError(f"name must be a string with none of {_RESERVED} in it, got {name!r}")
    AttentionInterface.register(name, partial(_attention, k, backend))
    AttentionMaskInterface.register(name, make_mask)
    if not _registered:
        nn.modules.module.register_module_module_registration_hook(_check_while_building)
    _registered.add(name)
    return name


def convert(model: Model, k: int = 16, *, backend: str = "auto") -> Model:
    """Switches a transformers model to top-k attention, in place.

    If the model, or a model nested in it, would stay dense, a `ValueError` names the layer and
    nothing is changed. transformers does not save the choice: convert again after loading.

    Args:
        model: A `PreTrainedModel`, or a module that holds some.
        k: Keys that each query of each head attends to.
        backend: "auto", or a name from `available_backends()`.

    Returns:
        `model`.

    Examples:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2Model
        >>> from gsl_kernels.integrations.transformers import convert
        >>> model = convert(GPT2Model(GPT2Config(n_embd=16, n_layer=1, n_head=2)), k=8)
        >>> model(torch.arange(20)[None]).last_hidden_state.shape
        torch.Size([1, 20, 16])
    """
    name = register(k, backend=backend)
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            check_layers(part)
    if not has_attention(model):
        raise ValueError(f"{type(model).__name__} has no layer that uses AttentionInterface")
    # `set_attn_implementation` skips, with only a warning, a class whose source it cannot read.
    for part in model.modules():
        if isinstance(config := getattr(part, "config", None), PreTrainedConfig):
            config._attn_implementation = name
    return model


def _check_while_building(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Torch calls this whenever a module is given a submodule. transformers has no such hook, and
    a model that would stay dense may never call this library at all."""
    for model, check in ((parent, check_class), (child, check_layers)):
        config = getattr(model, "config", None) if isinstance(model, PreTrainedModel) else None
        if getattr(config, "_attn_implementation", None) in _registered:
            check(model)  # type: ignore[arg-type]


def _attention(
    k: int,
    backend: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | MaskRules | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    output_attentions: bool | None = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """`[B, n, H, d_v]` from `[B, H, n, d]`, and the weights, `[B, H, n, m]`, if asked for."""
    if query.shape[0] != key.shape[0]:  # learned queries are shared by the batch
        size = max(query.shape[0], key.shape[0])
        query, key, value = (x.expand(size, -1, -1, -1) for x in (query, key, value))
    (size, heads, n, d), (groups, m) = query.shape, key.shape[1:3]
    check_keywords(others, attention_mask is not None, m)
    if isinstance(attention_mask, LazyMask):
        # Once model code has read the mask, it may have changed it too.
        unread = attention_mask.dense is None
        attention_mask = attention_mask.rules if unread else attention_mask.read()
    if isinstance(attention_mask, MaskRules):
        ranges, masks = attention_mask
    elif (offset := causal_bias_offset("attention_mask", attention_mask, n, m)) is not None:
        ranges, masks = KeyRanges.causal(n, query.device, offset), []
    elif attention_mask is not None:
        checks.check_tensor("attention_mask", attention_mask, (torch.bool, *checks.FLOATS))
        ranges, masks = None, [_four_dimensions("attention_mask", attention_mask, query, m)]
    else:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        ranges, masks = KeyRanges.causal(n, query.device) if causal and n > 1 else None, []
    if position_bias is not None:
        masks = [*masks, _four_dimensions("position_bias", position_bias, query, m)]
    sinks = sinks if s_aux is None else s_aux
    if sinks is not None:  # one for each head, or for each head and query
        sinks = (sinks if sinks.dim() == 4 else sinks.reshape(heads, 1, 1)).expand(size, -1, n, 1)
    elif n == 1 and ranges is None and all(mask.shape[1] == 1 for mask in masks):
        query = query.reshape(size, groups, heads // groups, d)  # a group reads its keys once
    out, weights, indices = attend(
        *(query, key, value, k, ranges, masks),
        scale=scaling,
        dropout=dropout if getattr(module, "training", True) else 0.0,
        softcap=softcap,
        sinks=sinks,
        backend=backend,
        need_indices=bool(output_attentions),
    )
    out = cast_output(out.reshape(size, heads, n, value.shape[-1]).transpose(1, 2), query)
    if not output_attentions:
        return out.contiguous(), None
    weights, indices = (x.reshape(size, heads, n, -1) for x in (weights, indices))
    weights = cast_output(weights[..., : indices.shape[-1]], query)  # without the sinks
    return out.contiguous(), dense_weights(weights, indices, m)


def _four_dimensions(name: str, mask: Tensor, query: Tensor, m: int) -> Tensor:
    checks.check_broadcast(name, mask, (*query.shape[:-1], m))
    return mask[(None,) * (4 - mask.dim())]
