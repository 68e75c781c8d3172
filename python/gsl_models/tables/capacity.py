"""Refusing a job that cannot fit in memory, before it starts."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """Free memory, within the limits of a container and of `ulimit -v`."""
    free, held = [psutil.virtual_memory().available], psutil.Process().memory_info()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no such file, or "max"
            free.append(int((_CGROUP / name).read_text()) - held.rss)
    if sys.platform == "linux":
        limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
        if limit != psutil.RLIM_INFINITY:
            free.append(limit - held.vms)
    return max(min(free), 0)


def require_memory(needed: float, job: str, advice: str = "", free: int | None = None) -> None:
    """`free` is that of another device than the CPU."""
    free = available_bytes() if free is None else free
    if needed > free:
        raise MemoryError(
            f"{job} needs about {needed / 2**30:,.1f} GB of memory, and {free / 2**30:,.1f} GB is "
            f"free. {advice or 'Use fewer rows or columns'}"
        )
