"""Learn a graph on scikit-learn's Digits, and time the op beside its dense version."""

import argparse
from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

import gsl_kernels as gk

from ..data import load_dataset
from ..memory import peak_extra_mb
from ..training import fit

K = 16
Attention = Callable[[Tensor], Tensor]


def _fused(x: Tensor) -> Tensor:
    return gk.topk_attention(x, x, x, K)


def _dense(x: Tensor) -> Tensor:
    scores = x @ x.T * x.shape[1] ** -0.5
    kept = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(K).indices, True)
    return scores.masked_fill(~kept, -torch.inf).softmax(1) @ x


def _measure(attention: Attention, x: Tensor) -> tuple[float, float | None]:
    """Seconds and megabytes for a forward and a backward pass."""

    def step() -> float:
        start = perf_counter()
        torch.autograd.grad(attention(x).sum(), x)
        return perf_counter() - start

    step()
    return median(step() for _ in range(9)), peak_extra_mb(step)


def _learn(args: argparse.Namespace) -> Tensor:
    """Trains and reports. Returns the scaled features."""
    digits = load_dataset("Digits")
    assert digits.split is not None
    data, split = digits.data, digits.split(args.seed)
    print(f"Digits: {len(data.x):,} images, no edges, {len(split.train)} training labels")
    learned, plain = (
        fit(name, data, args.seed, "cpu", split=split, preset="digits", progress=not args.quiet)
        for name in ("dgsln", "gcn")
    )
    print(f"  test accuracy with a learned graph (DGSLN)  {learned.test_score:.1%}")
    print(f"  test accuracy with no graph                 {plain.test_score:.1%}")
    assert learned.graph is not None and data.y is not None
    edges, weights = learned.graph.to_edge_index()
    weights = weights * (edges[0] != edges[1])
    share = weights[data.y[edges[0]] == data.y[edges[1]]].sum() / weights.sum()
    print(
        f"  {int(weights.count_nonzero()):,} edges; {share:.1%} of their weight joins like digits"
    )
    return learned.model.scaler(data.x)


def run(args: argparse.Namespace) -> None:
    """Runs `gslk demo`."""
    x = _learn(args).requires_grad_()
    print(f"\nTop-{K} attention over the images, forward and backward, on the CPU")
    times = []
    for name, attention in (("gsl_kernels", _fused), ("dense masked top-k", _dense)):
        seconds, megabytes = _measure(attention, x)
        memory = "not measured on this system" if megabytes is None else f"{megabytes:5.1f} MB"
        print(f"  {name:<20} time {1000 * seconds:6.1f} ms   peak memory {memory}")
        times.append(seconds)
    error = (_fused(x) - _dense(x)).detach().abs().max()
    print(f"  speed-up {times[1] / times[0]:.1f}x; outputs differ by at most {error:.0e}")
