"""Tile shapes and the sizes at which one kernel takes over from another.

None of it affects a result. The values follow from register and shared-memory budgets;
`bench/gpu.py` times some alternatives.
"""

from functools import cache
from typing import NamedTuple

import torch

from .launch import power_of_two


class Tile(NamedTuple):
    rows: int
    cols: int
    depth: int
    """Features in one step."""
    warps: int
    stages: int = 1

    def narrowed(self, d: int) -> "Tile":
        """The tile, no deeper than `d` features need."""
        return self._replace(depth=min(self.depth, max(power_of_two(d), 4)))

    def options(self) -> dict[str, int]:
        """The arguments of a kernel that works on such tiles."""
        shape = {"ROWS": self.rows, "COLS": self.cols, "DEPTH": self.depth}
        return {**shape, "num_warps": self.warps, "num_stages": self.stages}


class Tuning(NamedTuple):
    processors: int = 108
    workspace: int = 512 << 20
    """Bytes of per-query scratch memory. More queries than fit go in chunks."""
    large_keys: int = 2048
    large_work: int = 1 << 31
    """A job is large from this many keys, and this many pairs times (d + 64)."""
    split_keys: int = 2048
    """The fewest keys that are worth a program of their own."""
    sample_cost: int = 256
    """Rescoring a candidate costs about this many screened pairs."""
    spare_candidates: int = 256
    panel_bytes: int = 64 << 20
    """CSR keys that fit this when dense are spread out in full, which saves a search."""
    sweep_lanes: int = 1
    """Terms that a sweep adds side by side. More would let layouts decide a score's bits."""

    scan_dot: Tile = Tile(32, 64, 16, 4, 2)
    scan: Tile = Tile(16, 128, 4, 4)
    scan_csr: Tile = Tile(16, 32, 1, 4)
    merge: Tile = Tile(1, 128, 1, 1)
    prepare: Tile = Tile(32, 1, 64, 4)
    bins: Tile = Tile(128, 64, 128, 4, 3)
    threshold: Tile = Tile(1, 1, 1, 1)
    hits: Tile = Tile(128, 64, 128, 4, 3)
    expand: Tile = Tile(4, 32, 1, 4)
    rescore: Tile = Tile(1, 32, 64, 2)
    edge_pairs: Tile = Tile(64, 1, 64, 4)
    segments: Tile = Tile(4, 8, 64, 2)
    scatter: Tile = Tile(64, 1, 64, 4)
    csr: Tile = Tile(32, 8, 1, 4)
    sweep: Tile = Tile(32, 32, 32, 4)


AMPERE = Tuning()
"""Fits the 99 KiB of shared memory that every GPU from sm_80 gives a block."""

HOPPER = AMPERE._replace(processors=132, hits=Tile(128, 128, 128, 4, 2))
"""Two blocks share a multiprocessor, so that one compares scores while the other multiplies."""

INTERPRETER = Tuning(
    processors=1,
    scan_dot=Tile(128, 512, 64, 4),
    scan=Tile(128, 256, 16, 4),
    scan_csr=Tile(128, 128, 1, 4),
    merge=Tile(128, 256, 1, 4),
    prepare=Tile(128, 1, 128, 4),
    threshold=Tile(128, 1, 1, 4),
    hits=HOPPER.hits,
    expand=Tile(128, 64, 1, 4),
    rescore=Tile(128, 64, 64, 4),
    edge_pairs=Tile(2048, 1, 64, 4),
    segments=Tile(256, 16, 64, 4),
    scatter=Tile(2048, 1, 64, 4),
    csr=Tile(1024, 16, 1, 4),
    sweep=Tile(64, 64, 16, 4),
    sweep_lanes=8,  # below the 16 at which a step becomes a matrix product
)
"""The interpreter's time goes by operations, not elements."""


@cache
def tuning_for(device: torch.device) -> Tuning:
    if device.type != "cuda":
        return INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    return (HOPPER if gpu.major == 9 else AMPERE)._replace(processors=gpu.multi_processor_count)
