"""The choice of back end. `contracts` says what each one implements."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import cast

import torch

from .contracts import Backend

NAMES = ("auto", "cpu", "triton", "cuda", "chunked")

_NEEDS = {"triton": ("triton",), "cuda": ("triton", "_gsl_kernels_cuda")}
"""The top-level modules that a GPU back end imports."""


@cache
def _load(name: str) -> Backend:
    return cast(Backend, import_module(f"{__name__}.{name}"))


def _missing(name: str) -> list[str]:
    return [module for module in _NEEDS.get(name, ()) if find_spec(module) is None]


def _is_supported_gpu(device: torch.device) -> bool:
    """The kernels' error bounds and tile shapes are those of NVIDIA's GPUs from sm_80."""
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _check_gpu_backend(name: str, device: torch.device) -> None:
    if missing := _missing(name):
        raise ValueError(f"backend {name!r} needs the module {missing[0]}, which is not installed")
    interpreted = device.type == "cpu" and import_module(f"{__name__}.{name}").runs_on_host()
    if not interpreted and not _is_supported_gpu(device):
        raise ValueError(
            f"backend {name!r} needs tensors on an NVIDIA GPU from sm_80, got them on {device}"
        )


@cache
def resolve(name: str, device: torch.device) -> Backend:
    """The back end called `name`, which must be able to run on `device`."""
    if name == "auto" and device.type == "cpu":
        name = "cpu"
    elif name == "auto":  # never "cuda", which has yet to be measured faster on any shape
        name = "triton" if _is_supported_gpu(device) and not _missing("triton") else "chunked"
    elif name == "cpu" and device.type != "cpu":
        raise ValueError(f"backend 'cpu' needs tensors on the CPU, got them on {device}")
    elif name in _NEEDS:
        _check_gpu_backend(name, device)
    return _load(name)


def available_backends() -> dict[str, str]:
    """Each back end of this installation, with a line on what it runs on.

    Examples:
        >>> import gsl_kernels as gk
        >>> gk.available_backends()["chunked"]
        'plain torch in chunks, on any device'
    """
    return {name: _load(name).describe() for name in NAMES[1:] if not _missing(name)}
