"""A tensor that takes no memory until it is read.

Host libraries pass n×m masks and weights around by convention, and seldom look at them.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Self = TypeVar("Self", bound="Deferred")


class Deferred(Tensor):
    """Has a shape, a dtype and a device. Any operation on it calls `build`, once."""

    _build: Callable[[], Tensor]
    _dense: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(
        cls: type[Self],
        build: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._build, self._dense = build, None
        return self

    def _read(self) -> Tensor:
        if self._dense is None:
            with torch.no_grad():
                self._dense = self._build()
        return self._dense

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Deferred, Deferred._read, (args, kwargs or {}))
        return func(*args, **kwargs)

    # These read memory directly, not through an operator.

    def numpy(self, *, force: bool = False) -> Any:
        return self._read().numpy(force=force)

    def tolist(self) -> Any:
        return self._read().tolist()

    def data_ptr(self) -> int:
        return self._read().data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._read().clone()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self._read())
