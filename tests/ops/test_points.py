"""The k-d trees on the CPU, against the scan and the tiles, whose bits they must give."""

from functools import partial
from math import inf, nan
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels.backends import cpu
from gsl_kernels.graph import listing, radius
from gsl_kernels.graph.implicit import ImplicitGraph
from gsl_kernels.graph.stored import StoredGraph
from gsl_kernels.graph.streamed import StreamedGraph
from ops.test_cpu_routes import check_demand, check_route

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["32", "64"])


def spoiled(x, share, *values):
    """A copy in which about this share of the coordinates are drawn from `values`."""
    odd = x.new_tensor(values)[torch.randint(len(values), x.shape)]
    return torch.where(torch.rand(x.shape) < share, odd, x)


def subnormal_unit(x):
    """Squared distances between neighbours are then a few steps above zero."""
    return 1e-21 if x.dtype == torch.float32 else 1e-160


CLOUDS = {
    "a few odd": lambda x: spoiled(x, 0.002, nan, inf, -inf),
    "many NaN": lambda x: spoiled(x, 0.2, nan),
    "many infinite": lambda x: spoiled(x, 0.3, inf, -inf),
    "hardly any finite": lambda x: spoiled(x, 0.85, inf),
    "subnormal scores": lambda x: x * subnormal_unit(x),
    "zero scores": lambda x: x * subnormal_unit(x) * 1e-4,
    "overflow": lambda x: x * torch.finfo(x.dtype).max ** 0.5 * 8,
    "offset": lambda x: x + 0.01 / torch.finfo(x.dtype).eps,
    "lattice": lambda x: (x * 2).round(),
    "zero padding": lambda x: x * (x[..., :1] > 1),
}


@DTYPES
@pytest.mark.parametrize("kind", CLOUDS)
def test_tree_on_awkward_clouds(cpu_ops, kind, dtype):
    x, y = (CLOUDS[kind](torch.randn(n, 3, dtype=dtype)) for n in (700, 501))
    check_demand("tree", x, x, 40, "l2", exclude_self=True)
    check_demand("tree", y, x, 3, "l2")


MASKS = {
    "half": lambda m: torch.rand(m) < 0.5,
    "fewer than k": lambda m: torch.arange(m) % 400 == 7,
    "none": lambda m: torch.zeros(m, dtype=torch.bool),
    "each head's": lambda m: torch.rand(2, 1, m) < 0.8,
    "strided": lambda m: (torch.rand(m, 2) < 0.5)[:, 1],
    "bias": lambda m: torch.randn(m).half(),
    "lowest float": lambda m: spoiled(torch.zeros(m), 0.99, torch.finfo().min),
    "odd floats": lambda m: spoiled(torch.randn(m), 0.004, nan, inf, -inf),
}


@pytest.mark.parametrize("kind", MASKS)
def test_tree_with_a_mask_over_keys(cpu_ops, kind):
    x, mask = CLOUDS["a few odd"](torch.randn(2, 1000, 2)), MASKS[kind](1000)
    check_demand("tree", x, x, 12, "l2", attn_mask=mask, scale=3.0, exclude_self=True)
    check_demand("tree", x, x[0], 12, "l2", attn_mask=mask)


def test_tree_leaves_other_masks_to_the_scan(cpu_ops):
    x = torch.randn(700, 2)
    check = partial(check_route, "exact", x, x, 3, "l2", demand=["tree"])
    check(attn_mask=torch.rand(700, 700) < 0.5)
    check(attn_mask=torch.randn(700), scale=torch.rand(700, 1) + 1)


def test_tree_with_equal_copies_and_with_few_keys(cpu_ops):
    x = CLOUDS["a few odd"](torch.randn(9000, 2))
    check_demand("tree", x[:700], x[:700].clone(), 3, "l2")
    check_demand("tree", x, x[:400], 1, "l2")


def test_tree_on_causal_and_odd_points(cpu_ops):
    x = CLOUDS["a few odd"](torch.randn(3500, 2))
    check_demand("tree", x[:1500], x[:1500], 7, "l2", is_causal=True)
    ptr = torch.tensor([0, 1, 1, 1800, 3500])
    check_demand("tree", x, x, 7, "l2", is_causal=True, ptr=ptr, exclude_self=True)


def sphere(n, d, dtype=torch.float32):
    return torch.nn.functional.normalize(torch.randn(n, d, dtype=dtype))


DIRECTIONS = {
    "unit": lambda x: x,
    "within rounding": lambda x: x[torch.randint(60, (len(x),))] + 1e-4 * x,
    "some odd": lambda x: spoiled(x, 0.0005, nan, inf, -inf),
    "any lengths": lambda x: x * torch.randn(len(x), 1).exp(),
    "subnormal scores": lambda x: x * 1e-21,
    "some overflow": lambda x: torch.cat((x[:-3], x[-3:] * 3e19))[torch.randperm(len(x))],
}


@pytest.mark.parametrize("kind", DIRECTIONS)
def test_tree_on_inner_products(cpu_ops, kind):
    x = DIRECTIONS[kind](sphere(1500, 3))
    check_demand("tree", x, x, 9, "dot", exclude_self=True)


def test_tree_is_kept_only_where_a_probe_finds_that_it_pays():
    noise = torch.randn(5200, 12)
    check_route("exact", noise, noise, 2, "l2")
    sheet = noise[:, :2] @ torch.randn(2, 12)
    check_route("tree", sheet, sheet, 2, "l2")
    check_route("exact", noise[:2000, :3], noise[:2000, :3], 2, "dot")
    check_route("tree", sphere(2000, 3), sphere(2000, 3), 2, "dot")


def l2_graph(query, key, eps, kind, **options):
    graph = gk.threshold_graph(query, key, eps, "l2", **options)
    assert type(graph) is kind
    return graph


def tiled_graph(query, key, eps, **options):
    with mock.patch.object(radius, "MAX_DIM", 0):
        return l2_graph(query, key, eps, ImplicitGraph, store=False, **options)


def check_same_edges(query, key, eps, **options):
    """The search lists what the tiles list, in the same order, and whatever its probe finds."""
    always = mock.patch.multiple(radius, MOST_WORK=inf, FEW_POINTS=0)
    with always, mock.patch.object(cpu, "within", wraps=cpu.within) as search:
        got = l2_graph(query, key, eps, StoredGraph, store=True, **options).to_edge_index()
    assert search.called
    want = tiled_graph(query, key, eps, **options).to_edge_index()
    assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@DTYPES
@pytest.mark.parametrize("kind", CLOUDS)
def test_tree_lists_a_radius_on_awkward_clouds(cpu_ops, kind, dtype):
    x = CLOUDS[kind](torch.randn(300, 3, dtype=dtype))
    distances = (x[:100, None] - x).square().sum(-1).nan_to_num(inf, inf).flatten()
    level = -distances.kthvalue(1500).values.item()  # a score that occurs: `>` must be strict
    check_same_edges(x, x, level, exclude_self=True)


@pytest.mark.parametrize("seed", range(12))
def test_radius_with_any_scope_and_levels(cpu_ops, seed):
    torch.manual_seed(seed)
    n, m, d = (int(torch.randint(1, most, ())) for most in (400, 400, 16))
    heads = [(), (2,)][seed % 2]
    query = torch.randn(*heads, n, d)
    key = query if seed % 3 == 0 else torch.randn(*heads[: seed % 4 // 2], m, d)
    options = {"exclude_self": seed % 5 < 3 and key is query}
    if seed >= 6:
        options["batch"] = torch.randint(5, (n,)).sort().values
        options["key_batch"] = (torch.randint(5, key.shape[-2:-1]) | 1).sort().values
    levels = spoiled(-torch.rand(*heads, n, 1) * d, 0.05, 0.0, inf, -inf, nan)
    check_same_edges(query, key, levels, **options)


def test_radius_graph_is_the_dense_one(cpu_ops):
    x = torch.rand(1200, 2, dtype=torch.float64)
    scores = -(x[:, None] - x).square().sum(-1)
    edges, weights = l2_graph(x, x, -0.003, StoredGraph).to_edge_index()
    assert torch.equal(edges.flip(0).T, (scores > -0.003).nonzero())
    assert_close(weights, scores[scores > -0.003])


def test_radius_graph_s_kind_follows_its_edges():
    x = torch.rand(2000, 2)
    l2_graph(x, x, -0.002, StoredGraph)
    l2_graph(x, x, -0.002, StreamedGraph, store=False)
    l2_graph(x, x, 0.0, StreamedGraph, store=False).to_edge_index(0)
    l2_graph(x, x, -0.1, ImplicitGraph)
    l2_graph(x[:100], x, -0.002, ImplicitGraph)
    l2_graph(x, x, -0.002, ImplicitGraph, store=False, backend="chunked")
    with mock.patch.object(listing, "STORED_EDGES", 10):
        l2_graph(x, x, -0.002, StoredGraph)
        with mock.patch.object(radius, "STORED_PER_POINT", 5):
            l2_graph(x, x, -0.002, StreamedGraph)


@pytest.fixture
def small_parts():
    with (
        mock.patch.object(listing, "STORED_EDGES", 1),
        mock.patch.object(radius, "PART_PER_POINT", 2),
    ):
        yield


def ring(n):
    nodes = torch.arange(n)
    weights = torch.linspace(1, 2, n, dtype=torch.float64)
    return gk.Graph.from_edge_index(torch.stack((nodes, nodes.roll(1))), weights)


CHANGES = {
    "none": lambda graph, x: graph,
    "transpose": lambda graph, x: graph.scale(x[:, 0]).T,
    "dropout": lambda graph, x: graph.dropout(0.4, seed=1),
    "subgraph": lambda graph, x: graph.subgraph(torch.arange(len(x)).flip(0)),
    "symmetric": lambda graph, x: graph.scale(x[:, 0]) + graph.T,
    "with stored edges": lambda graph, x: ring(len(x)) + graph,
    "with tiles": lambda graph, x: gk.threshold_graph(x, x, 0.999, store=False) + graph,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("store", [True, False])
def test_radius_graph_s_methods_and_gradients(small_parts, store, change):
    points = torch.rand(700, 2, dtype=torch.float64, requires_grad=True)
    x = torch.randn(700, 3, dtype=torch.float64, requires_grad=True)
    graph = l2_graph(points, points, -0.003, StoredGraph if store else StreamedGraph, store=store)
    assert store or len(graph.parts) > 2

    def results(graph):
        graph = CHANGES[change](graph, x)
        sums = graph @ x, graph.degree(), graph.squared_norm(), graph.smoothness(x)
        sparse = graph.smoothness(x.detach().relu().to_sparse())
        found = [
            *sums,
            sparse,
            graph.to_dense(),
            graph.topk(2).to_dense(),
            graph.take_rows(torch.tensor([5])) @ x,
        ]
        return found, torch.autograd.grad(sum(y.sin().sum() for y in found), (points, x))

    assert_close(results(graph), results(tiled_graph(points, points, -0.003)))


def test_a_streamed_graph_never_changes_and_holds_no_edges(small_parts):
    points, factor = torch.rand(2000, 2, requires_grad=True), torch.rand(2000)
    graph = l2_graph(points, points, -0.002, StreamedGraph, store=False).scale(factor)
    before, saved = graph.degree(), []
    with torch.no_grad():
        points.mul_(2), factor.zero_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        assert torch.equal(graph.degree(), before)
    assert max(saved, default=0) <= points.numel()
    with pytest.raises(ValueError, match=f"has {graph.edges} edges"):
        graph.to_edge_index(graph.edges - 1)


def test_transforms_use_the_tiles():
    points, x = torch.rand(1000, 2), torch.randn(3, 1000)
    graph = l2_graph(points, points, -0.002, StreamedGraph, store=False)
    assert_close(torch.vmap(graph.__matmul__)(x), (graph @ x.T).T)

    traced = make_fx(lambda z: gk.threshold_graph(z, z, -0.002, "l2", store=False).degree())(
        points / 2
    )
    assert_close(traced(points), graph.degree())

    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        dual = forward_ad.make_dual(points, points)
        gk.threshold_graph(dual, dual, -0.002, "l2").degree()
    assert_close(torch.func.grad(lambda x: (graph @ x).sum())(x[0]), graph.T.degree())

    def total(points):
        return gk.threshold_graph(points, points, -0.002, "l2").degree().sum()

    assert_close(torch.func.grad(total)(points), torch.autograd.functional.jacobian(total, points))


def test_radius_graph_does_not_depend_on_threads():
    x, found, before = torch.rand(5000, 3), [], torch.get_num_threads()
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        found.append(l2_graph(x, x, -0.01, StoredGraph).to_edge_index())
    assert_close(found[1:], found[:-1], rtol=0, atol=0)


@pytest.mark.parametrize("nodes", [0, 1, 7, 300])
@pytest.mark.parametrize("sample", [0, 1, 5, 1000, 0.0, 0.3, 1.0])
def test_lowest_degree_nodes_of_one_graph(nodes, sample):
    edges = torch.randint(max(nodes, 1), (2, 3 * nodes))
    order = edges[1].bincount(minlength=nodes).argsort(stable=True)
    want = order[: gk.sample_sizes(torch.tensor([nodes]), sample)].sort().values
    assert torch.equal(gk.lowest_degree_nodes(edges, nodes, sample), want)
