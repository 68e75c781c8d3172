"""Every method of `Graph` on each kind, from inputs to result, beside PyG or dense torch."""

import pytest
import torch
from torch.nn.functional import normalize
from torch_geometric import utils

import gsl_kernels as gk
import inputs
from peers import OURS

K = 5

METHODS = {  # of a graph g, features x, and half of the nodes. A new graph is then multiplied once.
    "@ x": lambda g, x, nodes: g @ x,
    "T": lambda g, x, nodes: g.T @ x,
    "+": lambda g, x, nodes: (g + g.T) @ x,
    "scale": lambda g, x, nodes: g.scale(x[:, 0], x[:, 1]) @ x,
    "dropout": lambda g, x, nodes: g.dropout(0.5) @ x,
    "subgraph": lambda g, x, nodes: g.subgraph(nodes) @ x[: len(nodes)],
    "take_rows": lambda g, x, nodes: g.take_rows(nodes) @ x,
    "topk": lambda g, x, nodes: g.topk(K) @ x,
    "degree": lambda g, x, nodes: g.degree(),
    "squared_norm": lambda g, x, nodes: g.squared_norm(),
    "smoothness": lambda g, x, nodes: g.smoothness(x),
    "squared_distance": lambda g, x, nodes: g.squared_distance(g.T),
    "to_edge_index": lambda g, x, nodes: g.to_edge_index(),
    "to_scipy": lambda g, x, nodes: g.to_scipy(),
    "to_dense": lambda g, x, nodes: g.to_dense(),
}


def _best(a, x):
    values, indices = a.topk(K)
    return (values[..., None] * x[indices]).sum(1)


def _listed(a):
    index = a.nonzero().T
    return index, a[index[0], index[1]]


def _sparse(a):
    from scipy.sparse import csr_matrix

    a = a.to_sparse_csr()
    return csr_matrix((a.values(), a.col_indices(), a.crow_indices()), a.shape)


DENSE = {
    "@ x": lambda a, x, nodes: a @ x,
    "T": lambda a, x, nodes: a.T @ x,
    "+": lambda a, x, nodes: (a + a.T) @ x,
    "scale": lambda a, x, nodes: (x[:, :1] * a * x[:, 1]) @ x,
    "dropout": lambda a, x, nodes: torch.dropout(a, 0.5, True) @ x,
    "subgraph": lambda a, x, nodes: a[nodes][:, nodes] @ x[: len(nodes)],
    "take_rows": lambda a, x, nodes: a[nodes] @ x,
    "topk": lambda a, x, nodes: _best(a, x),
    "degree": lambda a, x, nodes: a.sum(1),
    "squared_norm": lambda a, x, nodes: a.square().sum(1),
    "smoothness": lambda a, x, nodes: (a * torch.cdist(x, x).square()).sum(1) / 2,
    "squared_distance": lambda a, x, nodes: (a - a.T).square().sum(1),
    "to_edge_index": lambda a, x, nodes: _listed(a),
    "to_scipy": lambda a, x, nodes: _sparse(a),
    "to_dense": lambda a, x, nodes: a,
}

KINDS = {  # n, d, and eps
    "implicit": (4000, 64, 0.0),
    "low rank": (4000, 64, -1.0),
    "dense blocks": (1000, 2048, 0.0),
}


def threshold_case(kind, method, name, n, d):
    z, x, eps = torch.randn(n, d), torch.randn(n, 16), KINDS[kind][2]
    z, nodes = z.relu() if kind == "low rank" else z, torch.randperm(n)[: n // 2]
    assert kind in repr(gk.threshold_graph(z, z, eps))

    def dense():
        unit = normalize(z)
        return DENSE[method](torch.threshold_(unit @ unit.T, eps, 0.0), x, nodes)

    if name == OURS:
        return lambda: METHODS[method](gk.threshold_graph(z, z, eps), x, nodes)
    return dense


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("name", [OURS, "dense"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", KINDS)
def test_threshold_methods(measure, pytestconfig, kind, method, name):
    n, d = inputs.draw(pytestconfig, *KINDS[kind][:2])
    run = threshold_case(kind, method, name, n, d)
    measure(run, "methods", f"{kind}, n={n:,}, d={d}", name, method=method)


def _messages(edges, weight, x):
    return utils.scatter(x[edges[0]] * weight[:, None], edges[1], 0, len(x))


def _row_sums(edges, values, x):
    return utils.scatter(values, edges[1], 0, len(x))


def _with_transpose(edges, weight, sign):
    return torch.cat((edges, edges.flip(0)), 1), torch.cat((weight, sign * weight))


def _dropped(edges, weight):
    edges, kept = utils.dropout_edge(edges, 0.5)
    return edges, 2 * weight[kept]


def _squares(edges, weight, x):
    edges, weight = utils.coalesce(edges, weight, len(x))
    return _row_sums(edges, weight.square(), x)


def _best_edges(edges, weight, x):
    from torch_geometric.nn.pool.select.topk import topk

    edges, weight = utils.coalesce(edges, weight, len(x), sort_by_row=False)
    kept = topk(weight, K, edges[1])
    return edges[:, kept], weight[kept]


STORED = {  # ours, and PyG's on edges e and weights w. A new graph is not used.
    "@ x": (METHODS["@ x"], lambda e, w, x, nodes: _messages(e, w, x)),
    "T": (lambda g, x, nodes: g.T, lambda e, w, x, nodes: e.flip(0)),
    "+": (lambda g, x, nodes: g + g.T, lambda e, w, x, nodes: _with_transpose(e, w, 1)),
    "scale": (
        lambda g, x, nodes: g.scale(x[:, 0], x[:, 1]),
        lambda e, w, x, nodes: x[:, 0][e[1]] * w * x[:, 1][e[0]],
    ),
    "dropout": (lambda g, x, nodes: g.dropout(0.5), lambda e, w, x, nodes: _dropped(e, w)),
    "subgraph": (
        lambda g, x, nodes: g.subgraph(nodes),
        lambda e, w, x, nodes: utils.subgraph(nodes, e, w, True, len(x)),
    ),
    "take_rows": (
        lambda g, x, nodes: g.take_rows(nodes),
        lambda e, w, x, nodes: utils.bipartite_subgraph(
            (torch.arange(len(x)), nodes), e, w, True, (len(x),) * 2
        ),
    ),
    "topk": (lambda g, x, nodes: g.topk(K), lambda e, w, x, nodes: _best_edges(e, w, x)),
    "degree": (METHODS["degree"], lambda e, w, x, nodes: _row_sums(e, w, x)),
    "squared_norm": (METHODS["squared_norm"], lambda e, w, x, nodes: _squares(e, w, x)),
    "smoothness": (
        METHODS["smoothness"],
        lambda e, w, x, nodes: _row_sums(e, w * (x[e[0]] - x[e[1]]).square().sum(1) / 2, x),
    ),
    "squared_distance": (
        METHODS["squared_distance"],
        lambda e, w, x, nodes: _squares(*_with_transpose(e, w, -1), x),
    ),
    "to_edge_index": (
        METHODS["to_edge_index"],
        lambda e, w, x, nodes: utils.coalesce(e, w, len(x)),
    ),
    "to_scipy": (
        METHODS["to_scipy"],
        lambda e, w, x, nodes: utils.to_scipy_sparse_matrix(e.flip(0), w, len(x)).tocsr(),
    ),
    "to_dense": (
        METHODS["to_dense"],
        lambda e, w, x, nodes: utils.to_dense_adj(e, None, w, len(x)),
    ),
}


def stored_case(method, name, n, k):
    """Each node has k random neighbours, as in a kNN graph."""
    n = n // 20 if method == "to_dense" else n
    edges = torch.stack((torch.randint(n, (n * k,)), torch.arange(n).repeat_interleave(k)))
    weight, x, nodes = torch.rand(n * k), torch.randn(n, 16), torch.randperm(n)[: n // 2]
    graph, (ours, peer) = gk.Graph.from_edge_index(edges, weight, n), STORED[method]
    return (
        (lambda: ours(graph, x, nodes)) if name == OURS else lambda: peer(edges, weight, x, nodes)
    )


@pytest.mark.parametrize("name", [OURS, "PyG"])
@pytest.mark.parametrize("method", STORED)
def test_stored_methods(measure, pytestconfig, method, name):
    n, k = inputs.draw(pytestconfig, 70_000, 15)
    run = stored_case(method, name, n, k)
    measure(run, "methods", f"stored, n={n:,}, k={k}", name, method=method)
