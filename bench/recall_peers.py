"""Approximate peers, each searched for its quickest setting that reaches a recall.

A peer is a generator of `Run`s: the neighbours that it finds for the checked rows, and the seconds
that it takes for all rows, building included. `open_cases(seconds)` gives the (k, recall) for which
no peer is yet known to be that quick, so that hopeless settings are skipped.
"""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import faiss
import numpy as np
import pipnn
import torch
from pynndescent import NNDescent

OpenCases = Callable[[float], list[tuple[int, float]]]
Recall = Callable[[np.ndarray, int], float]
"""Of the checked rows' neighbours, which may include the rows themselves, at some k."""


class Run(NamedTuple):
    setting: str
    seconds: float
    neighbours: np.ndarray


class Task(NamedTuple):
    x: np.ndarray
    checked: np.ndarray
    recall: Recall
    open_cases: OpenCases


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    begin = perf_counter()
    return call(), perf_counter() - begin


def best_of(call: Callable[[], Any]) -> tuple[Any, float]:
    """Repeats a quick call, up to three times."""
    runs = [timed(call)]
    while len(runs) < 3 and sum(seconds for _, seconds in runs) < 3:
        runs.append(timed(call))
    return min(runs, key=lambda run: run[1])


def _faiss_runs(task: Task, index: Any, built: float, knob: str, label: str) -> Iterator[Run]:
    """Queries are independent, so their time is that of every 20th row, times 20."""
    for k, recall in task.open_cases(built):
        effort, share = 1 if knob == "nprobe" else k + 1, task.x[::20].copy()
        while effort < 4096:
            faiss.ParameterSpace().set_index_parameter(index, knob, effort)
            found = index.search(task.x[task.checked], k + 1)[1]
            if task.recall(found, k) >= recall:
                seconds = best_of(lambda: index.search(share, k + 1))[1]  # noqa: B023
                yield Run(f"{label}, {knob} {effort}", built + 20 * seconds, found)
                break
            effort += max(1, effort // 6)


def faiss_ivf(task: Task) -> Iterator[Run]:
    n, dim = task.x.shape
    faiss.knn(task.x[:100], task.x[:10_000], 1)  # starts its threads
    for lists in (int(n**0.5), int(3 * n**0.5)):
        index = faiss.IndexIVFFlat(faiss.IndexFlatL2(dim), dim, lists)
        index.cp.niter, index.cp.max_points_per_centroid = (
            6,
            40,
        )  # quicker overall than its defaults
        built = timed(lambda: (index.train(task.x), index.add(task.x)))[1]  # noqa: B023
        yield from _faiss_runs(task, index, built, "nprobe", f"{lists} lists")


def faiss_hnsw(task: Task) -> Iterator[Run]:
    index = faiss.IndexHNSWFlat(task.x.shape[1], 16)
    built = timed(lambda: index.add(task.x))[1]
    yield from _faiss_runs(task, index, built, "efSearch", "M 16")


def nn_descent(task: Task) -> Iterator[Run]:
    def search(x: np.ndarray, width: int) -> np.ndarray:
        options = {"random_state": 0, "n_jobs": torch.get_num_threads()}
        return NNDescent(x, n_neighbors=width, **options).neighbor_graph[0]

    search(task.x[:20_000], 10)  # compiles
    seconds = 0.0
    for width in (11, 16, 22, 31, 45, 64, 91, 128):
        if any(k < width for k, _ in task.open_cases(seconds)):
            found, seconds = best_of(lambda: search(task.x, width))  # noqa: B023
            yield Run(f"{width} neighbours", seconds, found[task.checked])


def pip_nn(task: Task) -> Iterator[Run]:
    seconds = 0.0
    for k in sorted({k for k, _ in task.open_cases(0)}):
        if any(own == k for own, _ in task.open_cases(seconds)):
            options = {"beam_L": max(64, k + 1), "n_jobs": torch.get_num_threads()}
            (found, _), seconds = timed(lambda: pipnn.self_knn_graph(task.x, k, **options))  # noqa: B023
            yield Run(f"{k} neighbours", seconds, found[task.checked].astype(np.int64))


PEERS = {
    "FAISS IVF": faiss_ivf,
    "PyNNDescent": nn_descent,
    "FAISS HNSW": faiss_hnsw,
    "pipnn": pip_nn,
}
