"""Registration with `torch.library`, under `torch.ops.gsl_kernels`."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_LIBRARY = torch.library.Library("gsl_kernels", "DEF")

F = TypeVar("F", bound=Callable[..., Any])


def operator(fake: Callable[..., Any]) -> Callable[[F], F]:
    """Turns an annotated function into a registered op. `fake` gives the outputs' shapes."""

    def register(function: F) -> F:
        name = function.__name__
        _LIBRARY.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"gsl_kernels::{name}", fake, lib=_LIBRARY)
        return cast(F, getattr(torch.ops.gsl_kernels, name).default)

    return register
