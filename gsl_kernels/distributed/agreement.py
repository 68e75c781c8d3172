"""Before any block moves, the ranks check that they all make the same, valid call."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass
class Call:
    """What a rank tells the others, and hears from them."""

    numbers: dict[str, int]
    """This rank's own, such as its count of rows."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """These must be the same on all ranks, but for the rows of a tensor."""
    gathered: dict[str, list[int]] = field(default_factory=dict)
    """Each of `numbers` on every rank, once they have agreed."""


def _describe(x: Any) -> str:
    if not isinstance(x, Tensor):
        return repr(x)
    grad = " with gradient" * (x.requires_grad and torch.is_grad_enabled())
    return f"{x.dtype}{[*x.shape[:-2], 'rows', x.shape[-1]]}{grad}"


@contextmanager
def agree(group: Any, like: Tensor, *names: str) -> Iterator[Call]:
    """Wraps a rank's checks, which fill in the call; `names` are those of its numbers.

    If any rank's checks raise, or the calls differ, all ranks raise, so none is left waiting.
    """
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group first, under torchrun")
    call, failure = Call(dict.fromkeys(names, -1)), None
    try:
        yield call
    except (ValueError, TypeError, IndexError) as error:
        failure = error
    text = ", ".join(f"{name}={_describe(x)}" for name, x in call.arguments.items())
    message = [failure is not None, crc32(text.encode()), *call.numbers.values()]
    own = torch.tensor(message, device=like.device if isinstance(like, Tensor) else "cpu")
    messages = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(messages, own, group)
    failed, texts, *columns = torch.stack(messages, 1).tolist()
    if failure is not None:
        raise failure
    if any(failed):
        raise ValueError(f"rank {failed.index(1)} was given a bad argument: see its error")
    if len(set(texts)) > 1:
        raise ValueError(f"the ranks must make the same call, but not all have this one's: {text}")
    call.gathered = dict(zip(names, columns, strict=True))
