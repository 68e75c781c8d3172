"""Refusing a job that cannot fit in memory, before it starts."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil


def available_bytes() -> int:
    """Free memory, within the limits of a container and of `ulimit -v`."""
    free, held = [psutil.virtual_memory().available], psutil.Process().memory_info()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no such file, or "max"
            free.append(int(Path("/sys/fs/cgroup", name).read_text()) - held.rss)
    if psutil.LINUX and (limit := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        free.append(limit - held.vms)
    return max(min(free), 0)


def require_memory(needed: float, job: str, free: int | None = None) -> None:
    """`free` is that of another device than the CPU."""
    free = available_bytes() if free is None else free
    if needed > free:
        sizes = f"about {needed / 2**30:,.1f} GB of memory, and {free / 2**30:,.1f} GB is free"
        raise MemoryError(f"{job} needs {sizes}. Use fewer rows or columns, or a smaller model")


def training_bytes(settings: Any, rows: int, features: int, outputs: int, edges: int) -> int:
    """An estimate from the sizes of the tensors that a training step keeps."""
    usual = {"layers": 1, "k": 10, "steps": 2, "conv": "gcn"}
    s = defaultdict[str, Any](int, usual | {name: x for name, x in vars(settings).items() if x})
    layers, hidden = s["layers"], s["hidden"]
    k = rows if s["sparsifier"] in ("dense", "knn") else min(s["k"], rows)
    pairs = rows * (k * (1 + s["symmetric"]) + min(s["initial_k"], rows)) + edges
    per_pair = 200 + (0 if s["conv"] == "gcn" else 12 * max(features, hidden))
    per_row = 8 * features + 5 * hidden * layers + (2 * s["steps"] + 10) * outputs
    # IDGL keeps an embedding for each head of each pass, and each pass's edges under top_k.
    per_row += 4 * s["heads"] * features + s["iterations"] * hidden * (8 + 4 * s["heads"])
    pairs += (s["iterations"] + 1) * rows * min(s["top_k"], rows)
    weights = hidden * (features + outputs + hidden * (layers - 1))
    return 4 * rows * per_row + layers * pairs * per_pair + 24 * weights
