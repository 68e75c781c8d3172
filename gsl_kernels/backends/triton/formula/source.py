"""Writes the kernel of a program: the loop over windows, with one call for each step.

Sizes and numbers are the kernel's arguments, so another ε, seed or dropout rate compiles nothing.
"""

import linecache
from functools import cache
from hashlib import sha256
from typing import Any, NamedTuple

import triton.language as tl

from ..launch import Index, kernel
from . import entries, outputs
from .window import band_of, window_of

_KERNEL = """\
def sweep_kernel(
    reach, stage, n: Index, m: Index, ROWS: tl.constexpr, COLS: tl.constexpr,
    {parameters}
):
    band = band_of(reach, n, m, ROWS, COLS)
    for start in range(band.low, band.high, band.stride):
        window = window_of(band, start, m, stage, stage.dtype.element_ty, COLS)
        {steps}
"""


class Fixed(NamedTuple):
    """An operand that is written into the kernel."""

    value: str | int | bool | None


class Call(NamedTuple):
    """A step, as a function of `entries` or `outputs`."""

    function: str
    args: tuple[int, ...]
    operands: tuple[Fixed | bool, ...]
    """For one that is not fixed: whether it is a float."""


def bind(function: str, args: tuple[int, ...], operands: list[Any], values: list[Any]) -> Call:
    """The call. Adds the operands that are the kernel's arguments to `values`."""
    values += [x for x in operands if not isinstance(x, Fixed)]
    kinds = (x if isinstance(x, Fixed) else isinstance(x, float) for x in operands)
    return Call(function, args, tuple(kinds))


def write(calls: tuple[Call, ...]) -> str:
    """The source of a kernel whose arguments `x0`, `x1`, ... are the values from `bind`."""
    parameters, steps = list[str](), list[str]()
    for i, call in enumerate(calls):
        given = ["window", *(f"v{arg}" for arg in call.args)]
        for operand in call.operands:
            if isinstance(operand, Fixed):
                given.append(repr(operand.value))
            else:
                given.append(f"x{len(parameters)}")
                parameters.append(given[-1] + ": tl.float64" * operand)
        text = f"({', '.join(given)})"
        is_entry = hasattr(entries, call.function)
        steps.append((f"v{i} = entries." if is_entry else "outputs.") + call.function + text)
    return _KERNEL.format(parameters=", ".join(parameters), steps="\n        ".join(steps))


@cache
def kernel_for(calls: tuple[Call, ...]) -> Any:
    source = write(calls)
    name = f"<sweep {sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # Triton reads it
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "Index": Index}
    scope |= {"entries": entries, "outputs": outputs, "band_of": band_of, "window_of": window_of}
    exec(compile(source, name, "exec"), scope)
    return kernel(scope["sweep_kernel"])
