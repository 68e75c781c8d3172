"""A graph never changes, frees its memory at once, and can be built on any number of times."""

import gc

import pytest
import torch
from torch.testing import assert_close

import gsl_kernels as gk


class Biased(gk.scores.Score):
    """Hands its own tensors to the kernels."""

    def __init__(self, bias):
        super().__init__(3)
        self.bias = bias

    def lower(self, query, key):
        return gk.scores.Lowered("dot", query, key, None, self.bias, self.bias)


def from_top(method, k, **options):
    def make():
        x = torch.randn(9, 3)
        top = gk.topk(x, x, k, **options)
        return getattr(top, method)(), [x, *top, top.rows]

    return make


def from_edges():
    index, weight = torch.tensor([[0, 1, 2], [1, 2, 0]]), torch.rand(3)
    return gk.Graph.from_edge_index(index, weight), [index, weight]


def thresholded(store):
    x, bias, eps, factor = torch.randn(9, 3), *torch.rand(3, 9)
    graph = gk.threshold_graph(x, x, eps, Biased(bias), store=store)
    return graph.scale(factor), [x, bias, eps, factor]


def tied(mask):
    x = torch.ones(9, 3)
    return gk.topk_graph(x, x, 2, attn_mask=mask, ties="all"), [x, mask]


GRAPHS = {
    "scores": from_top("graph", 3),
    "softmax": from_top("softmax", 3),
    "sparsemax": from_top("sparsemax", 1),
    "rows": from_top("softmax", 1, rows=torch.tensor([4, 2])),
    "edges": from_edges,
    "stored": lambda: thresholded(True),
    "implicit": lambda: thresholded(False),
    "ties under a mask": lambda: tied(torch.rand(9, 9) < 0.8),
    "ties under a bias of keys": lambda: tied(torch.ones(9)),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_editing_what_a_graph_took_or_gave_leaves_it_alone(name):
    graph, tensors = GRAPHS[name]()
    before = graph.to_dense().clone()
    tensors += [*graph.to_edge_index(), *graph.T.to_edge_index(), graph.to_dense(), graph.degree()]
    for x in tensors:
        if x is not None:
            x[..., ::2] = 0
    graph.to_scipy().data[:] = 0
    assert torch.equal(graph.to_dense(), before)


def test_indices_that_were_edited_out_of_range_make_no_graph():
    top = gk.topk(torch.randn(5, 3), torch.randn(5, 3), 2)
    top.indices += 10**9
    with pytest.raises(IndexError, match="indices"):
        top.softmax()


def tensors_in_cycles(step):
    step()  # imports and caches
    gc.collect()
    gc.disable()
    try:
        step()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        return [x.shape for x in gc.garbage if type(x) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


@pytest.mark.parametrize("store", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_training_step_leaves_nothing_for_the_collector(store, sparse):
    def step():
        x = torch.randn(40, 6, requires_grad=True)
        z = x.relu().to_sparse() if sparse else x
        graph = gk.threshold_graph(z, z, 0.1, store=store)
        graph = graph + graph.T + gk.topk_graph(z, z, 3, ties="all")
        graph = graph.dropout(0.2).subgraph(torch.arange(40)).scale(x[:, 0])
        results = gk.evaluate(graph.lazy @ x, graph.lazy.smoothness(z), graph.lazy.squared_norm())
        results += graph.topk(2).degree(), graph.to_dense(), gk.topk_attention(z, z, x, 3)
        sum(y.sum() for y in results).backward()

    assert tensors_in_cycles(step) == []


CHAINS = {
    "symmetrise": (40, lambda g: (g + g.T).scale(0.5), lambda a: (a + a.T) / 2),
    "double": (40, lambda g: (g + g).scale(0.5), lambda a: a),
    "scale": (1500, lambda g: g.scale(0.999), lambda a: a * 0.999),
}


@pytest.mark.parametrize("kind", ["stored", "implicit", "both"])
@pytest.mark.parametrize("chain", CHAINS)
def test_long_chains_of_operations(chain, kind):
    times, on_graph, on_matrix = CHAINS[chain]
    query, key = inputs = [torch.randn(9, 3).double().requires_grad_() for _ in range(2)]
    graph = gk.threshold_graph(query, key, 0.1, store=kind == "stored")
    graph = graph + gk.topk(query, key, 2).softmax() if kind == "both" else graph
    matrix = graph.to_dense()
    for _ in range(times):
        graph, matrix = on_graph(graph), on_matrix(matrix)
    assert_close(graph.T.to_dense(), matrix.T)
    outs = graph @ key, matrix @ key
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(y.square().sum(), inputs, retain_graph=True) for y in outs))
