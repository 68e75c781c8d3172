"""Other tunings of the Triton kernels, for the tests and for bench/gpu.py."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

from gsl_kernels.backends import triton
from gsl_kernels.backends.triton.tuning import Tile, Tuning

CANDIDATES: dict[str, list[Tile] | list[int]] = {
    "hits": [
        Tile(128, 128, 128, 4, 2),
        Tile(128, 64, 128, 4, 3),
        Tile(128, 64, 128, 4, 2),
        Tile(128, 128, 128, 8, 2),
        Tile(256, 128, 128, 8, 3),
        Tile(256, 64, 128, 8, 2),
    ],
    "bins": [Tile(128, 64, 128, 4, 3), Tile(128, 64, 128, 8, 3), Tile(256, 64, 128, 8, 3)],
    "rescore": [Tile(1, 32, 64, 2), Tile(1, 32, 128, 4)],
    "sample_cost": [64, 256, 1024],
    "sweep": [Tile(32, 32, 32, 4), Tile(32, 32, 32, 8), Tile(64, 32, 32, 8)],
}


@contextmanager
def forced(tuning: Tuning) -> Iterator[None]:
    """Uses `tuning` on every device and thread."""
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith(triton.__name__) and hasattr(module, "tuning_for"):
                patches.enter_context(mock.patch.object(module, "tuning_for", lambda _: tuning))
        yield
