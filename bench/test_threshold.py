"""Threshold graphs, sparse features and `ties="all"`, beside dense and chunked torch and SciPy."""

from math import inf

import pytest
import torch
from scipy.sparse import csr_matrix
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

import gsl_kernels as gk
import inputs
from peers import CHUNK, OURS, chunked_topk

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")


def _ours(query, key, eps, x, score, batch):
    graph = gk.threshold_graph(query, key, eps, score, batch=batch)
    return gk.evaluate(graph.lazy @ x, graph.lazy.degree(), graph.lazy.squared_norm())


def _sums(query, key, eps, x):
    matrix = torch.threshold(query @ key.T, eps, 0.0)
    return matrix @ x, matrix.sum(1), matrix.square().sum(1)


def _unit(x, score):
    if isinstance(score, str):
        return normalize(x)
    return normalize(x[:, None] * score.weight, dim=-1).flatten(1) / score.heads**0.5


def _peer(parts):
    """A peer that takes `parts` of the unit rows of each graph."""

    def run(query, key, eps, x, score, batch):
        unit = _unit(query, score)
        sides = unit, unit if key is query else _unit(key, score), x
        graphs = [sides]
        if batch is not None:
            graphs = zip(*(side.split(batch.bincount().tolist()) for side in sides), strict=True)
        found = [sums for q, k, v in graphs for sums in parts(q, k, eps, v)]
        return [torch.cat(column) for column in zip(*found, strict=True)]

    return run


def _chunks(query, key, eps, x):
    rows = query.split(max(1, CHUNK // 4 // len(key)))  # a quarter: each has several temporaries
    if len(rows) == 1:
        return [_sums(query, key, eps, x)]
    return [checkpoint(_sums, q, key, eps, x, use_reentrant=False) for q in rows]


THRESHOLD = {OURS: _ours, "dense": _peer(lambda *args: [_sums(*args)]), "chunked": _peer(_chunks)}
CASES = [  # n, keys, d, share of the pairs kept, graphs
    (200, None, 16, 0.5, 1),
    (2700, None, 16, 0.5, 1),
    (2700, None, 64, 0.5, 1),
    (8000, None, 64, 0.5, 1),
    (8000, None, 64, 0.002, 1),
    (3000, None, 512, 0.5, 1),
    (20_000, 700, 96, 0.5, 1),
    (4000, None, 64, 0.5, 100),
    (6400, None, 64, 0.5, 16),
]


def _measure_sums(measure, case, name, query, key, eps, score="cosine", batch=None):
    x = torch.randn(key.shape[0], 16, requires_grad=True)
    learned = [query] if isinstance(score, str) else [score.weight]

    def run():
        sums = THRESHOLD[name](query, key, eps, x, score, batch)
        wanted = [*learned, x] if key is query else [*learned, key, x]
        return torch.autograd.grad(sums, wanted, [y.detach() for y in sums])

    measure(run, "threshold", case, name)


@pytest.mark.parametrize("name", THRESHOLD)
@pytest.mark.parametrize(("n", "m", "d", "share", "graphs"), CASES)
def test_threshold(measure, pytestconfig, n, m, d, share, graphs, name):
    n, d = inputs.draw(pytestconfig, n, d)
    query = torch.randn(n, d, requires_grad=True)
    key = query if m is None else torch.randn(m, d, requires_grad=True)
    with torch.no_grad():
        eps = float((normalize(query[:200]) @ normalize(key[-999:]).T).quantile(1 - share))
    batch = torch.randint(graphs, (n,)).sort().values if graphs > 1 else None
    case = f"n={n:,}" + f", {m} anchors" * bool(m) + f" in {graphs} graphs" * (graphs > 1)
    _measure_sums(
        measure, f"{case}, d={d}, {100 * share:g}% kept", name, query, key, eps, batch=batch
    )


@pytest.mark.parametrize("name", THRESHOLD)
def test_threshold_on_words(measure, pytestconfig, name):
    x = inputs.real("Cora words", pytestconfig.getoption("--root"))
    x, score = x.to_sparse_csr() if name == OURS else x, gk.scores.WeightedCosine(x.shape[1], 4)
    _measure_sums(measure, "Cora words, 4 heads, eps=0", name, x, x, 0.0, score)


def _scipy_topk(x, k):
    rows = torch.arange(x.shape[0]).split(max(1, CHUNK // x.shape[0]))
    keys = x.T.tocsr()
    return [torch.from_numpy((x[r[0] : r[-1] + 1] @ keys).toarray()).topk(k) for r in rows]


def _documents(n, words, length):
    """Words drawn by Zipf's law, less the 50 commonest."""
    col = torch.multinomial(1 / torch.arange(50.0, words + 50), n * length, replacement=True)
    index = torch.stack((torch.arange(n).repeat_interleave(length), col))
    entries = torch.sparse_coo_tensor(
        index, torch.rand(n * length), (n, words), check_invariants=True
    )
    return entries.coalesce().to_sparse_csr()


@pytest.mark.parametrize(
    ("data", "name"),
    [("Cora", "chunked"), *((data, name) for data in ("Cora", "Zipf") for name in (OURS, "SciPy"))],
)
def test_sparse_topk(measure, pytestconfig, data, name):
    n, k = inputs.draw(pytestconfig, 10_000, 16)
    if data == "Cora":
        case, x = "Cora words", inputs.real("Cora words", pytestconfig.getoption("--root"))
        dense, x = x, x.to_sparse_csr()
    else:
        case, x = f"{n:,} documents of 80 words from 50,000", _documents(n, 50_000, 80)
    matrix = csr_matrix((x.values(), x.col_indices(), x.crow_indices()), x.shape)
    run = {
        OURS: lambda: gk.topk(x, x, k),
        "SciPy": lambda: _scipy_topk(matrix, k),
        "chunked": lambda: chunked_topk(dense, dense, k, "dot"),
    }
    measure(run[name], "sparse topk", f"{case}, k={k}", name)


def _masked_attention(query, key, value, k):
    logits = query * query.shape[-1] ** -0.5 @ key.T
    level = logits.detach().topk(k).values[:, -1:]
    return logits.masked_fill(logits < level, -inf).softmax(-1) @ value


def _chunked_attention(query, key, value, k):
    rows = query.split(max(1, CHUNK // 4 // len(key)))
    return torch.cat(
        [checkpoint(_masked_attention, q, key, value, k, use_reentrant=False) for q in rows]
    )


TIES = {
    OURS: lambda *args: gk.topk_attention(*args, ties="all"),
    "dense": _masked_attention,
    "chunked": _chunked_attention,
}


@pytest.mark.parametrize("name", TIES)
@pytest.mark.parametrize("copies", [1, 3, 400])
def test_all_ties(measure, pytestconfig, copies, name):
    n, d = inputs.draw(pytestconfig, 4000, 32)
    query, key, value = torch.randn(3, n, d)
    tensors = [x.clone().requires_grad_() for x in (query, key[torch.arange(n) // copies], value)]

    def run():
        out = TIES[name](*tensors, 16)
        return torch.autograd.grad(out, tensors, out.detach())

    keys = "distinct keys" if copies == 1 else f"each key {copies} times"
    measure(run, "ties", f"n={n:,}, d={d}, k=16, {keys}", name)
