"""`topk` beside FAISS, scikit-learn, SciPy's cKDTree and chunked torch, on a grid."""

from functools import partial
from typing import NamedTuple

import faiss
import pytest
import torch
from threadpoolctl import threadpool_limits

import gsl_kernels as gk
import inputs
import peers
from peers import OURS


class Case(NamedTuple):
    n: int
    m: int | None  # None: query is key
    d: int
    k: int
    score: str = "l2"
    data: str = "normal"
    dtype: str = "float32"
    heads: int = 0
    causal: bool = False
    one_thread: bool = False

    def label(self) -> str:
        extras = [
            self.data * (self.data != "normal"),
            self.dtype * (self.dtype != "float32"),
            f"{self.heads} heads" * bool(self.heads),
            "causal" * self.causal,
            "one thread" * self.one_thread,
        ]
        size = f"{self.n:,} × " + ("self" if self.m is None else f"{self.m:,}")
        return ", ".join([size, f"d={self.d}", f"k={self.k}", self.score, *filter(None, extras)])

    def peers(self) -> list[str]:
        plain = self.score.islower() and not self.heads and not self.causal
        metric = plain and self.score != "dot" and "16" not in self.dtype
        brute = self.n * (self.m or self.n) < 2e9  # beyond that only a tree is in the race
        applies = {
            "FAISS": plain and brute and self.dtype != "float64",
            "scikit-learn": metric and brute,
            "cKDTree": metric and self.score == "l2" and 0 < self.d <= 8,
            "chunked torch": brute,
        }
        return [name for name, does in applies.items() if does]


GRID = {
    "sizes": [
        Case(30, 30, 16, 4, "dot"),
        Case(100, None, 32, 8, "cosine"),
        Case(300, 300, 64, 8),
        Case(1000, 1000, 128, 16, "dot"),
        Case(1000, 1000, 1024, 16, "dot"),
        Case(2700, 2700, 16, 4, "dot"),
        Case(8000, 8000, 16, 4),
        Case(8000, 8000, 32, 8, "dot"),
        Case(8000, 8000, 64, 1, "dot"),
        Case(8000, 8000, 64, 16),
        Case(8000, None, 64, 16, "cosine"),
        Case(8000, 8000, 128, 32, "dot"),
        Case(5000, 5000, 64, 256, "dot"),
        Case(5000, 5000, 256, 64),
        Case(5000, 5000, 512, 16, "dot"),
        Case(4000, 4000, 1024, 16),
        Case(3000, 40_000, 128, 16),
        Case(2000, 40_000, 384, 10, "cosine"),
        Case(4000, None, 1024, 16, "cosine"),
        Case(1000, 200_000, 32, 8, "dot"),
        Case(200_000, 500, 32, 8),
        Case(1, 200_000, 64, 16, "dot"),
        Case(8, 200_000, 64, 16),
        Case(64, 100_000, 128, 16, "dot"),
        Case(4000, 4000, 64, 16, "dot", one_thread=True),
        Case(2500, 2500, 512, 16, one_thread=True),
    ],
    "scores and dtypes": [
        Case(5000, 5000, 32, 8, "Additive"),
        Case(5000, 5000, 32, 8, "WeightedCosine"),
        Case(2000, 2000, 32, 8, "WeightedL1"),
        Case(2000, 2000, 32, 8, "GATv2"),
        Case(5000, 5000, 64, 16, "dot", dtype="float16"),
        Case(5000, 5000, 64, 16, dtype="bfloat16"),
        Case(5000, 5000, 64, 16, dtype="float64"),
        Case(1024, 1024, 64, 16, "dot", heads=8),
        Case(2048, 2048, 64, 32, "dot", heads=4, causal=True),
    ],
    "data": [
        Case(0, None, 0, 16, "cosine", "Cora words"),
        Case(0, None, 0, 16, "l2", "Cora words"),
        Case(0, None, 0, 16, "l2", "Cora hidden"),
        Case(0, None, 0, 16, "l2", "Digits"),
        Case(0, None, 0, 16, "cosine", "PROTEINS"),
        Case(6000, 6000, 64, 16, "dot", "shuffled"),
        Case(6000, 6000, 64, 16, "dot", "sorted"),
        Case(6000, None, 64, 16, "l2"),
        Case(6000, None, 64, 16, "l2", "clustered"),
        Case(6000, None, 64, 16, "l2", "duplicates"),
        Case(4000, None, 256, 16, "cosine", "duplicates"),
    ],
    "few queries": [
        Case(1, 20_000, 64, 16, "dot"),
        Case(1, 500_000, 128, 16, "dot"),
        Case(3, 100_000, 96, 10),
        Case(16, 100_000, 64, 16, "dot"),
        Case(32, 100_000, 128, 16),
        Case(100, 50_000, 384, 10, "dot"),
        Case(200, 100_000, 64, 100, "dot"),
    ],
    "point clouds": [
        Case(1000, None, 3, 20, data="uniform"),
        Case(20_000, None, 3, 20, data="uniform"),
        Case(200_000, None, 3, 20, data="uniform"),
        Case(100_000, 100_000, 3, 1, data="clustered"),
        Case(100, 100_000, 3, 8, data="uniform"),
        Case(6000, None, 8, 8, data="uniform"),
        Case(60_000, None, 8, 8, data="uniform"),
    ],
}
FINDERS = {
    OURS: gk.topk,
    "FAISS": peers.faiss_topk,
    "scikit-learn": peers.sklearn_topk,
    "cKDTree": peers.tree_topk,
    "chunked torch": peers.chunked_topk,
}


@pytest.fixture
def threads(case):
    before = torch.get_num_threads()
    count = 1 if case.one_thread else before
    torch.set_num_threads(count)
    faiss.omp_set_num_threads(count)
    with threadpool_limits(count):
        yield count
    torch.set_num_threads(before)


def operands(case, config):
    if not case.n:
        x = inputs.real(case.data, config.getoption("--root"))
        return x, x, case._replace(n=len(x), d=x.shape[1])
    # Cases that differ only in scale or data move alike, so that they can be compared.
    factor, d, k = inputs.draw(config, 1000, case.d, case.k)
    n, m = (size and max(1, size * factor // 1000) for size in (case.n, case.m))
    case = case._replace(n=n, m=m, d=d if case.d > 16 else case.d, k=k)

    def make(rows):
        x = inputs.synthetic(case.data, rows * max(case.heads, 1), case.d)
        return (x.view(case.heads, rows, -1) if case.heads else x).to(getattr(torch, case.dtype))

    query = make(n)
    return query, query if m is None else make(m), case


@pytest.mark.parametrize(
    ("table", "case", "name"),
    [
        pytest.param(table, case, name, id=f"{table}-{case.label()}-{name}".replace("×", "x"))
        for table, cases in GRID.items()
        for case in cases
        for name in (OURS, *case.peers())
    ],
)
def test_topk(measure, pytestconfig, threads, table, case, name):
    query, key, case = operands(case, pytestconfig)
    score = case.score
    if not score.islower():
        heads = (4,) if score == "WeightedCosine" else ()
        score = getattr(gk.scores, score)(case.d, *heads).requires_grad_(False)
    causal = {"is_causal" if name == OURS else "causal": True} if case.causal else {}
    flops = 2 * query.numel() * key.shape[-2] if case.score.islower() and case.d > 8 else None
    call = partial(FINDERS[name], query, key, case.k, score, **causal)
    measure(call, table, case.label(), name, flops=flops, threads=threads)


LARGE_K = [  # queries, keys, d, and k's share of the keys
    (500, 20_000, 64, 0.03),
    (500, 20_000, 64, 0.25),
    (200, 20_000, 64, 1),
    (1000, 1000, 1024, 0.5),
    (100, 100, 16, 1),
    (20_000, 20, 16, 1),
    (1, 20_000, 64, 0.25),
    (1, 300_000, 16, 1),
]


@pytest.mark.parametrize("name", [OURS, "(q @ k.T).topk(k)"])
@pytest.mark.parametrize("shape", LARGE_K, ids=str)
def test_large_k(measure, pytestconfig, shape, name):
    n, m, d = inputs.draw(pytestconfig, *shape[:3])
    q, key, k = torch.randn(n, d), torch.randn(m, d), round(m * shape[3])
    call = (lambda: gk.topk(q, key, k)) if name == OURS else (lambda: (q @ key.T).topk(k))
    measure(call, "large k", f"{n:,} × {m:,}, d={d}, k={k:,}", name)


BATCHES = {
    "4,000 graphs of about 30": lambda: torch.randint(15, 46, (4000,)),
    "300 graphs of 1 to 3,000": lambda: (3000 ** torch.linspace(0, 1, 300) ** 4).long(),
}


@pytest.mark.parametrize("name", [OURS, "padded torch", "chunked torch", "FAISS"])
@pytest.mark.parametrize("graphs", BATCHES)
def test_batches(measure, pytestconfig, graphs, name):
    d, k = inputs.draw(pytestconfig, 32, 8)
    sizes = BATCHES[graphs]()
    if name == "padded torch" and sizes.max() > 1000:
        pytest.skip("padding needs 10 GB")
    batch = torch.repeat_interleave(sizes[torch.randperm(len(sizes))])
    x = torch.randn(len(batch), d)
    calls = {
        OURS: partial(gk.topk, x, x, k, batch=batch),
        "padded torch": partial(peers.padded_topk, x, batch, k),
    }
    call = calls.get(name) or partial(peers.looped_topk, FINDERS[name], x, batch, k)
    measure(call, "batches", f"{graphs}, d={d}, k={k}, dot", name)


@pytest.mark.parametrize("name", [OURS, "(q @ k.T).topk(k)"])
def test_tiny_call(measure, name):
    q, key = torch.randn(2, 30, 16)
    call = (lambda: gk.topk(q, key, 4)) if name == OURS else (lambda: (q @ key.T).topk(4))
    measure(call, "batches", "one graph of 30, d=16, k=4, dot", name)
