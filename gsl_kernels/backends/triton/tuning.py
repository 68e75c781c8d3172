"""Tile shapes and the sizes at which one kernel takes over from another.

None of it affects a result beyond rounding. The values follow from register and shared-memory
budgets and from counts of instructions. `bench/gpu.py` times alternatives, and writes `tuned.py`.
"""

from functools import cache
from typing import Any, NamedTuple

import torch

from .launch import power_of_two
from .tuned import TUNED


class Tile(NamedTuple):
    rows: int
    cols: int
    depth: int
    """Features in one step."""
    warps: int
    stages: int = 1

    def narrowed(self, d: int) -> "Tile":
        """The tile, no deeper than `d` features need."""
        return self if d >= self.depth else self._replace(depth=max(power_of_two(d), 4))

    def options(self) -> dict[str, Any]:
        """The arguments of a kernel that works on such tiles."""
        shape = {"ROWS": self.rows, "COLS": self.cols, "DEPTH": self.depth}
        return {**shape, "num_warps": self.warps, "num_stages": self.stages}


class Tuning(NamedTuple):
    processors: int = 108
    workspace: int = 512 << 20
    """Bytes of per-query scratch memory. More queries than fit go in chunks."""
    large_keys: int = 128
    large_reuse: int = 16
    large_work: int = 1 << 29
    """A job is large from this many keys a query, queries a key, and `routes.scan_work`."""
    deep_features: int = 512
    few_pairs: int = 1 << 20
    """With so many features and so few pairs, only cuBLAS's split products fill the GPU."""
    small_keys: int = 128
    """Up to this many keys a query, the CUDA C++ back end takes a whole step in one kernel."""
    split_keys: int = 512
    """The fewest keys that are worth a program of their own."""
    sample_cost: int = 256
    """Rescoring a candidate costs about this many screened pairs."""
    spare_words: int = 128
    gathered: int = 32
    """Features of listed rows that a thread holds at once."""
    panel_bytes: int = 64 << 20
    """CSR keys that fit this when dense are spread out in full, which saves a search."""
    sweep_lanes: int = 1
    """Terms that a sweep adds side by side. More would let layouts decide a score's bits."""

    spans: Tile = Tile(128, 1, 1, 4)
    scan: Tile = Tile(16, 128, 4, 4)
    scan_short: Tile = Tile(8, 32, 4, 1)
    scan_single: Tile = Tile(1, 64, 64, 4)
    scan_csr: Tile = Tile(16, 32, 1, 4)
    prepare: Tile = Tile(32, 1, 64, 4)
    bins: Tile = Tile(128, 64, 128, 4, 3)
    threshold: Tile = Tile(1, 1, 1, 1)
    hits: Tile = Tile(128, 64, 128, 4, 3)
    narrow_hits: Tile = Tile(128, 64, 64, 4, 3)
    """In place of `hits`, for features that fit its depth."""
    masked: Tile = Tile(64, 64, 128, 8, 3)
    """For both passes, where they read a mask."""
    finish: Tile = Tile(1, 32, 32, 1)
    sift: Tile = Tile(1, 32, 128, 4)
    gradients: Tile = Tile(1, 1, 64, 1)
    edge_pairs: Tile = Tile(64, 1, 64, 4)
    segments: Tile = Tile(4, 8, 64, 2)
    scatter: Tile = Tile(64, 1, 64, 4)
    csr: Tile = Tile(32, 8, 1, 4)
    sweep: Tile = Tile(32, 32, 32, 4)

    def gathered_for(self, d: int, itemsize: int) -> int:
        """Rows that Triton does not know to be aligned take an address for each feature."""
        return self.gathered * 4 // itemsize // (4 if d % 16 else 1)

    def changed(self, fields: dict[str, Any]) -> "Tuning":
        """With fields as `tuned.py` holds them."""
        values: dict[str, Any] = {
            name: x if isinstance(x, int) else Tile(*x) for name, x in fields.items()
        }
        return self._replace(**values)


AMPERE = Tuning()
"""Fits the 99 KiB of shared memory that every GPU from sm_80 gives a block."""

HOPPER = AMPERE._replace(
    processors=132, narrow_hits=Tile(128, 128, 64, 4, 3), masked=Tile(64, 64, 128, 4, 3)
)
"""Two blocks share a multiprocessor, so that one compares scores while the other multiplies."""

INTERPRETER = Tuning(
    processors=1,
    large_keys=2048,
    split_keys=2048,
    gathered=4096,
    spans=Tile(1024, 1, 1, 4),
    scan=Tile(128, 256, 16, 4),
    scan_short=Tile(128, 128, 16, 4),
    scan_single=Tile(16, 512, 64, 4),
    scan_csr=Tile(128, 128, 1, 4),
    prepare=Tile(128, 1, 128, 4),
    threshold=Tile(128, 1, 1, 4),
    hits=Tile(128, 128, 128, 4),
    narrow_hits=HOPPER.narrow_hits,
    masked=Tile(128, 128, 128, 4),
    finish=Tile(128, 64, 64, 4),
    sift=Tile(64, 64, 64, 4),
    gradients=Tile(128, 1, 64, 4),
    edge_pairs=Tile(2048, 1, 64, 4),
    segments=Tile(256, 16, 64, 4),
    scatter=Tile(2048, 1, 64, 4),
    csr=Tile(1024, 16, 1, 4),
    sweep=Tile(64, 64, 16, 4),
    sweep_lanes=8,
)
"""The interpreter's time goes by operations, not elements."""


def for_architecture(major: int) -> Tuning:
    """The tuning for a major compute capability."""
    return (HOPPER if major == 9 else AMPERE).changed(TUNED.get(major, {}))


@cache
def tuning_for(device: torch.device) -> Tuning:
    if device.type != "cuda":
        return INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    return for_architecture(gpu.major)._replace(processors=gpu.multi_processor_count)
