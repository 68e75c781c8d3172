"""`Graph.cached` against the dense matrix, and against the bits of the graph that it came from."""

import pickle
from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels import reference
from gsl_kernels.formula import matrix
from gsl_kernels.graph import tiles
from ops.oracle import make_score
from ops.targets import CPU_TARGETS
from ops.test_graph_lifetime import tensors_in_cycles
from ops.test_threshold import METHODS, both, build, check, features

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")
CPU = CPU_TARGETS[-1]


@pytest.fixture(autouse=True)
def _narrow_scores(monkeypatch):
    monkeypatch.setattr(matrix, "MIN_CACHED_WIDTH", 0)


def cached(graph):
    graph = graph.cached()
    assert "cached" in repr(graph)
    return graph


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("batch", [None, torch.arange(9) // 6])
@pytest.mark.parametrize("learns", [True, False])
def test_each_method(name, batch, learns):
    query, key, x = features(9, 5), features(9, 5), features(9, 6)
    sides = (query, key) if learns else (query.detach(), key.detach())
    graph, dense = both(CPU, *sides, -0.1, batch=batch)
    got, want = (
        f(g, x) + 0 * x.sum() for f, g in zip(METHODS[name], (cached(graph), dense), strict=True)
    )
    check([got], [want], [query, key, x])


@pytest.mark.parametrize("name", ["cosine", "l2", "WeightedL1", "sparse"])
def test_passes_share_one_gradient_of_the_scores(tile_ops, name):
    ops, (query, key, x) = tile_ops, (features(n, 3) for n in (19, 21, 21))
    score = make_score("WeightedCosine" if name == "sparse" else name, 3, torch.float64)
    eps = -4.0 if name == "l2" else 0.05
    sides = [x.to_sparse() if name == "sparse" else x for x in (query, key)]
    graph = build(ops, *sides, eps, score)
    dense = reference.threshold_graph(ops.to(query), ops.to(key), eps, score)
    graph, y = cached(graph), ops.to(x)
    got, want = (g.T @ (g @ y).tanh() for g in (graph, dense))
    parameters = [] if isinstance(score, str) else list(score.parameters())
    check([got], [want], [query, key, x, *parameters])


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 150)), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_results_keep_their_bits(sizes, dtype):
    batch, key_batch = (torch.repeat_interleave(x) for x in torch.tensor(sizes).T)
    query, key = (torch.randn(len(ids), 7, dtype=dtype) for ids in (batch, key_batch))
    query[5:6], key[60:61, 2] = nan, inf
    options = {"batch": batch, "key_batch": key_batch} if len(sizes) > 1 else {}
    for target in CPU_TARGETS:
        with target.active():
            graph = gk.threshold_graph(query, key, 0.1, "dot", store=False, **options)
            results = [
                (g @ key, g.T @ query, g.T.degree(), g.to_dense(), *g.to_edge_index())
                for g in (graph, cached(graph))
            ]
        assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_what_is_kept(monkeypatch):
    monkeypatch.undo()
    wide, narrow = torch.randn(30, 32), torch.randn(30, 31)
    sparse = wide.repeat(1, 5).to_sparse(), wide.to_sparse()
    graphs = [gk.threshold_graph(z, z, 0.1) for z in (wide, wide + 1, narrow, *sparse)]
    assert [len(graph.cached().cached().grid.caches) for graph in graphs] == [1, 1, 0, 1, 0]
    monkeypatch.setattr(matrix, "MAX_CACHED", 2 * 30 * 30)
    assert len(sum(graphs[1:], graphs[0]).cached().grid.caches) == 2
    for graph in (
        graphs[0].topk(3),
        gk.threshold_graph(wide.repeat(2, 1), wide.repeat(2, 1), -inf),
    ):
        assert graph.cached() is graph


def test_sums_with_itself_uncached_and_more_passes_than_a_sweep_takes():
    z, xs = features(9, 4), features(150, 9, 1)
    plain, dense = both(CPU, z, z, 0.1)
    with torch.no_grad():
        graph = cached(plain)
    got = (graph.scale(2) + plain).squared_norm(), *(graph @ x for x in xs)
    check(got, ((3 * dense).square().sum(1), *(dense @ x for x in xs)), [z, xs])


@pytest.mark.parametrize("batch", [None, torch.arange(9) // 6])
def test_graphs_in_one_pass_share_cached_distances(batch):
    inputs = *zs, x = features(9, 4), features(9, 4), features(9, 3)
    pairs = both(CPU, zs[0], zs[0], 0.1, batch=batch), both(CPU, zs[1], zs[1], 0.1, batch=batch)
    got = gk.evaluate(*(cached(graph).lazy.smoothness(x) for graph, _ in pairs))
    check(got, tuple(METHODS["smoothness"][1](dense, x) for _, dense in pairs), inputs)


def test_second_derivatives():
    def results(z, x):
        graph = cached(gk.threshold_graph(z, z, -2.0, store=False))
        return graph.T @ (graph @ x), graph.squared_norm()

    assert torch.autograd.gradgradcheck(results, (features(5, 3), features(5, 2)), fast_mode=True)


def test_torch_transforms():
    z, xs = features(9, 4), features(3, 9, 2)
    graph, dense = both(CPU, z, z, 0.1)
    graph = cached(graph)

    def product(z, x=xs[0]):
        return gk.threshold_graph(z, z, 0.1).cached() @ x

    class Module(torch.nn.Module):
        def forward(self, z):
            return product(z, z[:, :2])

    check([torch.vmap(graph.__matmul__)(xs)], [dense @ xs], [z, xs])
    assert_close(torch.vmap(product)(torch.stack((z, z)))[1], dense @ xs[0])
    assert_close(torch.export.export(Module(), (z.detach(),)).module()(z), dense @ z[:, :2])
    twice = [g @ (g @ xs[0]) for g in (graph, dense)]
    with pytest.warns(UserWarning, match="Anomaly"), torch.autograd.detect_anomaly():
        check(twice[:1], twice[1:], [z])
    constant = cached(build(CPU, z.detach(), z.detach(), 0.1))
    assert_close(pickle.loads(pickle.dumps(constant)) @ xs[0], dense @ xs[0])


def test_a_training_step_leaves_nothing_for_the_collector():
    def step():
        z = features(9, 4)
        graph = cached(gk.threshold_graph(z, z, 0.1))
        (graph.T @ (graph @ z)).sum().backward()

    assert tensors_in_cycles(step) == []


@pytest.mark.parametrize("n", [1, 70])
def test_blocks_that_score_one_triangle_have_the_same_bits(tile_ops, monkeypatch, n):
    monkeypatch.setattr(matrix, "MIN_TRIANGLE", 0)
    monkeypatch.setattr(gk.graph.blocks, "MIN_WIDTH", 0)
    monkeypatch.setattr(gk.graph.blocks, "MIN_WORK", 0)
    z = torch.randn(n, 70)
    blocks, swept = (build(tile_ops, z, z, 0.05, store=store) for store in (None, False))
    assert "blocks" in repr(blocks) and torch.equal(blocks.to_dense(), swept.to_dense())


def test_edges_that_fill_their_blocks_are_multiplied_as_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "MIN_EDGES", 1)
    blocks = torch.block_diag(torch.ones(150, 90), torch.zeros(70, 3), torch.ones(130, 200))
    index = (blocks * (torch.rand_like(blocks) < 0.7)).nonzero().T.flip(0)
    index = torch.cat((index, index[:, :50]), 1)  # duplicates add up
    weight, x = torch.randn(index.shape[1], dtype=torch.float64), features(293, 5)
    graph = gk.Graph.from_edge_index(index, weight, (350, 293))
    filled, dense = graph.cached(), graph.to_dense()
    assert filled.tiles and not graph.tiles and not filled.scale(2).tiles
    check([filled @ x, filled.T @ (filled @ x)], [dense @ x, dense.T @ (dense @ x)], [x])

    learned = gk.Graph.from_edge_index(index, weight.requires_grad_(), (350, 293))
    scattered = gk.Graph.from_edge_index(torch.stack((torch.randperm(500), torch.arange(500))))
    assert learned.cached() is learned and scattered.cached() is scattered
