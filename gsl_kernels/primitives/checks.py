"""Checks of types and shapes. Those that read a tensor's values are in `indices`."""

from collections.abc import Collection, Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)

MAX_KEYS = 2**31 - 2**16
"""Keys in one head: the kernels hold an index in 31 bits, and step a block past the last."""


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives products of `x`, or None where it does not apply."""
    device = "cpu" if x.is_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return None


def check_tensor(
    name: str,
    x: object,
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    sparse: bool = False,
) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {tuple(dtypes)}, got {x.dtype}")
    if x.is_nested or (x.layout != torch.strided and not sparse):
        raise TypeError(f"{name} must be an ordinary dense tensor, not a sparse or nested one")
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on {device}, like the other inputs, got {x.device}")


def check_features(name: str, x: Tensor, query: Tensor | None = None, sparse: bool = False) -> None:
    """`x` is `[..., rows, features]`, with the device and dtype of `query` if that is given."""
    check_tensor(name, x, FLOATS, None if query is None else query.device, sparse)
    if x.dim() < 2:
        raise ValueError(f"{name} must have shape [..., rows, features], got {list(x.shape)}")
    if query is None or x.dtype == query.dtype:
        return
    if not (autocast_dtype(x) and autocast_dtype(query)):
        raise TypeError(f"{name} must have the dtype of query, {query.dtype}, got {x.dtype}")


def check_key_count(m: int) -> None:
    """While tracing, a comparison would put a bound on the size: the op checks it when it runs."""
    if not torch.compiler.is_compiling() and m > MAX_KEYS:
        raise ValueError(f"key must have at most {MAX_KEYS} rows, got {m}")


def check_vector(
    name: str,
    x: Tensor,
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    length: int | None = None,
) -> None:
    check_tensor(name, x, dtypes, device)
    if x.dim() != 1 or (length is not None and x.shape[0] != length):
        wanted = "one dimension" if length is None else f"shape [{length}]"
        raise ValueError(f"{name} must have {wanted}, got shape {list(x.shape)}")


def check_edge_index(
    edge_index: Tensor, name: str = "edge_index", device: torch.device | None = None
) -> None:
    check_tensor(name, edge_index, INTEGERS, device)
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"{name} must have shape [2, edges], got {list(edge_index.shape)}")


def check_broadcast(name: str, x: Tensor, shape: Sequence[int]) -> None:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.dim() > len(shape) or any(have != 1 and have != want for have, want in pairs):
        raise ValueError(f"{name} must broadcast to {list(shape)}, got shape {list(x.shape)}")


def check_count(name: str, value: int, least: int) -> int:
    """Returns `value` as a plain integer."""
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
        value = int(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return value


def check_number(name: str, value: object) -> None:
    if type(value) is float:
        return
    if isinstance(value, bool) or not isinstance(value, (int, float, Real, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def check_fraction(name: str, value: float) -> None:
    check_number(name, value)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def check_recall(recall: float | None) -> float:
    """Returns it as a float, which is 1 for None."""
    if recall is None:
        return 1.0
    check_number("recall", recall)
    if not 0 < recall <= 1:
        raise ValueError(f"recall must be above 0 and at most 1, such as 0.99, got {recall}")
    return float(recall)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
