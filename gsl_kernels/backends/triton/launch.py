"""How every kernel is declared and launched."""

import inspect
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

_OPTIONS = ("num_warps", "num_stages")

_KNOWN_LAUNCHER = triton.__version__.startswith(("3.6.", "3.9."))
"""The tests run these releases' launchers. Any other is called in the documented way."""

ROOMY = {"maxnreg": 255}
"""Options for a kernel in which ptxas would spill a few registers to fit one more block."""

ASSERTS = {"debug": True, "sanitize_overflow": False}
"""Options that keep a kernel's `tl.device_assert`, and add no other check."""

Size = tl.int32
"""Annotates a kernel's argument that varies with the input and is below 2³¹."""

Index = tl.int64
"""The same, for one that may not be."""

_TAG = tl.constexpr(2**62 + 1)


def opaque(size: int) -> int:
    """A size for a tuple of arguments, from which `revealed` recovers it.

    Triton compiles again when an integer in a tuple is 1, a multiple of 16, or needs more bits.
    """
    return 2 * size + _TAG.value


@triton.jit
def revealed(size: tl.tensor) -> tl.tensor:
    return (size - _TAG) >> 1


def _kinds(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """What Triton compiles a kernel for, of each tensor, integer, None or tuple of them."""
    kinds: list[Any] = []
    for x in operands:
        if x is None:
            kinds.append(None)
        elif type(x) is int:
            kinds.append((x == 1, x % 16 == 0, x < 2**31))
        elif isinstance(x, tuple):
            kinds.append(_kinds(x))
        else:
            kinds += x.dtype, x.data_ptr() % 16 == 0
    return tuple(kinds)


def _run(compiled: Any, grid: tuple[int, int], device: int | None, values: tuple[Any, ...]) -> None:
    """`compiled[grid](*values)`, less what that prepares for a profiler's hooks."""
    if not _KNOWN_LAUNCHER or getattr(triton.knobs.runtime.launch_enter_hook, "calls", True):
        return compiled[grid[0], grid[1], 1](*values)
    stream = triton.runtime.driver.active.get_current_stream(device)
    kernel = compiled.function, compiled.packed_metadata
    return compiled.run(*grid, 1, stream, *kernel, None, None, None, *values)


class Kernel:
    """`triton.jit` that compiles once for all values of the `Size` and `Index` arguments.

    It keeps what it has compiled, because Triton's own look-up costs several times the launch.
    """

    def __init__(
        self, function: Callable[..., None], options: dict[str, Any] | None = None
    ) -> None:
        self.name, kinds = function.__name__, inspect.get_annotations(function)
        names = list(inspect.signature(function).parameters)
        sizes = [name for name in names if kinds.get(name) is Size or kinds.get(name) is Index]
        constants = [name for name in names if kinds.get(name) is tl.constexpr]
        floats = [name for name in names if kinds.get(name) is tl.float64]
        self.jit = triton.jit(function, do_not_specialize=sizes)
        # Left to itself the compiler fuses a product into a sum across threads, after which they
        # disagree in the last bit and equal rows no longer tie. Kernels call `tl.fma` instead.
        self._options = (options or {}) | {"enable_fp_fusion": False}
        self._values, self._constants = itemgetter(*names), itemgetter(*constants, *_OPTIONS)
        self._operands = itemgetter(*(x for x in names if x not in sizes + constants + floats))
        self._has_even = "EVEN" in names
        self._compiled: dict[tuple[Any, ...], Any] = {}

    @classmethod
    def compiled_with(cls, options: dict[str, Any]) -> Callable[[Callable[..., None]], "Kernel"]:
        """The decorator for a kernel that needs some options of the compiler."""
        return lambda function: cls(function, options)

    def launch(self, grid: tuple[int, int], device: torch.device, args: dict[str, Any]) -> None:
        """Runs on the current stream of `device`, whichever device is current.

        The kernel gets those of `args` that it names, and the compiler takes its options. The
        kernel may also name `EVEN`, which is whether `DEPTH` divides `d`.
        """
        index = device.index  # None on the CPU
        if index is not None and index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.launch(grid, device, args)
        if self._has_even:
            args["EVEN"] = args["d"] % args["DEPTH"] == 0
        key = index, self._constants(args), _kinds(self._operands(args))
        if compiled := self._compiled.get(key):
            return _run(compiled, grid, index, self._values(args))
        options = self._options | {name: args[name] for name in _OPTIONS}
        self._compiled[key] = self.jit[grid](*self._values(args), **options)  # None if interpreted


# Triton's own versions of these are wrapped for use inside kernels, and cost microseconds.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return cdiv(a, b) * b


def power_of_two(a: int) -> int:
    """The least power of two that is at least `a`."""
    return 1 << max(a - 1, 0).bit_length()
