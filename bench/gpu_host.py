"""Times the host's share of a GPU step, with no GPU: `python bench/gpu_host.py`.

Triton's real launcher calls a stand-in for the driver, so the time is that of Python, torch and
Triton. A real driver adds a few microseconds for each launch. The CPU would really fill and copy
large tensors, so each step runs on small ones, under a tuning that keeps its launches the same.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["TRITON_INTERPRET"] = "0"
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch

import gsl_kernels as gk
from gpu import stand_in

EAGER = {"large_keys": 0, "large_work": 0, "processors": 1}
Step = Callable[[], Any]


def attention(*shape: int, dtype: torch.dtype, k: int, **options: Any) -> Step:
    inputs = [torch.empty(shape, dtype=dtype, requires_grad=True) for _ in range(3)]
    grad = torch.empty(shape, dtype=dtype)
    attend = partial(gk.topk_attention, *inputs, k, backend="triton", **options)
    return lambda: torch.autograd.grad(attend(), inputs, grad)


def causal(*shape: int) -> Step:
    return attention(*shape, dtype=torch.bfloat16, k=16, is_causal=True)


def graphs(count: int) -> Step:
    return attention(30 * count, 64, dtype=torch.float32, k=8, ptr=torch.arange(count + 1) * 30)


def search(n: int, m: int) -> Step:
    query, key = (torch.empty(rows, 128, dtype=torch.bfloat16) for rows in (n, m))
    return partial(gk.topk, query, key, 16, "l2", backend="triton")


def microseconds(step: Step) -> float:
    times = []
    for _ in range(500):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def main() -> None:
    torch.set_num_threads(1)
    stand_in.driver()
    cases = {
        "causal attention, 8 x 8 x 4,096 x 64": (
            causal(8, 8, 4096, 64),
            causal(1, 2, 64, 16),
            EAGER,
        ),
        "attention on 128 graphs of 30 nodes": (graphs(128), graphs(2), {}),
        "l2 top-k, 16,384 x 100,000": (search(16_384, 100_000), search(128, 128), EAGER),
    }
    for name, (full, small, changes) in cases.items():
        names = stand_in.launches(full)
        assert stand_in.launches(small, **changes) == names
        with stand_in.as_on_hopper(**changes):
            took = microseconds(small)
        own = sum(not launch.startswith("aten::") for launch in names)
        print(f"{name:38} {took:5.0f} us, {own} Triton and {len(names) - own} torch launches")


if __name__ == "__main__":
    main()
