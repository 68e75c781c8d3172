"""Times `recall=`, `start=` and exact search on large real data, and prints Markdown tables.

python bench/recall.py peers pca pixels glove patches words
python bench/recall.py warm pca pixels glove
python bench/recall.py exact pca pixels
python bench/recall.py growth
"""

import argparse
from functools import partial
from math import inf
from statistics import geometric_mean

import faiss
import numpy as np
import torch
from torch import Tensor

import gsl_kernels as gk
from gsl_models.memory import MB, peak_extra_mb
from inputs import real_rows, shifted_images
from recall_peers import PEERS, Task, best_of, timed

KS, RECALLS = (10, 30, 90), (0.95, 0.99)


def rows_of(name: str) -> Tensor:
    """The sets of `real_rows`, and two on which nothing was tuned."""
    if name == "patches":  # a 10 × 11 window from each of two places in 45,000 images
        images = real_rows("pixels").view(-1, 28, 28)[:45_000]
        return torch.cat([images[:, 6:16, 8:19], images[:, 13:23, 9:20]]).flatten(1)
    if name == "words":  # the commonest words, in fewer dimensions and of unequal lengths
        return real_rows("glove")[:123_000, :29].contiguous()
    return real_rows(name)


class Truth:
    """The true neighbours of 2,000 random rows, by direct differences and without self."""

    def __init__(self, x: Tensor) -> None:
        self.x, self.rows = x, torch.randperm(len(x))[:2000]
        self.scores = gk.topk(x, x, max(KS), "l2", rows=self.rows, exclude_self=True).values

    def recall(self, neighbours: np.ndarray | Tensor, k: int) -> float:
        """A neighbour counts if it is as near as the k-th."""
        found = torch.as_tensor(neighbours).long()[:, : k + 1]
        found = found.where(found != self.rows[:, None], -1)
        scores = gk.edge_scores(self.x, self.x, found, "l2", rows=self.rows)
        return float(
            (scores >= self.scores[:, k - 1, None] * 1.00001).sum(1).clamp(max=k).sum()
        ) / (k * len(found))


def ours(
    x: Tensor, k: int, recall: float | None, start: Tensor | None = None
) -> tuple[gk.TopK, float]:
    """The result, and its seconds."""
    search = partial(gk.topk, x, x, k, "l2", exclude_self=True, recall=recall, start=start)
    return best_of(search)


def show(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in cells),
        "|",
        flush=True,
    )


def against_peers(name: str) -> list[float]:
    x = rows_of(name)
    truth = Truth(x)
    best = {(k, recall): (inf, "none") for k in KS for recall in RECALLS}

    def open_cases(seconds: float) -> list[tuple[int, float]]:
        return [case for case, (least, _) in best.items() if least > seconds]

    task = Task(x.numpy(), truth.rows.numpy(), truth.recall, open_cases)
    for peer, runs in PEERS.items():
        for setting, seconds, found in runs(task):
            reached = {k: truth.recall(found, k) for k in KS if k < found.shape[1]}
            print(f"<!-- {name}: {peer}, {setting}: {seconds:.2f} s, {reached} -->", flush=True)
            for k, recall in open_cases(seconds):
                if reached.get(k, 0) >= recall:
                    best[k, recall] = seconds, f"{peer}, {setting}"
    ratios = []
    for (k, recall), (peer_seconds, peer) in best.items():
        top, seconds = ours(x, k, recall)
        ratios.append(peer_seconds / seconds)
        reached = truth.recall(top.indices[truth.rows], k)
        show(name, k, recall, reached, seconds, peer, peer_seconds, ratios[-1])
    return ratios


def warm(name: str) -> None:
    """Every feature of every row moves by 2% of that feature's standard deviation."""
    x = rows_of(name)
    moved = x + 0.02 * x.std(0) * torch.randn_like(x)
    truth = Truth(moved)
    for recall in RECALLS:
        before, cold = ours(x, 15, recall)
        top, seconds = ours(moved, 15, recall, before.indices)
        show(name, recall, truth.recall(top.indices[truth.rows], 15), cold, seconds, cold / seconds)


def exact(name: str) -> None:
    """FAISS's time is that of every 10th row, times 10."""
    x = rows_of(name)
    peer = 10 * timed(lambda: faiss.knn(x[::10].contiguous().numpy(), x.numpy(), 16))[1]
    seconds = ours(x, 15, None)[1]
    show(name, seconds, peer, peer / seconds)


def growth() -> None:
    rows = shifted_images(1_050_000)[0]
    for recall in RECALLS:
        for x in (rows[:105_000], rows):
            (top, seconds), truth = ours(x, 15, recall), Truth(x)
            reached = truth.recall(top.indices[truth.rows], 15)
            extra = peak_extra_mb(
                partial(gk.topk, x, x, 15, "l2", exclude_self=True, recall=recall)
            )
            needed = x.nbytes + top.values.nbytes + top.indices.nbytes
            show(len(x), recall, reached, seconds, (x.nbytes + extra * MB) / needed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["peers", "warm", "exact", "growth"])
    parser.add_argument("data", nargs="*")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.table == "growth":
        growth()
    elif arguments.table == "peers":
        ratios = [ratio for name in arguments.data for ratio in against_peers(name)]
        print(f"least {min(ratios):.2f}, geometric mean {geometric_mean(ratios):.2f}")
    else:
        for name in arguments.data:
            {"warm": warm, "exact": exact}[arguments.table](name)
