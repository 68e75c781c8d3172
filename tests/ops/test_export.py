"""Exported programs give eager's results and gradients, at sizes that they were not traced at."""

import io

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import gsl_kernels as gk
from ops.oracle import SCORES, make_score


class Block(torch.nn.Module):
    """`x + f(x)`: the residual hides a missing gradient from any check that one exists."""

    def __init__(self, function, score="dot"):
        super().__init__()
        self.function, self.score, self.linear = function, score, torch.nn.Linear(4, 4)

    def forward(self, x):
        return x + self.function(self.linear(x), self.score)


def export(block, strict=False):
    example = torch.randn(12, 4, dtype=torch.float64)
    sizes = ({0: Dim("n", min=8)},)
    return torch.export.export(block.double(), (example,), dynamic_shapes=sizes, strict=strict)


def check(block, exported):
    for n in (12, 31):
        x, results = torch.randn(n, 4, dtype=torch.float64, requires_grad=True), []
        for module in (block, exported):
            out, parameters = module(x), dict(sorted(module.named_parameters()))
            results.append(
                (out, torch.autograd.grad(out.square().sum(), [x, *parameters.values()]))
            )
        assert_close(*results)


def attention(x, score):
    return gk.topk_attention(x, x, x, 5, score=score)


def topk_graph(x, score):
    return gk.topk(x, x, 5, score).softmax() @ x


def implicit(x, score):
    return gk.threshold_graph(x, x, -3.0 if score == "l2" else 0.1, score) @ x


@pytest.mark.parametrize("function", [attention, topk_graph, implicit])
@pytest.mark.parametrize("name", SCORES)
def test_every_score_trains_after_export(function, name):
    block = Block(function, make_score(name, 4))
    check(block, export(block).module())


def ids(x):
    return torch.arange(x.shape[0])


def given_edges(x):
    return gk.Graph.from_edge_index(torch.stack((ids(x) // 2, ids(x))), x[:, 0], x.shape[0])


def requests(x, score):
    graph = gk.threshold_graph(x, x, 0.0, exclude_self=True, batch=ids(x) // 7)
    mixed = (graph + graph.T + given_edges(x)).scale(x[:, 1]).dropout(0.3, seed=1)
    lazy = mixed.lazy
    product, *sums = gk.evaluate(lazy @ x, lazy.degree(), lazy.smoothness(x), lazy.squared_norm())
    return product + sum(sums)[:, None]


USES = {
    "options": lambda x, _: gk.topk_attention(
        x, x, x, 3, x[:, 0], is_causal=True, scale=x[:, :1].exp(), batch=ids(x) // 7
    ),
    "sparsemax": lambda x, _: gk.topk_attention(x, x, x, 5, normalize="sparsemax"),
    "rows": lambda x, _: gk.topk_attention(x, x, x, 5, rows=torch.tensor([6, 2])),
    "edge_scores": lambda x, _: gk.edge_scores(x, x, ids(x)[:, None] // 2, "cosine"),
    "topk_graph": lambda x, _: gk.topk_graph(x, x, 5, normalize="sparsemax", is_causal=True).T @ x,
    "edge list": lambda x, _: gk.topk(x, x, 3).graph().to_edge_index()[1].sum() * x,
    "given edges": lambda x, _: given_edges(x).dropout(0.3, seed=1).to_dense() @ x,
    "requests": requests,
}


@pytest.mark.parametrize("use", USES)
def test_each_use_trains_after_export(use):
    block = Block(USES[use])
    check(block, export(block).module())


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_traced_without_gradients_and_saved_still_trains(strict):
    block, file = Block(attention, make_score("WeightedCosine", 4)), io.BytesIO()
    with torch.no_grad():
        torch.export.save(export(block, strict), file)
    check(block, torch.export.load(file).module())


@pytest.mark.parametrize("function", [attention, implicit])
def test_forward_mode_raises_rather_than_giving_zeros(function):
    x = torch.randn(12, 4, dtype=torch.float64)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(export(Block(function)).module(), (x,), (x,))


UNSUPPORTED = {
    "store=True": lambda x, _: gk.threshold_graph(x, x, 0.0, store=True) @ x,
    "listing": lambda x, _: gk.threshold_graph(x, x, 0.0).topk(3) @ x,
    'ties="all"': lambda x, _: gk.topk_attention(x, x, x, 3, ties="all"),
    "sparse query": lambda x, _: gk.topk_attention(
        torch.sparse_coo_tensor(ids(x).expand(2, -1) * 0, x[:, 0], x.shape), x, x, 3
    ),
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_what_cannot_be_exported_is_named(cause):
    with pytest.raises(NotImplementedError, match=cause):
        export(Block(UNSUPPORTED[cause]))
