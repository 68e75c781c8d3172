"""For the tests and bench/gpu.py: other tunings of the Triton kernels, and their launches."""

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

from gsl_kernels.backends import triton
from gsl_kernels.backends.triton.launch import Kernel
from gsl_kernels.backends.triton.tuning import Tile, Tuning

CANDIDATES: dict[str, list[Tile] | list[int]] = {
    "hits": [Tile(128, 64, 128, 4, 3), Tile(128, 128, 128, 8, 3), Tile(256, 128, 128, 8, 3)],
    "bins": [Tile(128, 64, 128, 4, 3), Tile(128, 64, 128, 8, 3), Tile(256, 64, 128, 8, 3)],
    "sample_cost": [64, 256, 1024],
    "narrow_hits": [Tile(128, 64, 64, 4, 3), Tile(128, 128, 64, 8, 3)],
    "finish": [Tile(1, 32, 32, 1), Tile(1, 32, 64, 2)],
    "gradients": [Tile(1, 1, 32, 1), Tile(1, 1, 64, 1), Tile(1, 1, 64, 2)],
    "scan_short": [Tile(4, 32, 4, 1), Tile(8, 32, 4, 1)],
    "large_work": [1 << 27, 1 << 29, 1 << 31],
    "sweep": [Tile(32, 32, 32, 4), Tile(32, 32, 32, 8), Tile(64, 32, 32, 8)],
}
"""Values to try for fields of `Tuning`, beside the default."""


@contextmanager
def forced(tuning: Tuning) -> Iterator[None]:
    """Uses `tuning` on every device and thread."""
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith(triton.__name__) and hasattr(module, "tuning_for"):
                patches.enter_context(mock.patch.object(module, "tuning_for", lambda _: tuning))
        yield


@contextmanager
def recording(run: bool = True) -> Iterator[list[str]]:
    """The names of the Triton kernels that are launched inside, which need not `run`."""
    names: list[str] = []

    def record(kernel: Kernel, *args: Any, launch: Any = Kernel.launch) -> None:
        names.append(kernel.name)
        if run:
            launch(kernel, *args)

    with mock.patch.object(Kernel, "launch", record):
        yield names


def all_kernels() -> set[str]:
    found = pkgutil.walk_packages(triton.__path__, f"{triton.__name__}.")
    values = (x for module in found for x in vars(import_module(module.name)).values())
    return {x.name for x in values if isinstance(x, Kernel)} | {"sweep_kernel"}  # written for each
