"""Each method of a stored `Graph` against the same operation on a dense matrix."""

import pytest
import torch
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels import reference


def random_graph(ops, n=9, m=9, edges=40):
    """A graph with duplicate edges, self-loops and an isolated last node; and its matrix."""
    index = torch.stack((torch.randint(m - 1, (edges,)), torch.randint(n - 1, (edges,))))
    weight = torch.randn(edges, dtype=torch.float64, requires_grad=True)
    dense = weight.new_zeros(n, m).index_put((index[1], index[0]), weight, accumulate=True)
    return ops.graph(index, weight, (n, m)), ops.to(dense), weight


OPERATIONS = {
    "product": (lambda g, x: g @ x, lambda a, x: a @ x),
    "vector": (lambda g, x: g @ x[:, 0], lambda a, x: a @ x[:, 0]),
    "transpose": (lambda g, x: g.T @ x, lambda a, x: a.T @ x),
    "sum": (lambda g, x: (g + g.T) @ x, lambda a, x: (a + a.T) @ x),
    "scale": (
        lambda g, x: g.scale(x[:, 0], x[:, 1]).scale(2).to_dense(),
        lambda a, x: 2 * x[:, :1] * a * x[:, 1],
    ),
    "degree": (lambda g, x: g.degree(), lambda a, x: a.sum(1)),
    "squared_norm": (lambda g, x: g.squared_norm(), lambda a, x: a.square().sum(1)),
    "smoothness": (
        lambda g, x: g.smoothness(x),
        lambda a, x: (a * (x[:, None] - x).square().sum(-1)).sum(1) / 2,
    ),
    "squared_distance": (
        lambda g, x: g.squared_distance(g.T),
        lambda a, x: (a - a.T).square().sum(1),
    ),
    "subgraph": (
        lambda g, x: g.subgraph(torch.tensor([5, 0, 8, 2], device=x.device)).to_dense(),
        lambda a, x: a[[5, 0, 8, 2]][:, [5, 0, 8, 2]],
    ),
    "take_rows": (
        lambda g, x: g.take_rows(torch.tensor([5, 0, 8], device=x.device)) @ x,
        lambda a, x: a[[5, 0, 8]] @ x,
    ),
    "gram": (
        lambda g, x: gk.gram_graph(g, x[:, 0]) @ x,
        lambda a, x: a.T @ (x[:, :1] * a) @ x,
    ),
    "subgraph_by_mask": (
        lambda g, x: g.subgraph(x[:, 0] > 0).to_dense(),
        lambda a, x: a[x[:, 0] > 0][:, x[:, 0] > 0],
    ),
}


@pytest.mark.parametrize("edges", [40, 0])
@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_gradients(ops, name, edges):
    graph, dense, weight = random_graph(ops, edges=edges)
    x = torch.randn(9, 21, dtype=torch.float64, requires_grad=True)
    got, want = (f(g, ops.to(x)) for f, g in zip(OPERATIONS[name], (graph, dense), strict=True))
    assert_close(got, want)
    grad = torch.randn_like(want)
    grads = (torch.autograd.grad(y, (x, weight), grad, materialize_grads=True) for y in (got, want))
    assert_close(*grads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rectangular_products_keep_the_dtype(ops, dtype):
    graph, dense, _ = random_graph(ops, 5, 12)
    x = ops.to(torch.randn(12, 3).to(dtype))
    assert graph.T.shape == (12, 5)
    assert_close(graph @ x, (dense @ x.double()).to(dtype))


def test_exports_list_each_entry_once(ops):
    graph, dense, _ = random_graph(ops, 5, 7)
    index, weight = graph.to_edge_index()
    assert len(weight) == dense.count_nonzero()
    assert_close(weight, dense[index[1], index[0]])
    assert_close(torch.from_numpy(graph.to_scipy().toarray()), dense.cpu())


def test_scipy_merges_the_duplicates_of_sorted_rows_in_its_own_memory():
    index, weight = torch.tensor([[2, 0, 2, 1], [0, 0, 0, 2]]), torch.tensor([1.0, 2, 3, 4])
    graph = gk.Graph.from_edge_index(index, weight)
    matrix, want = graph.to_scipy(), [[2, 0, 4], [0, 0, 0], [0, 4, 0]]
    assert matrix.nnz == 3 and matrix.toarray().tolist() == graph.to_dense().tolist() == want


def test_topk_adds_duplicates_first_and_ties_to_the_lower_column():
    index = torch.tensor([[3, 2, 1, 0, 0, 1], [0, 0, 0, 0, 0, 1]])
    graph = gk.Graph.from_edge_index(index, torch.tensor([3.0, 3, 1, 2, 2, -1]))
    assert graph.topk(2).to_dense()[:2].tolist() == [[4, 0, 3, 0], [0, -1, 0, 0]]


def test_dropout_depends_only_on_seed_and_entry():
    index = torch.cartesian_prod(torch.arange(100), torch.arange(100)).T
    graph = gk.Graph.from_edge_index(index)
    dropped = graph.dropout(0.2, seed=7).to_dense()
    assert dropped.unique().tolist() == [0, 1.25]
    assert abs(dropped.mean() - 1) < 0.02
    assert (dropped.mean(0) - 1).abs().max() < 0.25 and (dropped.mean(1) - 1).abs().max() < 0.25
    shuffled = gk.Graph.from_edge_index(index[:, torch.randperm(10_000)])
    assert torch.equal((graph + shuffled).dropout(0.2, seed=7).to_dense(), 2 * dropped)
    for other in (graph.dropout(0.2, seed=8).to_dense(), dropped.T):
        assert abs((other == dropped).float().mean() - 0.68) < 0.03  # as for independent masks
    assert not graph.dropout(1.0, seed=7).to_dense().any()


@pytest.mark.parametrize("normalize", ["softmax", "sparsemax"])
def test_graph_of_topk_is_the_attention_matrix(normalize):
    query, key, value = torch.randn(3, 2, 12, 4, dtype=torch.float64)
    options = {"batch": torch.arange(12) // 5, "rows": torch.tensor([11, 0, 6]), "scale": 1.0}
    top = gk.topk(query, key, 3, **options)
    graph = getattr(top, normalize)()
    assert graph.shape == (24, 24) and (graph.to_edge_index()[1] > 0).all()
    want = reference.topk_attention(query, key, value, 3, normalize=normalize, **options)
    assert_close(graph @ value, want)
    assert_close(graph @ value.flatten(0, 1), want.flatten(0, 1))
    assert_close(top.graph().degree().sum(), top.values[top.mask].sum())
