"""How every kernel is declared and launched."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

_OPTIONS = ("num_warps", "num_stages", "maxnreg")

Size = tl.int32
"""Annotates a kernel's argument that varies with the input and is below 2³¹."""

Index = tl.int64
"""The same, for one that may not be."""


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` that compiles once for all values of the `Size` and `Index` arguments.

    Triton would otherwise compile again when one is 1 or a multiple of 16. It always does so for
    an integer inside a tuple, so tuples hold only tensors.
    """
    annotations = inspect.get_annotations(function)
    sizes = [name for name, kind in annotations.items() if kind is Size or kind is Index]
    return triton.jit(function, do_not_specialize=sizes)


def launch(function: Any, grid: tuple[int, ...], device: torch.device, /, **args: Any) -> None:
    """Runs a kernel on the current stream of `device`, whichever device is current.

    The kernel gets those of `args` that it names, and the compiler takes its options. The kernel
    may also name `EVEN`, which is whether `DEPTH` divides `d`.
    """
    if "EVEN" in function.arg_names:
        args["EVEN"] = args["d"] % args["DEPTH"] == 0
    args = {name: args[name] for name in (*function.arg_names, *_OPTIONS) if name in args}
    # Left to itself the compiler fuses a product into a sum across threads, after which they
    # disagree in the last bit and equal rows no longer tie. Kernels call `tl.fma` instead.
    args["enable_fp_fusion"] = False
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    with torch.cuda.device(device) if elsewhere else nullcontext():
        function[grid](**args)


# Triton's own versions of these are wrapped for use inside kernels, and cost microseconds.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return cdiv(a, b) * b


def power_of_two(a: int) -> int:
    """The least power of two that is at least `a`."""
    return 1 << max(a - 1, 0).bit_length()
