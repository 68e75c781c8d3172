"""Registration with `torch.library`, under `torch.ops.gsl_kernels`."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from operator import or_
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

_LIBRARY = torch.library.Library("gsl_kernels", "DEF")
_CONSTANTS = frozenset((str, int, float, bool))

F = TypeVar("F", bound=Callable[..., Any])


def operator(fake: Callable[..., Any], per_head: Sequence[str] = ()) -> Callable[[F], F]:
    """Turns an annotated function into a registered op.

    `fake` gives the outputs' shapes. `per_head` names the arguments whose leading dimensions are
    heads, which lets `vmap` make one call where it would otherwise make one for each sample.
    """

    def register(function: F) -> F:
        name = function.__name__
        _LIBRARY.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        op = getattr(torch.ops.gsl_kernels, name).default
        torch.library.register_fake(op, fake, lib=_LIBRARY)
        rule = partial(_vmap, op, list(inspect.signature(function).parameters), per_head)
        torch.library.register_vmap(op, rule, lib=_LIBRARY)

        @wraps(function)
        def call(*args: Any) -> Any:
            return function(*args) if _is_plain_call(args) else op(*args)

        return cast(F, call)

    return register


def _all_of(*names: str) -> int:
    keys = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return reduce(or_, keys).raw_repr()


_UNUSUAL = ~_all_of("CPU", "AutogradCPU", "AutocastCPU", "ADInplaceOrView", "BackendSelect")


def _is_plain_call(args: Sequence[Any]) -> bool:
    """Whether the dispatcher would only pass the call on, which costs more than a small kernel.

    Modes, transforms, tracing, subclasses and lazy tensors each show as a dispatch key.
    """
    if torch.compiler.is_compiling() or torch.autograd.profiler._is_profiler_enabled:
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for arg in args:
        if type(arg) is list:
            if not _CONSTANTS.issuperset(map(type, arg)) and not _is_plain_call(arg):
                return False
        elif arg is not None and type(arg) not in _CONSTANTS:
            if not isinstance(arg, Tensor):
                return False
            keys |= torch._C._dispatch_keys(arg).raw_repr()
    return not keys & _UNUSUAL and not torch.overrides.has_torch_function(args)


def _select(i: int, x: Tensor, dim: int | None) -> Tensor:
    return x if dim is None else x.select(dim, i)


def _vmap(
    op: Any, names: list[str], per_head: Sequence[str], info: Any, dims: Any, *args: Any
) -> tuple[Any, int]:
    size, named = info.batch_size, dict(zip(names, args, strict=True))
    # An argument may be a list of tensors, with a dimension for each.
    mapped = {n: dim for n, dim in zip(names, dims, strict=True) if set(tree_leaves(dim)) - {None}}

    def sample(i: int) -> Any:
        own = {n: tree_map(partial(_select, i), named[n], dim) for n, dim in mapped.items()}
        return op(*(named | own).values())

    # Edges listed with their rows have no heads.
    if not set(mapped).issubset(per_head) or named.get("row") is not None:
        return tree_map(lambda *parts: torch.stack(parts), *map(sample, range(size))), 0

    for name, dim in mapped.items():
        named[name] = named[name].movedim(dim, 0)
    for name in per_head:
        x = named[name]
        if name == "shape":
            named[name] = [size, *x]
        elif x is not None and name not in mapped:
            named[name] = x.expand(size, *x.shape)
    while named.get("mask") is not None and named["mask"].dim() < named["query"].dim():
        named["mask"] = named["mask"].unsqueeze(1)  # it broadcasts from the right
    out = op(*named.values())
    if isinstance(out, Tensor):
        return out, 0
    return tuple(x.expand(size, 0) if x.shape == (0,) else x for x in out), 0
