"""Every method of `Graph` on each kind, beside PyG or dense torch: `python bench/graph_methods.py`.

It prints the peer's time over ours, without gradients. The two take turns; the best round counts.
"""

import argparse
import random
import warnings
from time import perf_counter

import torch
from scipy.sparse import csr_matrix
from torch.nn.functional import normalize
from torch_geometric import utils
from torch_geometric.nn.pool.select.topk import topk

import gsl_kernels as gk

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
    "scale, topk": lambda g, x, nodes: g.scale(x[:, 0], x[:, 1]).topk(K) @ x,
    "cached": lambda g, x, nodes: _three_layers(g.cached(), x),
    "degree": lambda g, x, nodes: g.degree(),
    "squared_norm": lambda g, x, nodes: g.squared_norm(),
    "smoothness": lambda g, x, nodes: g.smoothness(x),
    "squared_distance": lambda g, x, nodes: g.squared_distance(g.T),
    "to_edge_index": lambda g, x, nodes: g.to_edge_index(),
    "to_scipy": lambda g, x, nodes: g.to_scipy(),
    "to_dense": lambda g, x, nodes: g.to_dense(),
}


def _three_layers(a, x):
    return a @ (a @ (a @ x).relu()).relu()


def _best(a, x):
    values, indices = a.topk(K)
    return (values[..., None] * x[indices]).sum(1)


def _listed(a):
    index = a.nonzero().T
    return index, a[index[0], index[1]]


def _sparse(a):
    a = a.to_sparse_csr()
    return csr_matrix((a.values(), a.col_indices(), a.crow_indices()), a.shape)


DENSE = {
    "@ x": lambda a, x, nodes: a @ x,
    "T": lambda a, x, nodes: a.T @ x,
    "+": lambda a, x, nodes: (a + a.T) @ x,
    "scale": lambda a, x, nodes: a.mul_(x[:, :1]).mul_(x[:, 1]) @ x,
    "dropout": lambda a, x, nodes: torch.dropout(a, 0.5, True) @ x,
    "subgraph": lambda a, x, nodes: a[nodes][:, nodes] @ x[: len(nodes)],
    "take_rows": lambda a, x, nodes: a[nodes] @ x,
    "topk": lambda a, x, nodes: _best(a, x),
    "scale, topk": lambda a, x, nodes: _best(a.mul_(x[:, :1]).mul_(x[:, 1]), x),
    "cached": lambda a, x, nodes: _three_layers(a, x),
    "degree": lambda a, x, nodes: a.sum(1),
    "squared_norm": lambda a, x, nodes: a.square_().sum(1),
    "smoothness": lambda a, x, nodes: a.mul_(torch.cdist(x, x).square_()).sum(1) / 2,
    "squared_distance": lambda a, x, nodes: (a - a.T).square_().sum(1),
    "to_edge_index": lambda a, x, nodes: _listed(a),
    "to_scipy": lambda a, x, nodes: _sparse(a),
    "to_dense": lambda a, x, nodes: a,
}

KINDS = {  # n, d, and eps
    "implicit": (4000, 64, 0.0),
    "low rank": (4000, 64, -1.0),
    "dense blocks": (1000, 2048, 0.0),
}


def threshold_case(kind, method, n, d):
    """Both sides start from the features."""
    z, x, eps = torch.randn(n, d), torch.randn(n, 16), KINDS[kind][2]
    z, nodes = z.relu() if kind == "low rank" else z, torch.randperm(n)[: n // 2]
    assert kind in repr(gk.threshold_graph(z, z, eps))

    def dense():
        unit = normalize(z)
        return DENSE[method](torch.threshold_(unit @ unit.T, eps, 0.0), x, nodes)

    return lambda: METHODS[method](gk.threshold_graph(z, z, eps), x, nodes), dense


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


def stored_case(method, n, k):
    """Each node has k random neighbours, as in a kNN graph."""
    n = n // 20 if method == "to_dense" else n
    edges = torch.stack((torch.randint(n, (n * k,)), torch.arange(n).repeat_interleave(k)))
    weight, x, nodes = torch.rand(n * k), torch.randn(n, 16), torch.randperm(n)[: n // 2]
    graph, (ours, peer) = gk.Graph.from_edge_index(edges, weight, n), STORED[method]
    return lambda: ours(graph, x, nodes), lambda: peer(edges, weight, x, nodes)


def speed_up(ours, peer):
    best = [float("inf")] * 2
    for rounds in range(1, 8):
        for i, function in enumerate((ours, peer)):
            start = perf_counter()
            function()
            best[i] = min(best[i], perf_counter() - start)
        if rounds > 1 and rounds * sum(best) > 0.25:
            break
    ratio = best[1] / best[0]
    return f"{ratio:.0f}×" if ratio >= 10 else f"{ratio:.1f}×"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", type=int, default=0, help="a seed that moves the sizes a little"
    )
    seed = parser.parse_args().shapes
    warnings.filterwarnings("ignore", "Sparse CSR")
    torch.manual_seed(seed)
    generator = random.Random(seed)

    def moved(*sizes):
        return [round(size * generator.uniform(0.85, 1.15)) if seed else size for size in sizes]

    stored, sizes = moved(70_000, 15), {kind: moved(*case[:2]) for kind, case in KINDS.items()}
    kinds = [f"{kind.capitalize()}, n={n:,}, d={d:,}" for kind, (n, d) in sizes.items()]
    print("| Method | Stored, n={:,}, k={} |".format(*stored), " | ".join(kinds), "|")
    print("| ---" + " | ---:" * 4, "|")
    for method in METHODS:
        cells = [speed_up(*stored_case(method, *stored)) if method in STORED else ""]
        cells += [speed_up(*threshold_case(kind, method, *sizes[kind])) for kind in KINDS]
        print(f"| `{method}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
