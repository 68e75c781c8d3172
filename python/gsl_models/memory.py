"""Peak resident memory. Unlike torch's counters, it sees native allocations too."""

import ctypes
import gc
import re
import sys
from collections.abc import Callable
from pathlib import Path

MB = 2**20
_PROCESS = Path("/proc/self")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def _status_mb(name: str) -> float:
    found = re.findall(rf"{name}:\s*(\d+) kB", (_PROCESS / "status").read_text())
    return int(found[0]) / 1024


def keep_freed_memory() -> None:
    """Has glibc keep freed memory for reuse, for the rest of the process; elsewhere, nothing.

    By default it hands a training step's buffers back to the system, and the next step pays a
    page fault for every 4 kB of them.

    Examples:
        >>> from gsl_models.memory import keep_freed_memory
        >>> keep_freed_memory()  # doctest: +SKIP
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, 32 * MB)  # the most that it accepts
        mallopt(_M_TRIM_THRESHOLD, 1024 * MB)


def process_peak_mb() -> float | None:
    """The most that this process has held since it began, or since `peak_extra_mb` last ran.

    None on Windows.
    """
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # getrusage would report the parent's peak after a fork
        return _status_mb("VmHWM")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MB


def peak_extra_mb(function: Callable[[], object]) -> float | None:
    """The most resident memory that one call of `function` adds to the process.

    Call the function once beforehand, so that code loaded on first use does not count. None
    where the system's high-water mark cannot be reset, which takes Linux.
    """
    if sys.platform != "linux":
        return None
    gc.collect()
    # Freed pages that the allocator still holds would be reused unseen.
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)
    try:
        (_PROCESS / "clear_refs").write_text("5")
    except OSError:
        return None
    before = _status_mb("VmRSS")
    function()
    return max(_status_mb("VmHWM") - before, 0.0)
