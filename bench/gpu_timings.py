"""The measuring stages of gpu.py: `gpu_timings.py STAGE FILE` appends JSON lines to FILE.

Each measurement is noted as unfinished before it starts, and a stage skips what FILE already has.
So after a crash, a hang or a GPU fault, running the stage again goes on with the next one.
"""

import faulthandler
import json
import os
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch

import gsl_kernels as gk
from gpu import interpreter, tunings
from gpu_cases import (
    BACKENDS,
    CASES,
    CAUSAL,
    DEVICE,
    KNN,
    REHEARSAL,
    TUNED_ON,
    Methods,
    ours,
    randn,
    toy,
    training,
)
from gpu_results import UNFINISHED, read
from gsl_kernels.backends.triton import tuning

TUNING = tuning.tuning_for(DEVICE)


class Task(NamedTuple):
    case: str
    method: str
    run: Callable[[], dict[str, Any]]
    """Gives the fields to record."""


def synchronize() -> None:
    if not REHEARSAL:
        torch.cuda.synchronize()


def timed(function: Callable[[], Any]) -> dict[str, float]:
    """Medians of single calls from an idle GPU: until it is done, and until the host is."""
    times: list[tuple[float, float]] = []
    for _ in range(1 if REHEARSAL else 26):
        synchronize()
        start = time.perf_counter()
        function()
        returned = time.perf_counter()
        synchronize()
        times.append((time.perf_counter() - start, returned - start))
        if len(times) > 3 and sum(total for total, _ in times[1:]) > 0.3:
            break
    total, host = (1000 * statistics.median(x) for x in zip(*(times[1:] or times), strict=True))
    return {"ms": total, "host ms": host}


class Inputs:
    """Builds a case's methods when they are first needed, and holds one case at a time."""

    def __init__(self) -> None:
        self.case, self.methods = "", Methods()

    def __call__(self, case: str) -> Methods:
        if case != self.case:
            self.case, self.methods = "", {}
            torch.manual_seed(0)
            self.case, self.methods = case, CASES[case].build()
        return self.methods


inputs = Inputs()


def each_method(file: Path, stage: str, case: str, act: Callable[..., Any]) -> Iterator[Task]:
    """Building the inputs is a task too, as it may fail. It records the methods' names."""
    yield Task(case, "inputs", lambda: {"methods": list(inputs(case))})
    for name in read(file)[stage, case, "inputs"].get("methods", ()):
        yield Task(case, name, lambda name=name: act(name, inputs(case)[name]))


def peak_memory(backend: str) -> dict[str, float]:
    """With the inputs and their gradients."""
    before = torch.cuda.memory_allocated()
    if not REHEARSAL:
        torch.cuda.reset_peak_memory_stats()
    features = (randn(toy(1_000_000), toy(64)) for _ in range(3))
    training(ours(gk.topk_attention, k=16), *features)[backend]()
    return {"GB": (torch.cuda.max_memory_allocated() - before) / 1e9}


def kernel_times(case: str, backend: str) -> dict[str, Any]:
    kinds = torch.profiler.ProfilerActivity
    step, shares = inputs(case)[backend], dict[str, float]()
    with torch.profiler.profile(activities=[kinds.CPU if REHEARSAL else kinds.CUDA]) as profile:
        step()
        synchronize()
    for event in profile.key_averages():
        if event.device_time_total:
            name = "".join(re.findall(r"\w+_kernel", event.key)[:1]) or event.key[:30]
            shares[name] = shares.get(name, 0) + event.device_time_total / 1000
    return {"kernels": shares}


def compare(file: Path) -> Iterator[Task]:
    for case in CASES:
        yield from each_method(file, "compare", case, lambda _, function: timed(function))
        if goals := CASES[case].goals:
            yield Task(case, "goals", lambda goals=goals: {"goals": goals})
    for backend in BACKENDS:
        case = "peak memory of attention on 1,000,000 nodes (goal: 4 GB)"
        yield Task(case, backend, partial(peak_memory, backend))
        for case in (KNN, CAUSAL):
            yield Task(f"kernels of {case}", backend, partial(kernel_times, case, backend))


def variants() -> Iterator[tuple[str, str, Any]]:
    """A field of the tuning, a case, and a value: its default first, and then each candidate."""
    for field, cases in TUNED_ON.items():
        values = list(dict.fromkeys([getattr(TUNING, field), *tunings.CANDIDATES[field]]))
        yield from ((field, case, value) for case in cases for value in values[: toy(9, 2)])


def tuned(case: str, field: str, value: Any) -> Callable[[], Any]:
    return tunings.forced(TUNING._replace(**{field: value}))(inputs(case)["triton"])


@cache
def expected(case: str) -> torch.Tensor:
    return as_tensor(inputs(case)["triton"]())


def as_tensor(result: Any) -> torch.Tensor:
    return (result.values if isinstance(result, gk.TopK) else result).float()


def try_variant(field: str, case: str, value: Any) -> dict[str, Any]:
    """Sums in another order may swap near-ties, and nothing more."""
    want, step = expected(case), inputs(case)["triton"]
    with tunings.forced(TUNING._replace(**{field: value})):
        close = torch.isclose(as_tensor(step()), want, rtol=0.02, atol=0.02)
        assert close.float().mean() > 0.999, "this tuning changes the result"
        return {"field": field, "value": value, "default": value == getattr(TUNING, field)} | timed(
            step
        )


def sweep(file: Path) -> Iterator[Task]:
    for field, case, value in variants():
        label = f"{field}={value if isinstance(value, int) else tuple(value)}"
        yield Task(case, label, partial(try_variant, field, case, value))


def precompile(file: Path, share: int, shares: int) -> Iterator[Task]:
    """Fills Triton's cache while the tests run. This process takes one share of the work."""

    def call(name: str, function: Callable[[], Any]) -> dict[str, Any]:
        if name.startswith((*BACKENDS, "FlashLib")):
            function()
        return {}

    for case in list(CASES)[share::shares]:
        yield from each_method(file, "precompile", case, call)
    for field, case, value in list(variants())[share::shares]:
        run = partial(lambda *args: call("triton", tuned(*args)), case, field, value)
        yield Task(case, f"{field}={value}", run)


def exercise(file: Path) -> Iterator[Task]:
    """Every kernel, on inputs small enough for compute-sanitizer, beside the chunked back end."""
    n, eager = toy(300, 140), {"large_keys": 0, "large_reuse": 0, "large_work": 0, "small_keys": 0}
    ptr, x = torch.tensor([0, 1, 1, 40, n], device=DEVICE), randn(n, 16).mul(2).round()
    copies, sparse = x[torch.arange(toy(2400, 40)) % 2], x.relu().to_sparse()
    crowded = eager | {"spare_words": 0, "split_keys": 1200}

    def attend(x: torch.Tensor, k: int, **options: Any) -> Callable[[str], Any]:
        def step(backend: str) -> Any:
            leaf = x.clone().requires_grad_()
            out = gk.topk_attention(leaf, leaf, leaf, k, backend=backend, **options)
            return out, torch.autograd.grad(out.sum(), leaf)

        return step

    def on_sparse(backend: str) -> Any:
        leaf = sparse.clone().requires_grad_()
        top = gk.topk(leaf, leaf, 2, backend=backend)
        again = gk.edge_scores(leaf, leaf, top.indices, backend=backend)
        return again, torch.autograd.grad(again.sum(), leaf)[0].to_dense()

    def on_threshold(backend: str) -> Any:
        return gk.threshold_graph(x, x, 0.5, "dot", store=False, backend=backend) @ x

    def on_grid(backend: str) -> Any:  # whole numbers, so that every back end sees the same ties
        return gk.fps((4 * x).round(), ratio=0.2, random_start=False, backend=backend)

    paths = {
        "small graphs": ({}, attend(x, 4, ptr=ptr, exclude_self=True)),
        "screen": (eager, attend(x.bfloat16(), 4, is_causal=True, attn_mask=x[:, 0] > -2)),
        "masked screen": (eager, attend(x, 65, attn_mask=x @ x.T, normalize="sparsemax")),
        "overflow": (crowded, attend(copies, 1, score="l2")),
        "products": (eager, attend(x.double(), 4)),
        "large k": (eager, lambda backend: gk.topk(x[:9], x, 130, backend=backend).values),
        "sparse features": ({}, on_sparse),
        "threshold graph": ({}, on_threshold),
        "farthest points": ({}, on_grid),
    }

    def check(backend: str, changes: dict[str, Any], step: Callable[[str], Any]) -> dict[str, Any]:
        with tunings.forced(TUNING._replace(**changes)), tunings.recording() as names:
            got = step(backend)
        torch.testing.assert_close(got, step("chunked"), rtol=0.05, atol=0.05)
        return {"launched": sorted(set(names))}

    for case, (changes, step) in paths.items():
        yield from (Task(case, x, partial(check, x, changes, step)) for x in BACKENDS)


def perform(stage: str, tasks: Iterator[Task], file: Path, seconds_each: float) -> None:
    """Exits with status 3 if a task leaves the GPU unusable, and 1 if one hangs."""

    def record(task: Task, **fields: Any) -> None:
        line = json.dumps({"stage": stage, "case": task.case, "method": task.method, **fields})
        with file.open("a") as lines:
            lines.write(line + "\n")

    done = set(read(file))
    for task in tasks:
        if (stage, task.case, task.method) in done:
            continue
        print(f"{stage}: {task.case}: {task.method}", flush=True)
        record(task, error=UNFINISHED)
        faulthandler.dump_traceback_later(seconds_each, exit=True)
        try:
            fields = task.run()
            synchronize()
            record(task, **fields)
        except Exception as error:
            record(task, error=f"{type(error).__name__}: {error}", traceback=traceback.format_exc())
            traceback.print_exc()
            try:
                synchronize()
            except RuntimeError:
                os._exit(3)
    faulthandler.cancel_dump_traceback_later()


def main(stage: str, file: str, *args: str) -> None:
    """`stage` names a function above, and may go on with a dash and a label."""
    stages = {x.__name__: x for x in (compare, sweep, precompile, exercise)}
    tasks = stages[stage.partition("-")[0]](Path(file), *map(int, args))
    torch.manual_seed(0)
    compiled = stage in ("compare", "sweep") and not REHEARSAL
    with interpreter.interpreting() if REHEARSAL else nullcontext():
        perform(stage, tasks, Path(file), 30 if compiled else 120)


if __name__ == "__main__":
    main(*sys.argv[1:])
