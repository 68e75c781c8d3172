"""Point clouds and rows of few features, beside SciPy's cKDTree, fpsample, FAISS and torch."""

from functools import partial
from math import ceil, gamma, inf, nan, pi
from timeit import repeat

import pytest
import torch
from scipy.spatial import cKDTree
from torch.nn.functional import normalize
from torch_geometric.data import Data
from torch_geometric.utils import degree, to_undirected

import gsl_kernels as gk
import inputs
from gsl_kernels.integrations.pyg import KNNGraph
from peers import OURS, chunked_topk, faiss_topk, tree_topk


def _radius(n, d, neighbours):
    """That of a ball with so many of n points from the unit cube."""
    return (neighbours / n * gamma(d / 2 + 1)) ** (1 / d) / pi**0.5


def _cloud(config, n, d, graphs=1):
    """Uniform points, their batch, and a copy with the graphs moved apart, for one cKDTree."""
    (n,) = inputs.draw(config, n)
    x, batch = torch.rand(graphs * n, d), torch.arange(graphs).repeat_interleave(n)
    apart = x.clone()
    apart[:, 0] += 3 * batch
    label = f"{n:,} × {d}" if graphs == 1 else f"{graphs:,} clouds of {n:,} × {d}"
    return x, None if graphs == 1 else batch, apart, label


def _pairs(x, r):
    return cKDTree(x.detach().numpy()).query_pairs(r, output_type="ndarray")


def _distance_matrix(x, r):
    tree = cKDTree(x.numpy())
    return tree.sparse_distance_matrix(tree, r, output_type="ndarray")


def _graph(x, r, batch=None):
    return gk.threshold_graph(x, x, -r * r, "l2", batch=batch)


RADIUS = [  # points, d, neighbours, graphs
    (300, 3, 16, 1),
    (5000, 3, 16, 1),
    (100_000, 3, 16, 1),
    (100_000, 2, 6, 1),
    (100_000, 3, 50, 1),
    (50_000, 3, 300, 1),
    (50_000, 6, 30, 1),
    (500_000, 3, 16, 1),
    (1024, 3, 20, 32),
    (20, 3, 6, 4096),
]


@pytest.mark.parametrize("name", [OURS, "query_pairs", "sparse_distance_matrix"])
@pytest.mark.parametrize("case", RADIUS, ids=str)
def test_radius_listed(measure, pytestconfig, case, name):
    n, d, neighbours, graphs = case
    x, batch, apart, label = _cloud(pytestconfig, n, d, graphs)
    r = _radius(len(x) / graphs, d, neighbours)
    calls = {
        OURS: lambda: _graph(x, r, batch).to_edge_index(),
        "query_pairs": partial(_pairs, apart, r),
        "sparse_distance_matrix": partial(_distance_matrix, apart, r),
    }
    measure(calls[name], "radius listed", f"{label}, {neighbours} neighbours", name)


RADIUS_GRAPHS = [  # points, d, neighbours, graphs, max_num_neighbors
    (100_000, 3, 16, 1, 32),
    (100_000, 2, 6, 1, 32),
    (100_000, 3, 50, 1, 32),
    (100_000, 3, 50, 1, None),
    (30_000, 6, 16, 1, 32),
    (1024, 3, 16, 32, 32),
    (1024, 3, 50, 32, 32),
    (20, 3, 6, 4096, 32),
]


@pytest.mark.parametrize("name", [OURS, "query_pairs", "query"])
@pytest.mark.parametrize("case", RADIUS_GRAPHS, ids=str)
def test_radius_graph(measure, pytestconfig, case, name):
    n, d, neighbours, graphs, limit = case
    x, batch, apart, label = _cloud(pytestconfig, n, d, graphs)
    r, points = _radius(len(x) / graphs, d, neighbours), apart.numpy()
    options = {"distance_upper_bound": r, "workers": torch.get_num_threads()}
    calls = {
        OURS: partial(gk.radius_graph, x, r, batch, max_num_neighbors=limit),
        "query_pairs": partial(_pairs, apart, r),
        "query": lambda: cKDTree(points).query(points, (limit or 2 * neighbours) + 1, **options),
    }
    label += f", {neighbours} neighbours, {f'at most {limit}' if limit else 'no limit'}"
    measure(calls[name], "radius_graph", label, name)


FPS = [  # points, d, ratio, graphs
    (100_000, 3, 0.5, 1),
    (100_000, 3, 0.1, 1),
    (100_000, 3, 0.01, 1),
    (100_000, 2, 0.25, 1),
    (20_000, 6, 0.25, 1),
    (1024, 3, 0.5, 32),
    (1024, 3, 0.25, 32),
    (1024, 3, 0.5, 1),
]


@pytest.mark.parametrize("name", [OURS, "fpsample"])
@pytest.mark.parametrize("case", FPS, ids=str)
def test_fps(measure, pytestconfig, case, name):
    n, d, ratio, graphs = case
    x, batch, _, label = _cloud(pytestconfig, n, d, graphs)
    call = partial(gk.fps, x, batch, ratio)
    if name != OURS:
        sample = pytest.importorskip("fpsample").bucket_fps_kdline_sampling
        clouds = x.view(graphs, -1, d).numpy()
        count = ceil(ratio * clouds.shape[1])

        def with_height(height, clouds=clouds):
            return [sample(cloud, count, height) for cloud in clouds]

        def seconds(height):
            return min(repeat(partial(with_height, height, clouds[:4]), number=1, repeat=2))

        call = partial(with_height, min(range(2, 6) if n < 2000 else range(5, 9), key=seconds))
    measure(call, "fps", f"{label}, ratio {ratio}", name)


def _scipy_product(x, r, values):
    i, j = torch.from_numpy(_pairs(x, r)).T.contiguous()
    weight = -(x.index_select(0, i) - x.index_select(0, j)).square().sum(1, keepdim=True)
    out = torch.zeros_like(values).index_add_(0, i, weight * values.index_select(0, j))
    return out.index_add_(0, j, weight * values.index_select(0, i))


@pytest.mark.parametrize("name", [OURS, "cKDTree and torch"])
@pytest.mark.parametrize("case", [(5000, 16), (100_000, 16), (50_000, 200)], ids=str)
def test_radius_multiplied(measure, pytestconfig, case, name):
    x, _, _, label = _cloud(pytestconfig, case[0], 3)
    r, leaves = _radius(len(x), 3, case[1]), (x, torch.randn(len(x), 16))
    x, values = (leaf.requires_grad_() for leaf in leaves)

    def step():
        out = _graph(x, r) @ values if name == OURS else _scipy_product(x, r, values)
        return torch.autograd.grad(out.square().sum(), leaves)

    measure(step, "radius multiplied", f"{label}, {case[1]} neighbours", name)


def _spoiled(x, value, count=1):
    x = x.clone()
    x[torch.randperm(len(x))[:count], 1] = value
    return x


ODD = {  # the points, their unit, and more arguments of `topk`
    "one NaN": lambda x: (_spoiled(x, nan), 1, {}),
    "one infinity": lambda x: (_spoiled(x, inf), 1, {}),
    "units of 1e-20": lambda x: (x * 1e-20, 1e-20, {}),
    "30% NaN": lambda x: (_spoiled(x, nan, len(x) * 3 // 10), 1, {}),
    "10% of the keys masked": lambda x: (x, 1, {"attn_mask": torch.rand(len(x)) > 0.1}),
    "90% of the keys masked": lambda x: (x, 1, {"attn_mask": torch.rand(len(x)) > 0.9}),
    "a float mask, -1e9 on 10%": lambda x: (x, 1, {"attn_mask": (torch.rand(len(x)) < 0.1) * -1e9}),
    "causal": lambda x: (x, 1, {"is_causal": True}),
}
SEARCHES = {
    "`topk`": lambda x, unit, options: gk.topk(x, x, 16, "l2", **options),
    "`knn_graph`": lambda x, unit, options: gk.knn_graph(x, 16),
    "`threshold_graph`": lambda x, unit, _: _graph(x, unit * _radius(*x.shape, 16)).to_edge_index(),
}
ODD_CASES = [(op, kind) for op in SEARCHES for kind in list(ODD)[: None if op == "`topk`" else 3]]


@pytest.mark.parametrize("name", [OURS, "the clean cloud"])
@pytest.mark.parametrize(("search", "kind"), ODD_CASES)
def test_odd_clouds(measure, pytestconfig, search, kind, name):
    x, _, _, label = _cloud(pytestconfig, 100_000, 3)
    arguments = ODD[kind](x) if name == OURS else (x, 1, {})
    measure(partial(SEARCHES[search], *arguments), "odd clouds", f"{search}, {label}, {kind}", name)


FEW = [("pca", 60_000, 10), ("pca", 30_000, 15), ("glove", 30_000, 9), ("glove", 20_000, 14)]
FEW_PEERS = {OURS: gk.topk, "cKDTree": tree_topk, "FAISS": faiss_topk, "torch": chunked_topk}


@pytest.mark.parametrize("name", FEW_PEERS)
@pytest.mark.parametrize("case", FEW, ids=str)
def test_few_features(measure, pytestconfig, case, name):
    data, (n, k), d = case[0], inputs.draw(pytestconfig, case[1], 15), case[2]
    x = inputs.real_rows(data)[:n, :d].contiguous()
    label = f"{'Fashion-MNIST' if data == 'pca' else 'GloVe'}, {n:,} × {d}, k={k}"
    measure(partial(FEW_PEERS[name], x, x, k, "l2"), "few features", label, name)


KNN = [  # keys, queries, d, k, graphs, cosine
    (30, None, 3, 8, 1, False),
    (600, None, 3, 16, 1, False),
    (100_000, None, 3, 16, 1, False),
    (100_000, None, 3, 16, 1, True),
    (20_000, None, 3, 200, 1, False),
    (300_000, 500, 3, 8, 1, False),
    (500, 300_000, 3, 1, 1, False),
    (1024, None, 3, 20, 32, False),
    (20, None, 3, 6, 4096, False),
]


@pytest.mark.parametrize("name", [OURS, "cKDTree"])
@pytest.mark.parametrize("case", KNN, ids=str)
def test_knn(measure, pytestconfig, case, name):
    m, n, d, k, graphs, cosine = case
    x, batch, apart, label = _cloud(pytestconfig, m, d, graphs)
    if cosine:
        x, apart, label = x - 0.5, normalize(x - 0.5), f"{label}, cosine"
    y = x if n is None else torch.rand(*inputs.draw(pytestconfig, n), d)
    label += f", k={k}" if n is None else f", {len(y):,} queries, k={k}"
    if name == OURS:
        call = partial(gk.knn, x, y, k, batch, batch, cosine)
    else:
        workers = torch.get_num_threads() if len(y) > 2000 else 1
        query = (apart if n is None else y).numpy()
        call = lambda: cKDTree(apart.numpy()).query(query, k, workers=workers)  # noqa: E731
    measure(call, "knn", label, name)


@pytest.mark.parametrize("name", [OURS, "cKDTree and PyG"])
def test_undirected(measure, pytestconfig, name):
    x, _, _, label = _cloud(pytestconfig, 100_000, 3)

    def with_scipy():
        nearest = torch.from_numpy(tree_topk(x, x, 17, "l2")[1])[:, 1:].flatten()
        return to_undirected(torch.stack((nearest, torch.arange(len(x)).repeat_interleave(16))))

    ours = partial(KNNGraph(16, force_undirected=True), Data(pos=x))
    label = f"`KNNGraph(16, force_undirected=True)`, {label}"
    measure(ours if name == OURS else with_scipy, "around knn", label, name)


@pytest.mark.parametrize("name", [OURS, "torch"])
@pytest.mark.parametrize("nodes", [3000, 500_000])
def test_lowest_degree_nodes(measure, pytestconfig, nodes, name):
    (n,) = inputs.draw(pytestconfig, nodes)
    edges = torch.randint(n, (2, 6 * n))
    calls = {
        OURS: partial(gk.lowest_degree_nodes, edges, n, n // 10),
        "torch": lambda: degree(edges[1], n).topk(n // 10, largest=False).indices.sort(),
    }
    measure(calls[name], "around knn", f"`lowest_degree_nodes`, a tenth of {n:,}", name)
