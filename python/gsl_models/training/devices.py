"""The device to train on, and its random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def find_device(device: str | torch.device | None) -> torch.device:
    """The device asked for, or the best one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"device {str(device)!r} cannot be used: {cause}") from error


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the generators of the CPU and of `device` for the block, and then restores them.

    `torch.manual_seed` would also reseed every other accelerator, for good.
    """
    devices, kind = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    with torch.random.fork_rng(devices, device_type=kind):
        torch.default_generator.manual_seed(int(seed))
        if devices:
            state = torch.Generator(device).manual_seed(int(seed)).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
