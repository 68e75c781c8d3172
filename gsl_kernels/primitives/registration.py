"""Turns a function that calls a back end, and its gradient, into an op in `torch.ops.gsl_kernels`.

The op has a shape rule, a `vmap` rule and an autograd formula, so it compiles, exports and trains.
Exported programs store the ops' names and arguments: add an argument last, with a default.
"""

import inspect
from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import partial, wraps
from itertools import chain, compress
from math import isfinite
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from ..backends.dtypes import accumulator

try:
    from . import torch_internals as internals
except (ImportError, AttributeError):  # this release of torch lacks one of its names
    internals = None  # type: ignore[assignment]

_LIBRARY = torch.library.Library("gsl_kernels", "DEF")
_TENSORS = (Tensor, Tensor | None, list[Tensor])

F = TypeVar("F", bound=Callable[..., Any])
Gradients = dict[str, Tensor | None]
"""The gradients of an op's arguments, by name. Those that are not needed may be left out."""
Saves = dict[str, Callable[[Any, Any], Tensor | None]]
"""By name, how to get a tensor for the backward pass from the op's arguments and its output."""


def has_values(x: Tensor) -> bool:
    """True if Python may branch on the values of `x`: it is not traced, mapped or on `meta`."""
    return not (torch.compiler.is_compiling() or x.is_meta or torch.func.debug_unwrap(x) is not x)


def refuse_export(feature: str) -> None:
    """Call it before Python reads sizes off a tensor's values, which no exported program can."""
    if torch.compiler.is_exporting():
        raise NotImplementedError(
            f"torch.export does not support {feature}, whose sizes depend on the data"
        )


def is_transformed() -> bool:
    """True if `torch.func` or forward mode may be at work."""
    return internals is None or internals.is_transformed()


def is_bare_call(tensors: Sequence[Tensor | None]) -> bool:
    """True if an op on these tensors would only run its body: nothing traces or differentiates."""
    if internals is None or torch.compiler.is_compiling():
        return False
    for x in tensors:
        if x is not None and x.requires_grad and torch.is_grad_enabled():
            return False
    return internals.is_plain_call(tensors)


def can_wait_for(x: Tensor) -> bool:
    """False while a CUDA graph is captured, when the host may not read `x`."""
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def known_finite(x: Tensor) -> bool:
    """True if the host may read `x`, and a finite sum proves in one pass that all of it is."""
    readable = has_values(x) and can_wait_for(x)
    return readable and isfinite(x.detach().sum(dtype=accumulator(x.dtype)))


def require(condition: Tensor, message: str) -> None:
    """Raises `ValueError`. On CUDA it is a device-side assertion, so that the host never waits."""
    if condition.is_cuda and internals is not None:
        internals.assert_on_device(condition, message)
    elif can_wait_for(condition) and not condition:
        raise ValueError(message)


def operator(
    fake: Callable[..., Any],
    per_head: Sequence[str] = (),
    gradient: Callable[..., Gradients] | None = None,
    saves: Saves | None = None,
) -> Callable[[F], F]:
    """Registers an annotated function as an op. Call the result with all arguments, by position.

    Args:
        fake: Gives outputs of the right shapes.
        per_head: The arguments whose leading dimensions are heads, which lets `vmap` make one call
            where it would otherwise make one for each sample.
        gradient: The backward pass. It takes the call, then a gradient or None for each output.
            The call has the arguments as attributes, and `needs`: the names that want a gradient.
        saves: More tensors for `gradient` to find on the call. One that has an argument's name
            replaces it, so that None frees an argument that `gradient` does not read.
    """

    def register(kernel: F) -> F:
        name, parameters = kernel.__name__, inspect.signature(kernel).parameters
        names, is_tensor = list(parameters), [x.annotation in _TENSORS for x in parameters.values()]
        _LIBRARY.define(torch.library.infer_schema(kernel, mutates_args=(), op_name=name))
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        op = getattr(torch.ops.gsl_kernels, name).default
        torch.library.register_fake(op, fake, lib=_LIBRARY)
        torch.library.register_vmap(op, partial(_vmap, op, names, per_head), lib=_LIBRARY)

        function = direct = None  # the second skips the dispatcher
        if gradient is not None:
            function = _autograd_function(name, names, is_tensor, op, gradient, saves or {})
            direct = type(function.__name__, (function,), {"forward": staticmethod(kernel)})
            register_gradient(name, function.backward, function.setup_context)

        @wraps(kernel)
        def call(*args: Any) -> Any:
            if torch.compiler.is_compiling():
                return op(*args)
            tensors = tuple(compress(args, is_tensor))
            if internals is None or not internals.is_plain_call(tensors):
                # `torch.func` can differentiate a `Function`, but not an op's own formula.
                return op(*args) if function is None else function.apply(*args)
            if direct is not None and torch.is_grad_enabled():
                for x in tensors:
                    if x is not None and x.requires_grad:
                        return internals.apply_function(direct, args)
            return kernel(*args)

        return cast(F, call)

    return register


def register_gradient(name: str, backward: Any, setup_context: Any) -> None:
    """Gives the op itself a backward pass, for compiled and exported programs."""
    op = getattr(torch.ops.gsl_kernels, name).default
    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)
    registered = torch.library.get_kernel(op, "AutogradCPU")

    def refuse_tangents(keyset: Any, *args: Any) -> Any:
        """In forward mode, torch would give the op a derivative of zero."""
        for x in chain.from_iterable(arg if isinstance(arg, list) else [arg] for arg in args):
            if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
                raise NotImplementedError(f"{op} has no forward-mode derivative")
        return registered.call_boxed(keyset, *args)

    for key in ("AutogradCPU", "AutogradCUDA"):
        _LIBRARY.impl(name, refuse_tangents, key, with_keyset=True)


def run(function: type[Function], args: tuple[Any, ...], tensors: Sequence[Tensor]) -> Any:
    """`function.apply(*args)`, with the short cuts of a plain call on `tensors`."""
    if internals is None or not internals.is_plain_call(tensors):
        return function.apply(*args)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return internals.apply_function(function, args)
    return function.forward(*args)


def _autograd_function(
    op_name: str, names: list[str], is_tensor: list[bool], op: Any, gradient: Any, saves: Saves
) -> type[Function]:
    """A `Function` that translates between autograd's positions and `gradient`'s names."""
    is_constant = [not tensor for tensor in is_tensor]
    is_saved = [tensor and name not in saves for name, tensor in zip(names, is_tensor, strict=True)]
    fields = [*compress(names, is_constant), *compress(names, is_saved), *saves, "needs"]
    record: Any = namedtuple  # the fields are not known to type checkers
    Arguments, Call = record("Arguments", names), record("Call", fields)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        arguments = Arguments._make(inputs) if saves else None
        extras = [save(arguments, output) for save in saves.values()]
        ctx.constants = tuple(compress(inputs, is_constant))
        ctx.save_for_backward(*compress(inputs, is_saved), *extras)
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad  # the dispatcher drops last arguments that are defaults
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * len(wanted)
        call = Call._make((*ctx.constants, *ctx.saved_tensors, set(compress(names, wanted))))
        return tuple(map(gradient(call, *grads).get, names[: len(wanted)]))

    members = {
        "forward": staticmethod(lambda *args: op(*args)),
        "setup_context": staticmethod(setup_context),
        "backward": staticmethod(backward),
        "generate_vmap_rule": True,
    }
    return type(op_name.title().replace("_", ""), (Function,), members)


def _sample(x: Any, dim: Any, i: int) -> Any:
    """Sample `i` of an argument. A list of tensors has a list of dimensions."""
    if isinstance(dim, list):
        return [_sample(item, item_dim, i) for item, item_dim in zip(x, dim, strict=True)]
    return x if dim is None else x.select(dim, i)


def _vmap(
    op: Any, names: list[str], per_head: Sequence[str], info: Any, dims: Any, *args: Any
) -> tuple[Any, int]:
    size, named = info.batch_size, dict(zip(names, args, strict=False))
    mapped = {
        name: dim
        for name, dim in zip(names, dims, strict=False)
        if any(own is not None for own in (dim if isinstance(dim, list) else [dim]))
    }
    # Edges listed with their rows have no heads.
    if not set(mapped).issubset(per_head) or named.get("row") is not None:
        outs = [op(*_sample(list(args), list(dims), i)) for i in range(size)]
        if isinstance(outs[0], Tensor):
            return torch.stack(outs), 0
        return type(outs[0])(map(torch.stack, zip(*outs, strict=True))), 0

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
