"""Which kind of graph `threshold_graph` chooses, and each kind against the dense matrix."""

import pickle
from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels import reference
from gsl_kernels.graph import StoredGraph, blocks, matmul
from gsl_kernels.graph.blocks import BlockGraph
from gsl_kernels.graph.implicit import ImplicitGraph
from gsl_kernels.graph.low_rank import LowRankGraph
from gsl_kernels.ops import gram
from ops.oracle import make_score
from ops.test_graph_lifetime import CHAINS, tensors_in_cycles
from ops.test_threshold import METHODS, check, features

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")
N, BATCH = 40, torch.arange(40) // 17
CASES = {  # the kind, the width, whether the features are positive, and the other arguments
    "low rank": (LowRankGraph, 4, True, {"eps": 0.0}),
    "no threshold": (LowRankGraph, 4, False, {"eps": -inf}),
    "barely thin": (LowRankGraph, 30, True, {"eps": -0.5}),
    "blocks": (BlockGraph, 64, False, {"eps": 0.05, "batch": BATCH}),
    "one block": (BlockGraph, 64, False, {"eps": 0, "exclude_self": True}),
    "few edges in blocks": (BlockGraph, 64, False, {"eps": 0.3, "exclude_self": True}),
}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "MIN_WIDTH", 50)
    monkeypatch.setattr(blocks, "MIN_WORK", 0)


def draw(case):
    _, width, positive, _ = CASES[case]
    z = features(N, width).detach()
    return (z.abs() + 0.1 if positive else z).requires_grad_()


def both(case, query, key=None, **others):
    """The graph, which must be of the case's kind, and its matrix."""
    kind, *_, options = CASES[case]
    key, options = query if key is None else key, options | others
    graph = gk.threshold_graph(query, key, **options)
    assert type(graph) is kind
    options.pop("backend", None)
    return graph, reference.threshold_graph(query, key, **options)


def sums(graph, x):
    lazy = graph.lazy
    return gk.evaluate(lazy @ x, lazy.degree(), lazy.squared_norm(), lazy.smoothness(x))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("same", [True, False])
def test_each_method(case, name, same):
    query, key, x = draw(case), draw(case), features(N, 3)
    pair = both(case, query, query if same else key)
    for y in (x, x.detach()):
        got, want = (f(g, y) for f, g in zip(METHODS[name], pair, strict=True))
        check([got], [want], [query, key, x])


@pytest.mark.parametrize("case", ["low rank", "blocks"])
@pytest.mark.parametrize("name", ["dot", "cosine", "WeightedCosine"])
def test_each_score_has_the_bits_of_the_implicit_graph(tile_ops, case, name):
    z, score = tile_ops.to(draw(case)), tile_ops.to(make_score(name, CASES[case][1], torch.float64))
    options = {key: tile_ops.to(x) for key, x in CASES[case][3].items()} | {"score": score}
    graph, dense = both(case, z, backend=tile_ops.backend, **options)
    x, parameters = features(N, 2), [] if isinstance(score, str) else list(score.parameters())
    check([graph @ tile_ops.to(x)], [dense @ tile_ops.to(x)], [z, x, *parameters])
    implicit = gk.threshold_graph(z, z, store=False, backend=tile_ops.backend, **options)
    assert torch.equal(graph.to_dense(), implicit.to_dense())
    assert case == "low rank" or torch.equal(graph @ torch.eye(N).to(z), implicit.to_dense())


@pytest.mark.parametrize("first", CASES)
@pytest.mark.parametrize("second", CASES)
def test_any_two_kinds_add_and_have_a_distance(first, second):
    inputs = draw(first), draw(second)
    (a, dense_a), (b, dense_b) = both(first, inputs[0]), both(second, inputs[1])
    stored, mixed = a.topk(2), dense_a + dense_b
    got = a.squared_distance(b), (a + b).to_dense(), (stored + b).degree() - stored.degree()
    check(got, ((dense_a - dense_b).square().sum(1), mixed, dense_b.sum(1)), inputs)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=4),
    exclude_self=st.booleans(),
    few=st.sampled_from([0, 1]),
)
def test_ragged_blocks(sizes, exclude_self, few):
    counts = torch.tensor([*sizes, (2, 3)]).T
    if exclude_self:  # the last graph makes the two sides equal
        counts[:, -1] += counts.sum(1).max() - counts.sum(1)
    batch, key_batch = map(torch.repeat_interleave, counts)
    query, key, x = features(len(batch), 64), features(len(key_batch), 64), features(len(batch), 2)
    options = {"batch": batch, "key_batch": key_batch, "exclude_self": exclude_self}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "WIDE", 0)
        patch.setattr(matmul, "FEW", few)
        patch.setattr(gram, "MAX_ENTRIES", 40)
        graph, dense = both("blocks", query, key, **options)
        last = key_batch == len(sizes)  # the other graphs have no keys here
        other, rest = both("blocks", query, key, batch=2 * batch, key_batch=2 * key_batch + ~last)
        between = gk.gram_graph(graph, x[:, 0])
        got = graph @ (graph.T @ x), graph.squared_distance(other), between.squared_norm()
        squares = (dense - rest).square(), (dense.T @ (x[:, :1] * dense)).square()
        check(got, (dense @ (dense.T @ x), *(a.sum(1) for a in squares)), [query, key, x])


def test_choices(monkeypatch):
    def kind(z, eps=0.0, score="cosine", **options):
        return type(gk.threshold_graph(z, z, eps, score, **options))

    thin, wide = torch.randn(600, 8).relu(), torch.randn(60, 64)
    assert (kind(thin), kind(wide)) == (LowRankGraph, BlockGraph)
    for z in (thin, wide):
        assert (kind(z, store=False), kind(z, store=True)) == (ImplicitGraph, StoredGraph)
        assert kind(z, -inf, "l2") is kind(z, torch.zeros(len(z))) is ImplicitGraph
        assert kind(z.to_sparse()) is kind(z.expand(2, -1, -1)) is ImplicitGraph
    assert kind(thin, 0.1) is kind(thin - 0.1) is kind(thin, exclude_self=True) is ImplicitGraph
    assert kind(thin.index_fill(0, torch.tensor(3), nan), -inf) is ImplicitGraph
    assert kind(torch.eye(500)[torch.arange(4000) % 500]) is StoredGraph
    assert kind(wide, -0.1) is kind(wide[:, :40]) is kind(torch.randn(65, 64)) is ImplicitGraph
    monkeypatch.setattr(blocks, "MAX_PAIRS", 60 * 60 - 1)
    assert kind(wide) is ImplicitGraph


def test_scores_of_zero_pass_no_gradient_at_a_threshold_of_zero():
    z, x = features(N, 3).detach().relu().requires_grad_(), features(N, 2)
    for eps, kind in ((0.0, ImplicitGraph), (-1.0, LowRankGraph)):
        graph = gk.threshold_graph(z, z, eps)
        assert type(graph) is kind
        check([graph @ x], [reference.threshold_graph(z, z, eps) @ x], [z, x])


def test_low_rank_takes_linear_time():
    """Its 9·10¹⁰ pairs would take minutes."""
    z, x = torch.rand(300_000, 4), torch.randn(300_000, 2)
    graph = gk.threshold_graph(z, z, 0.0, "dot")
    assert type(graph) is LowRankGraph
    mean = graph.scale(1 / graph.degree())
    assert_close(mean.T.degree().mean(), torch.tensor(1.0))
    row = (z @ z[7]).double()
    want = (
        row @ x.double(),
        row.sum(),
        row.square().sum(),
        row @ (x - x[7]).square().sum(1).double() / 2,
    )
    assert_close([y[7].double() for y in sums(graph, x)], list(want), rtol=1e-3, atol=1.0)


@pytest.mark.parametrize("case", ["low rank", "blocks"])
def test_nan_reaches_what_it_does_in_the_implicit_graph(case):
    z, x, grad = draw(case).detach().relu(), torch.randn(N, 3).double(), torch.ones(N, 3).double()
    z[::2, ::2], z[1::2, 1::2], z[5] = 0, 0, 0  # even rows meet no odd ones, and row 5 is empty
    x[2, 1], x[4, 0], grad[5], grad[7, 0] = nan, inf, nan, nan
    if case == "blocks":
        z[20, 1] = nan
    inputs = [x.requires_grad_(), *([z.requires_grad_()] if case == "blocks" else [])]
    found = []
    for graph in (both(case, z)[0], gk.threshold_graph(z, z, store=False, **CASES[case][3])):
        results = *sums(graph, x), graph.scale(1 / graph.degree()).degree()
        results += torch.autograd.grad(results[0], inputs, grad)
        found.append([y.nan_to_num(nan, nan, nan) for y in results])
    assert_close(*found, equal_nan=True)
    assert all(y.isfinite().any() for y in found[0])


@pytest.mark.parametrize("case", ["low rank", "blocks"])
def test_float32_stays_accurate(case):
    """Features far from the origin, a graph that has barely moved, and autocast."""
    z = draw(case).detach().float()
    moved, x = z * (1 + 1e-3 * torch.randn_like(z)), torch.randn(N, 3) + 1e4
    (graph, dense), (other, other_dense) = both(case, z), both(case, moved)
    with torch.autocast("cpu"):
        got = *sums(graph, x), graph.squared_distance(other)
    x = x.double()
    want = [
        METHODS[name][1](dense, x) for name in ("product", "degree", "squared_norm", "smoothness")
    ]
    assert_close([y.double() for y in got[:4]], want, rtol=1e-5, atol=0)
    assert_close(got[4].double(), (dense - other_dense).square().sum(1), rtol=1e-2, atol=1e-12)


@pytest.mark.parametrize("case", ["low rank", "blocks"])
@pytest.mark.parametrize("width", [5, 2**31 - 1])
def test_smoothness_of_sparse_features(case, width):
    z, x = draw(case), features(N, 5).detach().relu()
    entries = x.to_sparse()
    sparse = torch.sparse_coo_tensor(
        entries.indices(), entries.values(), (N, width), check_invariants=True
    )
    graph, dense = both(case, z)
    check([graph.smoothness(sparse)], [METHODS["smoothness"][1](dense, x)], [z])


@pytest.mark.parametrize("case", ["low rank", "blocks"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_graph_keeps_its_values(case, dtype):
    z, factor, batch = draw(case).detach().to(dtype), torch.rand(N), BATCH.clone()
    score = make_score("WeightedCosine", z.shape[1])
    graph = both(case, z, score=score, **({"batch": batch} if case == "blocks" else {}))[0]
    graphs, x = [graph, graph.scale(factor), pickle.loads(pickle.dumps(graph))], torch.randn(N, 2)
    before = [(g.to_dense().clone(), *(y.clone() for y in sums(g, x))) for g in graphs]
    for y in (z, factor, batch, score.weight, *graph.to_edge_index(), *sums(graph, x)):
        y.detach().zero_()
    assert graph.dtype == torch.float32
    assert_close([(g.to_dense(), *sums(g, x)) for g in graphs], before, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["low rank", "blocks", "few edges in blocks"])
def test_lifetime_and_long_chains(case):
    def step():
        graph = gk.threshold_graph(z := draw(case), z, **CASES[case][3])
        results = *sums(graph, z.detach()), gk.gram_graph(graph.T, z[:, 0]).to_dense()
        sum(y.sum() for y in results).backward()

    assert tensors_in_cycles(step) == []
    for times, on_graph, on_matrix in (*CHAINS.values(), (1501, *[lambda g: g.T] * 2)):
        query, key = draw(case), draw(case)
        graph, dense = both(case, query, key)
        for _ in range(times):
            graph, dense = on_graph(graph), on_matrix(dense)
        check([graph @ key, graph.to_dense()], [dense @ key, dense], [query, key])


@pytest.mark.parametrize("case", ["low rank", "blocks"])
def test_torch_transforms(case):
    z, xs = draw(case), features(3, N, 2)
    graph, dense = both(case, z)

    def product(z, x=xs[0]):
        return gk.threshold_graph(z, z, **CASES[case][3]) @ x

    class Module(torch.nn.Module):
        def forward(self, z):
            return product(z, z[:, :2])

    assert torch.autograd.gradgradcheck(product, (z, xs[0]), fast_mode=True)
    looped = [torch.stack(ys) for ys in zip(*(sums(graph, x) for x in xs), strict=True)]
    assert_close(list(torch.vmap(lambda x: sums(graph, x))(xs)), looped)
    assert_close(torch.vmap(product)(torch.stack((z, z)))[1], dense @ xs[0])
    assert_close(torch.func.grad(lambda x: (graph @ x).sum())(xs[0])[:, 0], dense.sum(0))
    assert_close(torch.export.export(Module(), (z.detach(),)).module()(z), dense @ z[:, :2])
    batched = (
        torch.autograd.grad(y, z, xs, is_grads_batched=True) for y in (product(z), dense @ xs[0])
    )
    assert_close(*batched)


def test_bad_arguments():
    z = draw("blocks")
    for error, match, options in (
        (ValueError, "backend", {"backend": "gpu"}),
        (TypeError, "exclude_self", {"exclude_self": 1}),
        (ValueError, "features", {"score": gk.scores.WeightedCosine(3)}),
        (ValueError, "sorted", {"batch": BATCH.flip(0)}),
        (TypeError, "eps", {"eps": True}),
    ):
        with pytest.raises(error, match=match):
            gk.threshold_graph(z, z, **CASES["blocks"][3] | options)
    graph = both("blocks", z)[0]
    with pytest.raises(ValueError, match="weight"):
        gk.gram_graph(graph, torch.ones(3))
    with pytest.raises(IndexError, match="rows"):
        graph.take_rows(torch.tensor([N]))
