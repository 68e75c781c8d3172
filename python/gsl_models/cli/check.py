"""Check the installed back ends against the dense reference, on this machine's devices."""

import argparse
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from math import inf
from multiprocessing import get_context
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels import reference

from ..training.devices import find_device
from . import info

SAMPLED_ROWS = 12
"""The reference is dense, so it scores only so many queries."""


class Trial(NamedTuple):
    """A back end on a device. A GPU needs large inputs to reach its tensor cores."""

    backend: str
    device: str
    large: bool

    def size(self, large: int) -> int:
        return large if self.large else min(large, 70)

    def run(self, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        def moved(x: Any) -> Any:
            return x.to(self.device) if isinstance(x, Tensor) else x

        options = {name: moved(x) for name, x in options.items()}
        return op(*map(moved, args), backend=self.backend, **options)


def _sample(n: int) -> Tensor:
    return torch.linspace(0, n - 1, SAMPLED_ROWS).long()


def _agree(got: Any, want: Any, dtype: torch.dtype = torch.float32) -> None:
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4)
    assert_close(got, want, rtol=tolerance, atol=tolerance, check_dtype=False, check_device=False)


def _check_topk(trial: Trial, query: Tensor, key: Tensor, k: int, score: str) -> None:
    """Near-ties may come in either order, so it compares the scores of the keys."""
    top, rows = trial.run(gk.topk, query, key, k, score), _sample(len(query))
    scores, indices = reference.score_matrix(query[rows], key, score), top.indices.cpu()[rows]
    best = scores.topk(indices.shape[1]).values
    _agree((top.values.cpu()[rows], scores.gather(1, indices)), (best, best))
    assert (indices.sort().values.diff() > 0).all(), "a row holds one key twice"


def _check_attention(trial: Trial, shape: tuple[int, ...], dtype: Any, **options: Any) -> None:
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for _ in range(3)]
    rows, grad = _sample(shape[-2]), torch.zeros(shape, dtype=dtype)
    grad[..., rows, :] = torch.randn_like(grad[..., rows, :])
    out = trial.run(gk.topk_attention, *inputs, 16, **options).cpu()
    got = out[..., rows, :], *torch.autograd.grad(out, inputs, grad)

    # The same rows as a problem of their own, with every rule about keys in one mask.
    keys, mask = torch.arange(shape[-2]), options.get("attn_mask", torch.tensor(True))
    mask = mask.expand(*shape[:-1], len(keys))[..., rows, :]
    bias = mask if mask.is_floating_point() else torch.where(mask, 0.0, -inf)
    if options.get("is_causal"):
        bias = bias.masked_fill(keys > rows[:, None], -inf)
    if "ptr" in options:
        graph = torch.bucketize(keys, options["ptr"], right=True)
        bias = bias.masked_fill(graph != graph[rows, None], -inf)
    query, key, value = inputs
    out = reference.topk_attention(query[..., rows, :], key, value, 16, attn_mask=bias)
    _agree(got, (out, *torch.autograd.grad(out, inputs, grad[..., rows, :].double())), dtype)


def nearest_neighbours(trial: Trial) -> None:
    key = (torch.randn(trial.size(20_000), 128) + 10).bfloat16()
    _check_topk(trial, key[: trial.size(2000)], key, 16, "l2")


def duplicate_rows(trial: Trial) -> None:
    """A screen cannot tell them apart, and ties go to the lower index."""
    key = torch.randint(-3, 4, (trial.size(20_000), 128)).bfloat16()
    key[1::2] = key[0]
    query, rows = key[: trial.size(2000)], torch.arange(4)
    top = trial.run(gk.topk, query, key, 16, "l2")
    assert_close(top.indices.cpu()[rows], reference.topk(query[rows], key, 16, "l2")[1])


def one_query(trial: Trial) -> None:
    _check_topk(trial, torch.randn(1, 64), torch.randn(trial.size(20_000), 64), 16, "dot")


def many_features(trial: Trial) -> None:
    x = torch.randn(trial.size(400), 600)
    _check_topk(trial, x, x, 8, "cosine")


def large_k(trial: Trial) -> None:
    x = torch.randn(1000, 16, dtype=torch.float64)
    _check_topk(trial, x[:50], x, 140 if trial.large else 4, "l2")


def causal_attention(trial: Trial) -> None:
    _check_attention(trial, (2, 2, trial.size(2048), 64), torch.bfloat16, is_causal=True)


def padded_attention(trial: Trial) -> None:
    n = trial.size(2048)
    mask = (torch.arange(n) >= torch.tensor([[0], [n // 3]])).view(2, 1, 1, n)
    _check_attention(trial, (2, 2, n, 64), torch.bfloat16, is_causal=True, attn_mask=mask)


def biased_attention(trial: Trial) -> None:
    n = trial.size(2048)
    _check_attention(trial, (2, 2, n, 64), torch.bfloat16, attn_mask=torch.randn(n, n))


def small_graphs(trial: Trial) -> None:
    ptr = torch.randint(1, 60, (trial.size(3840) // 30,)).cumsum(0)
    ptr = torch.cat((ptr.new_zeros(1), ptr))
    _check_attention(trial, (int(ptr[-1]), 64), torch.float32, ptr=ptr)


def threshold_graph(trial: Trial) -> None:
    """Small integers keep every score clear of the threshold."""
    z, x = (torch.randint(-2, 3, (trial.size(300), d)).float().requires_grad_() for d in (24, 8))
    graph = trial.run(gk.threshold_graph, z, z, 0.5, "dot", store=False)
    outs = (
        (graph @ x.to(trial.device)).cpu(),
        reference.threshold_graph(z, z, 0.5, "dot").float() @ x,
    )
    got, want = ((out, *torch.autograd.grad(out, (z, x), x)) for out in outs)
    _agree(got, want)


def sparse_features(trial: Trial) -> None:
    x = (torch.rand(trial.size(300), 80) < 0.1).float()
    top = trial.run(gk.topk, x.to_sparse(), x.to_sparse(), 5)
    assert_close(top.indices.cpu(), reference.topk(x, x, 5)[1])


CHECKS = (
    *(nearest_neighbours, duplicate_rows, one_query, many_features, large_k, causal_attention),
    *(padded_attention, biased_attention, small_graphs, threshold_graph, sparse_features),
)


def failure_of(check: Callable[[Trial], None], trial: Trial) -> str | None:
    """The check's traceback, if it fails."""
    torch.manual_seed(0)
    try:
        check(trial)
    except Exception:
        return traceback.format_exc()
    return None


def _trials(backends: list[str], device: torch.device) -> list[Trial]:
    """Prints why it leaves out a back end, or raises if that one was asked for."""
    trials = []
    if unknown := set(backends) - set(gk.available_backends()):
        installed = ", ".join(gk.available_backends())
        raise ValueError(f"--backend must be one of {installed}, got {unknown.pop()!r}")
    for name in backends or gk.available_backends():
        where = torch.device("cpu") if name == "cpu" else device
        try:  # a call on no rows checks its arguments, and launches nothing
            nothing = torch.empty(0, 1, device=where)
            gk.topk(nothing, nothing, 1, backend=name)
        except ValueError as error:
            if backends:
                raise
            print(f"{name}: not checked: {error}")
            continue
        interpreted = name in ("triton", "cuda") and where.type == "cpu"
        trials.append(Trial(name, str(where), name != "chunked" and not interpreted))
    return trials


def run(args: argparse.Namespace) -> int:
    """Runs `gslk check`. A GPU fault spoils its process, so the checks run in another one."""
    device = find_device(args.device)
    info.run(args)
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        built = f"torch built for CUDA {torch.version.cuda}"
        print(f"{'device':<16} sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 30} GiB; {built}")
    print()
    new_worker = partial(ProcessPoolExecutor, 1, get_context("spawn"))
    trials, worker, failures = _trials(args.backend, device), new_worker(), []
    for trial in trials:
        print(f"{trial.backend} on {trial.device}: {gk.available_backends()[trial.backend]}")
        for check in CHECKS:
            name, start = check.__name__.replace("_", " "), perf_counter()
            print(f"  {name:<20}", end="", flush=True)
            result = worker.submit(failure_of, check, trial)
            failure = repr(result.exception()) if result.exception() else result.result()
            print(f"{'FAILED' if failure else 'ok':<7}{perf_counter() - start:5.1f} s")
            if failure:
                failures.append(f"\n{trial.backend} on {trial.device}, {name}:\n{failure}")
                worker.shutdown()
                worker = new_worker()
    worker.shutdown()
    count = len(trials) * len(CHECKS)
    print(*failures, f"\n{count - len(failures)} of {count} checks passed.", sep="\n")
    if failures:
        print("Please put all of this output in a bug report.")
    return int(bool(failures))
