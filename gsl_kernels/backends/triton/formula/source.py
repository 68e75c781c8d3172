"""Writes the kernel of a program: the loop over windows, with one call for each step.

Sizes and numbers are the kernel's arguments, so another ε, seed or dropout rate compiles nothing.
"""

import linecache
from functools import cache
from hashlib import sha256
from typing import Any

import triton.language as tl

from ..launch import ROOMY, Index, Kernel
from . import entries, outputs
from .window import band_of, window_of

_KERNEL = """\
def sweep_kernel(
    reach, stage, n: Index, m: Index, ROWS: tl.constexpr, COLS: tl.constexpr,
    {parameters}
):
    band = band_of(reach, n, m, ROWS, COLS)
    for start in range(band.low, band.high, band.stride):
        window = window_of(band, start, m, stage, COLS)
        {steps}
"""

Call = tuple[str, tuple[int, ...], list[Any]]
"""A step: its function in `entries` or `outputs`, its args and its operands."""


def kernel_for(calls: list[Call]) -> tuple[Kernel, dict[str, Any]]:
    """The kernel, and its arguments: the operands, but for each `tl.constexpr`, which it holds."""
    arguments, steps = dict[str, Any](), []
    for function, args, operands in calls:
        given = []
        for operand in operands:
            if isinstance(operand, tl.constexpr):
                given.append(repr(operand.value))
            else:
                given.append(f"x{len(arguments)}")
                arguments[given[-1]] = operand
        steps.append((function, args, tuple(given)))
    floats = tuple(isinstance(x, float) for x in arguments.values())
    return _compile(tuple(steps), floats), arguments


@cache
def _compile(steps: tuple[Any, ...], floats: tuple[bool, ...]) -> Kernel:
    lines = []
    for i, (function, args, operands) in enumerate(steps):
        prefix = f"v{i} = entries" if hasattr(entries, function) else "outputs"
        given = ", ".join(("window", *(f"v{arg}" for arg in args), *operands))
        lines.append(f"{prefix}.{function}({given})")
    parameters = (f"x{i}" + ": tl.float64" * is_float for i, is_float in enumerate(floats))
    source = _KERNEL.format(parameters=", ".join(parameters), steps="\n        ".join(lines))
    name = f"<sweep {sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # Triton reads it
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "Index": Index}
    scope |= {"entries": entries, "outputs": outputs, "band_of": band_of, "window_of": window_of}
    exec(compile(source, name, "exec"), scope)
    return Kernel(scope["sweep_kernel"], ROOMY)
