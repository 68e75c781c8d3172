"""`threshold_graph`, implicit and stored, against the same operations on a dense matrix."""

import pickle
from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels import reference
from gsl_kernels.graph import StoredGraph, largest, listing
from ops.oracle import SCORES, make_score, on_cpu
from ops.targets import CPU_TARGETS, Target
from ops.test_graph import OPERATIONS, random_graph


@pytest.fixture(
    params=[CPU_TARGETS[-1], Target("chunked", "chunked")], ids=lambda target: target.name
)
def quick_ops(request):
    """For what is written above the back ends: the fastest one, and the plainest."""
    with request.param.active():
        yield request.param


def features(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def build(ops, query, key, eps, score="cosine", store=False, **options):
    moved = ops.to(query)
    sides = moved, moved if key is query else ops.to(key)
    options = {name: ops.to(x) for name, x in options.items()}
    return gk.threshold_graph(
        *sides, ops.to(eps), ops.to(score), store=store, backend=ops.backend, **options
    )


def both(ops, query, key, eps, score="cosine", store=False, **options):
    dense = reference.threshold_graph(query, key, eps, on_cpu(score), **options)
    return build(ops, query, key, eps, score, store, **options), ops.to(dense)


def check(got, want, inputs):
    """Values, and the gradients of a random mixture of them."""
    assert_close(got, want)
    grads = [torch.randn_like(y) for y in want]
    options = {"materialize_grads": True, "retain_graph": True}
    assert_close(*(torch.autograd.grad(ys, inputs, grads, **options) for ys in (got, want)))


def dropped(dense, p, seed):
    """A matrix under the mask that a stored graph draws."""
    n, m = dense.shape
    index = torch.cartesian_prod(torch.arange(m), torch.arange(n)).T
    ones = gk.Graph.from_edge_index(index, torch.ones(n * m).double(), (n, m))
    return dense * ones.dropout(p, seed).to_dense().to(dense.device)


def dense_topk(dense, k):
    order = dense.masked_fill(dense == 0, -inf).argsort(dim=1, descending=True, stable=True)
    return dense * torch.zeros_like(dense).scatter(1, order[:, :k], 1)


METHODS = OPERATIONS | {
    "dropout": (lambda g, x: g.dropout(0.4, 7).T @ x, lambda a, x: dropped(a, 0.4, 7).T @ x),
    "topk": (lambda g, x: g.topk(3).to_dense(), lambda a, x: dense_topk(a, 3)),
}


@pytest.mark.parametrize("form", ["implicit", "stored", "mixed"])
@pytest.mark.parametrize("name", METHODS)
def test_each_method(quick_ops, name, form):
    ops = quick_ops
    z, x = features(9, 5), features(9, 6)
    graph, dense = both(ops, z, z, -0.1, store=form == "stored", batch=torch.arange(9) // 6)
    assert isinstance(graph, StoredGraph) == (form == "stored")
    inputs = [z, x]
    if form == "mixed":
        key = features(9, 5)
        other, other_dense = both(ops, z, key, 0.2, "dot")
        stored, stored_dense, weight = random_graph(ops)
        graph, dense = stored + graph + other.scale(0.5), stored_dense + dense + other_dense / 2
        inputs += [key, weight]
    got, want = (f(g, ops.to(x)) for f, g in zip(METHODS[name], (graph, dense), strict=True))
    check([got], [want], inputs)


def test_one_pass_with_every_kind_of_step(tile_ops):
    ops = tile_ops
    n = 70
    z, key, x, y = features(n, 5), features(n, 5), features(n, 18), features(n, 3)
    batch = torch.arange(n) // 60
    a, dense_a = both(ops, z, z, 0.1, batch=batch, exclude_self=True)
    b, dense_b = both(ops, z, key, 0.3, "dot")
    c, dense_c, weight = random_graph(ops, n, n, 90)
    x_, y_ = ops.to(x), ops.to(y)
    b, dense_b = b.dropout(0.3, 5).scale(y_[:, 0]), dropped(dense_b, 0.3, 5) * y_[:, :1]
    got = gk.evaluate(
        *(a.lazy @ x_, a.lazy.degree(), b.lazy.smoothness(y_), c.lazy.degree()),
        *(a.lazy.squared_distance(b + c), a.lazy.degree()),
    )
    want = (
        *(dense_a @ x_, dense_a.sum(1), OPERATIONS["smoothness"][1](dense_b, y_), dense_c.sum(1)),
        *((dense_a - dense_b - dense_c).square().sum(1), dense_a.sum(1)),
    )
    check(got, want, [z, key, x, y, weight])
    assert_close(a.to_dense(), dense_a)


@pytest.mark.parametrize("name", SCORES)
def test_each_score(tile_ops, name):
    ops = tile_ops
    query, key, x = features(2, 7, 3), features(2, 11, 3), features(22, 2)
    score = make_score(name, 3, torch.float64)
    eps = -4.0 if name == "l2" else -0.05
    for store in (False,) if ops.slow else (False, True):
        graph = build(ops, query, key, eps, score, store)
        dense = reference.threshold_graph(ops.to(query), ops.to(key), eps, score)
        parameters = [] if isinstance(score, str) else list(score.parameters())
        check([graph @ ops.to(x)], [dense @ ops.to(x)], [query, key, x, *parameters])


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 90), st.integers(0, 70)), min_size=1, max_size=4),
    dim=st.integers(0, 20),
    width=st.integers(0, 19),
    exclude_self=st.booleans(),
)
def test_ragged_rectangular_graphs(sizes, dim, width, exclude_self):
    counts = torch.tensor(sizes).T
    if exclude_self:  # the last graph makes the two sides equal
        counts[:, -1] += counts.sum(1).max() - counts.sum(1)
    batch, key_batch = map(torch.repeat_interleave, counts)
    query, key = features(len(batch), dim), features(len(key_batch), dim)
    x, eps = features(len(batch), width), torch.randn(len(batch)).double()
    options = {"batch": batch, "key_batch": key_batch, "exclude_self": exclude_self}
    dense = reference.threshold_graph(query, key, eps, "dot", **options)
    for backend, store in (("cpu", False), ("cpu", True), ("chunked", False)):
        graph = gk.threshold_graph(query, key, eps, "dot", store=store, backend=backend, **options)
        got = [graph @ (graph.T @ x), graph.T.squared_norm(), graph.to_dense()]
        check(got, [dense @ (dense.T @ x), dense.square().sum(0), dense], [query, key, x])


def test_scores_at_the_level_are_left_out_in_every_pass(tile_ops):
    """Each row's level is one of its own scores, so a last-place difference would show."""
    ops = tile_ops
    query, key = torch.randn(20, 37), torch.randn(20, 37)
    scores = build(ops, query, key, -inf, "dot").to_dense().cpu()
    eps = scores.median(1).values
    graph, want = build(ops, query, key, eps, "dot"), scores * (scores > eps[:, None])
    eye = ops.to(torch.eye(20))
    for got in (
        graph @ eye,
        (graph.T @ eye).T,
        build(ops, query, key, eps, "dot", True).to_dense(),
    ):
        assert torch.equal(got.cpu(), want)
    assert not graph.squared_distance(build(ops, query, key, eps, "dot", True)).any()


def test_nan_reaches_only_the_rows_that_see_it(tile_ops):
    ops = tile_ops
    z, x, batch = torch.randn(12, 4), torch.randn(12, 3), torch.arange(12) // 6
    z[1, 0], x[2, 1] = nan, inf
    z.requires_grad_(), x.requires_grad_()
    graph = build(ops, z, z, 0.0, batch=batch)
    got = gk.evaluate(graph.lazy @ ops.to(x), graph.lazy.smoothness(ops.to(x)))
    for y in (*got, *torch.autograd.grad(got[0].sum() + got[1].sum(), (z, x))):
        assert y[:6].isnan().all() and y[6:].isfinite().all()


def test_empty_rows_give_zero_even_when_scaled_by_infinity(quick_ops):
    z = torch.randn(6, 3).index_fill(0, torch.tensor([2]), 0).requires_grad_()
    graph = build(quick_ops, z, z, 0.0)
    out = graph.scale(1 / graph.degree().detach()).degree()
    assert_close(out.cpu(), torch.tensor([1.0, 1, 0, 1, 1, 1]))
    (grad,) = torch.autograd.grad(out.square().sum(), z)
    assert grad.isfinite().all() and not grad[2].any()
    assert graph.dropout(1.0).to_edge_index()[1].numel() == 0


def test_topk_ranks_nan_first_and_ties_to_the_lower_column():
    key = torch.tensor([[1.0], [2], [nan], [2], [2], [-5]])
    graph = gk.threshold_graph(torch.ones(1, 1), key, 0.0, "dot", store=False)
    for k, want in ((1, [2]), (3, [1, 2, 3]), (9, [0, 1, 2, 3, 4])):
        assert graph.topk(k).to_edge_index()[0][0].tolist() == want


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 90), st.integers(0, 70)), min_size=1, max_size=3),
    k=st.integers(1, 80),
    eps=st.sampled_from([-9.0, 0.0, 5.0]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_topk_among_ties_infinities_and_nan(sizes, k, eps, dtype):
    batch, key_batch = (torch.repeat_interleave(x) for x in torch.tensor(sizes).T)
    query, key = (torch.randint(1, 4, (len(ids), 1)).to(dtype) for ids in (batch, key_batch))
    cols = torch.tensor([1, 1, 1, -1, -inf, inf, nan])[torch.randint(7, (len(key),))].to(dtype)
    options = {"batch": batch, "key_batch": key_batch} if len(sizes) > 1 else {}
    kept = reference.threshold_graph(query, key, eps, "dot", **options) != 0
    weights = query * key.T * cols
    rank = weights.nan_to_num(99, 98, -98).masked_fill(~kept, -99)
    best = rank.argsort(dim=1, descending=True, stable=True)[:, :k]
    want = weights.where(kept & torch.zeros_like(kept).scatter(1, best, True), 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(largest, "BAND", 0)
        patch.setattr(largest, "MIN_ROWS", 5)
        for store in (False, True):
            graph = gk.threshold_graph(query, key, eps, "dot", store=store, **options)
            got = graph.scale(cols=cols).topk(k).to_dense()
            assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["cosine", "l2", "dot", "sparse"])
@pytest.mark.parametrize("exclude_self", [False, True])
@pytest.mark.parametrize("batch", [None, torch.arange(300) // 149])
def test_topk_of_a_score_has_the_bits_of_the_tiles(cpu_ops, name, exclude_self, batch):
    z = torch.randn(100, 20).repeat(3, 1) * (torch.rand(300, 20) < 0.9)
    z[7, 0], eps = nan, torch.randn(300) * 0.3 - (25 if name == "l2" else 0)
    z, score = (z.to_sparse(), "cosine") if name == "sparse" else (z, name)
    options = {"batch": batch, "exclude_self": exclude_self, "store": False}
    graph, level = (gk.threshold_graph(z, z, x, score, **options) for x in (eps, float(eps[0])))
    assert largest._by_score(*graph._whole(), 5)
    for g in (graph, graph.T, level.T, level.subgraph(torch.randperm(300)[:200])):
        for k in (1, 5, 400):
            got, want = (x.topk(k).to_edge_index() for x in (g, g.scale(1.0)))
            assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_topk_on_every_back_end(tile_ops):
    query, key, x = features(20, 3), features(20, 3), features(20, 2)
    graph, dense = both(tile_ops, query, key, 0.1, batch=torch.arange(20) // 13)
    x_ = tile_ops.to(x)
    got, want = graph.scale(x_[:, 0]).topk(4), dense_topk(x_[:, :1] * dense, 4)
    check([got.to_dense()], [want], [query, key, x])


@pytest.mark.parametrize("same", [True, False])
def test_one_gradient_for_all_rows_gives_the_bits_of_its_copies(tile_ops, same):
    query, key = (torch.randn(20, 3, requires_grad=True) for _ in range(2))
    graph = build(tile_ops, query, query if same else key, 0.1)
    sums = gk.evaluate(graph.lazy.degree(), graph.lazy.squared_norm())
    once, options = tile_ops.to(torch.randn(2, 1)).expand(2, 20), {"retain_graph": True}
    grads = (
        torch.autograd.grad(sums, query, list(g), **options) for g in (once, once.contiguous())
    )
    assert_close(*grads, rtol=0, atol=0)


def test_second_derivatives():
    z, x = features(5, 3), features(5, 2)

    def product(z, x, score="cosine"):
        graph = gk.threshold_graph(z, z, -2.0, score, store=False).dropout(0.2, 1)
        return gk.evaluate(graph.lazy @ x, graph.lazy.squared_norm())

    assert torch.autograd.gradgradcheck(product, (z, x), fast_mode=True)
    (grad,) = torch.autograd.grad(product(z, x, "l2")[0].sum(), z, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        grad.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_dtypes_strides_and_pickling(quick_ops, dtype):
    z, x = torch.randn(8, 40).to(dtype).T[::2], torch.randn(3, 20).to(dtype).T
    graph, dense = both(quick_ops, z, z, 0.3)
    graph, x = pickle.loads(pickle.dumps(graph)), quick_ops.to(x)
    assert graph.dtype == torch.float32
    assert_close(graph @ x, (dense @ x.double()).to(dtype))
    wide = graph + build(quick_ops, z.double(), z.double(), 0.3)
    assert_close(wide.degree(), 2 * dense.sum(1), rtol=1e-6, atol=1e-6)


def test_results_do_not_depend_on_threads(cpu_ops):
    z, x = torch.randn(400, 24, requires_grad=True), torch.randn(400, 7, requires_grad=True)
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            out = build(cpu_ops, z, z, 0.0, "dot").dropout(0.1, 0) @ x
            results.append((out, *torch.autograd.grad(out, (z, x), out)))
    finally:
        torch.set_num_threads(before)
    assert_close(*results, rtol=0, atol=0)
    dense = dropped(reference.threshold_graph(z, z, 0.0, "dot"), 0.1, 0)
    assert_close(out.double(), dense @ x.double(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("n", "dtype"), [(1203, torch.float64), (2330, torch.float32)])
def test_symmetric_blocks_do_not_depend_on_threads(cpu_ops, n, dtype):
    """One thread mirrors blocks of scores; with many, each strip scores for itself."""
    z, x = (torch.randint(-2, 3, (n, d)).to(dtype).requires_grad_() for d in (43, 3))
    y = torch.randn(n, 2, dtype=dtype)

    def results(key, threads):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            graph = build(cpu_ops, z, key, 9.0, "dot").dropout(0.5, 0)
            exact, rounded, degree = gk.evaluate(
                graph.lazy @ x, graph.lazy @ y, graph.lazy.degree()
            )
            return exact, degree, *torch.autograd.grad(exact, (z, x), x.detach()), rounded
        finally:
            torch.set_num_threads(before)

    shared = results(z, 1)
    assert_close(shared, results(z, 4), rtol=0, atol=0)
    assert_close(shared[:-1], results(z + 0, 1)[:-1], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["dot", "WeightedL1"])
def test_a_graph_keeps_its_values_when_its_inputs_change(name):
    z, eps, factor, score = torch.randn(9, 3), torch.zeros(9), torch.rand(9), make_score(name, 3)
    graph = gk.threshold_graph(z, z, eps - 1, score) + gk.threshold_graph(z, z, eps, "dot")
    graph = graph.scale(factor)
    before = graph.to_dense()
    for x in (z, eps, factor, *([] if name == "dot" else score.parameters())):
        x.detach().add_(1)
    assert torch.equal(graph.to_dense(), before)


def test_edges_are_stored_when_few_and_within_the_budget(monkeypatch):
    z = torch.randn(1024, 32)
    assert isinstance(gk.threshold_graph(z, z, 0.6), StoredGraph)
    assert not isinstance(gk.threshold_graph(z, z, 0.0), StoredGraph)
    monkeypatch.setattr(listing, "STORED_EDGES", 1000)
    assert not isinstance(gk.threshold_graph(z, z, 0.6), StoredGraph)


def test_hubs_that_the_sample_misses_keep_all_their_edges(monkeypatch):
    query, key = features(640, 16), features(900, 16)
    eps = torch.full((640,), 0.8).index_fill(0, torch.tensor([1, 333]), -2)
    graph, x = gk.threshold_graph(query, key, eps), features(900, 2)
    assert isinstance(graph, StoredGraph)
    dense = gk.threshold_graph(query, key, eps, store=False)
    check([graph @ x], [dense @ x], [query, key, x])
    monkeypatch.setattr(listing, "STORED_EDGES", 1500)
    assert not isinstance(gk.threshold_graph(query, key, eps), StoredGraph)


@pytest.mark.parametrize("store", [False, True])
def test_listing_stops_at_max_edges(store):
    graph = gk.threshold_graph(torch.ones(5, 2), torch.ones(4, 2), 0.5, store=store)
    assert graph.to_edge_index(max_edges=20)[0].shape == (2, 20)
    for export in (graph.to_edge_index, graph.to_scipy):
        with pytest.raises(ValueError, match="20 edges, more than max_edges=19"):
            export(max_edges=19)


def test_bad_arguments():
    z = torch.randn(4, 3)
    for error, match, options in (
        (ValueError, "eps", {"eps": nan}),
        (TypeError, "eps", {"eps": "0"}),
        (ValueError, "eps", {"eps": torch.zeros(3)}),
        (TypeError, "store", {"store": 1}),
        (ValueError, "sorted", {"batch": torch.tensor([0, 1, 0, 1])}),
        (ValueError, "key", {"key": z[:, :2]}),
    ):
        with pytest.raises(error, match=match):
            gk.threshold_graph(**{"query": z, "key": z, "eps": 0.0, **options})
    graph = gk.threshold_graph(z, z, 0.0)
    with pytest.raises(TypeError, match="requests"):
        gk.evaluate(graph.degree())
    with pytest.raises(ValueError, match="at most 256"):
        gk.evaluate(*(graph.lazy @ z.clone() for _ in range(128)))
