"""The choice of back end. `base` says what each one implements."""

from functools import cache
from importlib import import_module
from typing import cast

import torch

from .base import Backend

NAMES = ("auto", "cpu", "chunked")


@cache
def _load(name: str) -> Backend:
    return cast(Backend, import_module(f"{__name__}.{name}"))


@cache
def resolve(name: str, device: torch.device) -> Backend:
    """The back end called `name`, which must be able to run on `device`."""
    if name == "auto":
        name = "cpu" if device.type == "cpu" else "chunked"
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"backend 'cpu' needs tensors on the CPU, got them on {device}")
    return _load(name)


def available_backends() -> dict[str, str]:
    """Each back end of this installation, with a line on what it runs on."""
    return {name: _load(name).describe() for name in NAMES[1:]}
