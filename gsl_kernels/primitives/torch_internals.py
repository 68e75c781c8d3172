"""Every private torch call of the package. Each is a short cut, and `registration` has a fallback.

If a release of torch drops one of these names, importing this module fails, and the package takes
the public route: the same results, at a higher fixed cost for each call.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

from torch import Tensor
from torch import _assert_async as assert_on_device
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _are_functorch_transforms_active,
    _dispatch_keys,
    _dispatch_tls_local_include_set,
)
from torch.autograd import Function, forward_ad, profiler
from torch.overrides import has_torch_function

__all__ = ["apply_function", "assert_on_device", "is_plain_call", "is_transformed"]

_PLAIN = [
    f"{layer}{device}" for layer in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")
]
_KEYS = (getattr(DispatchKey, name) for name in (*_PLAIN, "ADInplaceOrView", "BackendSelect"))
_UNUSUAL = ~reduce(or_, map(DispatchKeySet, _KEYS)).raw_repr()


def is_plain_call(tensors: Sequence[Tensor | list[Tensor] | None]) -> bool:
    """True if the dispatcher would only pass the call on, which costs more than a small kernel.

    Modes, transforms, tracing, subclasses and lazy tensors each show as a dispatch key.
    """
    if profiler._is_profiler_enabled or forward_ad._current_level >= 0:
        return False
    keys, last = _dispatch_tls_local_include_set().raw_repr(), None
    for x in tensors:
        if x is None or x is last:
            continue
        if not isinstance(x, list):
            keys, last = keys | _dispatch_keys(x).raw_repr(), x
        elif not is_plain_call(x):
            return False
    return not keys & _UNUSUAL and not has_torch_function(tensors)


def is_transformed() -> bool:
    """True under `torch.func` or forward mode, where `requires_grad` misses some derivatives."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def apply_function(function: type[Function], args: tuple[Any, ...]) -> Any:
    """`function.apply(*args)` for a plain call, without its slow look at the signature."""
    return super(Function, function).apply(*args)  # type: ignore[misc]


# These two read flags that cannot be imported by name: fail now if one is gone.
is_plain_call(())
is_transformed()
