"""Refusing a job that cannot fit in memory, before it starts."""

import sys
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
    if sys.platform == "linux":
        limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
        free += [limit - held.vms] if limit != psutil.RLIM_INFINITY else []
    return max(min(free), 0)


def require_memory(needed: float, job: str, free: int | None = None) -> None:
    """`free` is that of another device than the CPU."""
    free = available_bytes() if free is None else free
    if needed > free:
        sizes = f"about {needed / 2**30:,.1f} GB of memory, and {free / 2**30:,.1f} GB is free"
        raise MemoryError(f"{job} needs {sizes}. Use fewer rows or columns, or a smaller model")


def training_bytes(settings: Any, rows: int, features: int, outputs: int, edges: int) -> int:
    """An estimate from the sizes of the tensors that a training step keeps."""

    def setting(name: str, default: Any) -> Any:
        return getattr(settings, name, default) or default

    layers, hidden = setting("layers", 1), settings.hidden
    k = rows if setting("sparsifier", "topk") in ("dense", "knn") else setting("k", 10)
    k = min(k, rows) * (1 + setting("symmetric", False))
    pairs = rows * (k + min(setting("initial_k", 0), rows)) + edges
    per_pair = 200 + (0 if setting("conv", "gcn") == "gcn" else 12 * max(features, hidden))
    per_row = 8 * features + 5 * hidden * layers + (2 * setting("steps", 2) + 10) * outputs
    # IDGL keeps an embedding for each head of each pass, and each pass's edges under top_k.
    passes, heads = setting("iterations", 0), setting("heads", 0)
    per_row += 4 * heads * features + passes * hidden * (8 + 4 * heads)
    pairs += (passes + 1) * rows * min(setting("top_k", 0), rows)
    # It also caches each pass's scores and the distances, if they are few enough.
    anchors = setting("anchors", rows)
    scores = rows * min(anchors if isinstance(anchors, int) else int(anchors * rows), rows)
    cached = (passes + 2) * scores if heads * hidden >= 32 and scores <= 2**24 else 0
    weights = hidden * (features + outputs + hidden * (layers - 1))
    return 4 * (rows * per_row + cached) + layers * pairs * per_pair + 24 * weights
