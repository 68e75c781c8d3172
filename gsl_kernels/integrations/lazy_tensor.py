"""A tensor that takes no memory until it is read, and is an ordinary tensor from then on.

torch and transformers pass n×m weights and masks around by convention, and seldom look at them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "requires_grad")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}


class LazyTensor(Tensor):
    """Has a shape, a dtype and a device. Any other use calls `build`, once.

    Beneath it lies an empty sparse tensor. That has no storage, so code that goes straight for the
    memory, such as `x.data = lazy`, raises where it would otherwise crash or read wrong values.
    """

    build: Callable[[], Tensor]
    dense: Tensor | None

    def __new__(cls, build: Callable[[], Tensor], shape: Sequence[int], like: Tensor) -> Any:
        empty = torch.zeros(shape, dtype=like.dtype, device=like.device, layout=torch.sparse_coo)
        # Unlike `as_subclass`, this takes a sparse tensor. The result is no parameter.
        self: Any = nn.Parameter.__new__(cls, empty, requires_grad=False)
        self.build, self.dense = build, None
        return self

    def read(self) -> Tensor:
        """The values, with this tensor's place in the autograd graph, whatever the grad mode."""
        if self.dense is None:
            with torch.inference_mode(False), torch.enable_grad():
                self.dense = _Build.apply(self)
        return self.dense

    def become_dense(self) -> Tensor:
        """Turns this very object into the ordinary tensor, unless torch holds a reference to it."""
        dense = self.read()
        with suppress(RuntimeError):
            _without_override(torch.utils.swap_tensors, self, dense)
            vars(dense).clear()  # now the empty shell, which refers to itself
            return self
        return dense

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Calls from Python."""
        kwargs = kwargs or {}
        if func in _NEED_NO_VALUES:
            return _without_override(func, *args, **kwargs)
        if func in (Tensor.to, Tensor.contiguous) and not any(torch.is_tensor(x) for x in args[1:]):
            probe = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            if "memory_format" not in kwargs and func(probe, *args[1:], **kwargs) is probe:
                return args[0]
        return func(*_replace(args, cls.become_dense), **_replace(kwargs, cls.become_dense))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Calls from torch's C++, which get past `__torch_function__`."""
        return func(*_replace(args, cls.read), **_replace(kwargs or {}, cls.read))


def _without_override(func: Any, *args: Any, **kwargs: Any) -> Any:
    return Tensor.__torch_function__(func, (), args, kwargs)


def _replace(x: Any, read: Callable[[Any], Tensor]) -> Any:
    """`x`, with `read` applied to each lazy tensor in it."""
    if type(x) is dict and any(isinstance(name, str) for name in x):  # not deepcopy's memo
        return {name: _replace(item, read) for name, item in x.items()}
    if type(x) in (tuple, list):
        return type(x)(_replace(item, read) for item in x)
    return read(x) if isinstance(x, LazyTensor) else x


class _Build(Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyTensor) -> Tensor:
        return lazy.build()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
