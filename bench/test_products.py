"""The ops on given edges, forward and backward, beside torch's gathers and sparse products."""

import pytest
import torch

import gsl_kernels as gk
import inputs
from peers import OURS


def _gather(x, index):
    return x.index_select(0, index.flatten()).view(*index.shape, -1)


def _sparse_product(x, index, weight, edges):
    matrix = torch.sparse_coo_tensor(edges.flip(0), weight, (len(x),) * 2, check_invariants=False)
    return torch.sparse.mm(matrix, x)


def _graph(x, weight, edges):
    return gk.Graph.from_edge_index(edges, weight, len(x))


OPERATIONS = {
    "edge_scores": {
        OURS: lambda x, index, weight, edges: gk.edge_scores(x, x, index),
        "gather": lambda x, index, weight, edges: (x[:, None] * _gather(x, index)).sum(-1),
    },
    "graph @ x": {
        OURS: lambda x, index, weight, edges: _graph(x, weight, edges) @ x,
        "gather": lambda x, index, weight, edges: torch.zeros_like(x).index_add_(
            0, edges[1], _gather(x, edges[0]) * weight[:, None]
        ),
        "torch.sparse": _sparse_product,
    },
    "graph.smoothness(x)": {
        OURS: lambda x, index, weight, edges: _graph(x, weight, edges).smoothness(x),
        "gather": lambda x, index, weight, edges: (
            (x[:, None] - _gather(x, index)).square().sum(-1) * weight.view_as(index) / 2
        ).sum(1),
    },
}


@pytest.mark.parametrize("shape", [(2700, 16, 4), (8000, 128, 16)], ids=str)
@pytest.mark.parametrize(("op", "name"), [(op, x) for op in OPERATIONS for x in OPERATIONS[op]])
def test_products(measure, pytestconfig, shape, op, name):
    n, d, k = inputs.draw(pytestconfig, *shape)
    x, weight = torch.randn(n, d, requires_grad=True), torch.rand(n * k, requires_grad=True)
    index = torch.randint(n, (n, k))
    edges = torch.stack((index.flatten(), torch.arange(n).repeat_interleave(k)))

    def run():
        out = OPERATIONS[op][name](x, index, weight, edges)
        return torch.autograd.grad(out, (x, weight), out.detach(), allow_unused=True)

    measure(run, "products", f"{op}, n={n:,}, d={d}, k={k}", name)
