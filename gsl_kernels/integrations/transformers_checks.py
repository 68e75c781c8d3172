"""Refusals of transformers models and arguments that top-k attention would silently not serve."""

import inspect
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

IN_THE_MASK = ("indices", "cu_seq_lens_q", "cu_seq_lens_k")
"""Keywords for flash attention. For any other attention, a model puts the same in the mask."""
MODEL_INPUTS = (
    *("_ids", "_embeds", "_embeddings", "_hidden_states", "_attention_mask", "_attention_gate"),
    *("pixel_values", "input_features", "num_items_in_batch"),
)
"""The endings of keywords that are meant for other layers, and that models hand down unread."""


def check_keywords(keywords: dict[str, Any], masked: bool, m: int) -> None:
    """Refuses any keyword, left over from the attention's own, that could change its result.

    Models hand down all that their callers pass, so flags, counts and ids are let through. Floats
    and tensors with an entry for each head or pair are not.
    """
    for name, value in keywords.items():
        if value is None or name.endswith(MODEL_INPUTS):
            continue
        if name in IN_THE_MASK or name == "sliding_window":
            matters = not masked and (name in IN_THE_MASK or value < m)
        elif isinstance(value, Tensor):
            matters = value.is_floating_point() or value.dim() > 2 or name == "block_indices"
        else:
            matters = isinstance(value, float)
        if matters:
            raise NotImplementedError(
                f"this model passes {name}= to its attention, which top-k attention cannot honour"
            )


@cache
def _calls_interface(kind: type) -> bool:
    """Whether a method of this class looks its attention up in `AttentionInterface`."""
    if issubclass(kind, PreTrainedModel):  # it only checks names there
        return False
    methods = (inspect.unwrap(method) for _, method in inspect.getmembers(kind, inspect.isfunction))
    names = {name for method in methods for name in method.__code__.co_names}
    return not names.isdisjoint(("ALL_ATTENTION_FUNCTIONS", "get_interface"))


def _own_layers(module: nn.Module) -> Iterator[type]:
    """The classes of the layers in `module`, but not of those in the models nested in it."""
    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield type(child)
            yield from _own_layers(child)


def _refuse_own_attention(model: PreTrainedModel, kinds: list[type]) -> None:
    own = [kind.__name__ for kind in kinds if "Attention" in kind.__name__]
    if own and not any(map(_calls_interface, kinds)):
        raise ValueError(
            f"{type(model).__name__} would stay dense: its {own[0]} does not use transformers' "
            "AttentionInterface. If it is one part of a larger model, convert only the other parts"
        )


def check_layers(model: PreTrainedModel) -> None:
    """Refuses a built model whose attention layers all compute their own attention."""
    _refuse_own_attention(model, list(_own_layers(model)))


def check_class(model: PreTrainedModel) -> None:
    """The same for a model that has no layers yet, from the classes in the files that define it."""
    files = {kind.__module__ for kind in type(model).__mro__ if kind not in PreTrainedModel.__mro__}
    members = [x for file in files & set(sys.modules) for x in vars(sys.modules[file]).values()]
    if not any(isinstance(x, AttentionInterface) for x in members):
        layers = [x for x in members if isinstance(x, type) and issubclass(x, nn.Module)]
        _refuse_own_attention(model, layers)


def has_attention(model: nn.Module) -> bool:
    """Whether any layer would call top-k attention."""
    return any(map(_calls_interface, map(type, model.modules())))
