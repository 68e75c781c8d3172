"""The view that a learner scores under `context`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

import gsl_kernels as gk
from gsl_models.data.features import to_csr
from gsl_models.nn import Context, State

from . import dense
from .samples import random_graph
from .test_networks import build


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(n=st.integers(1, 25), d=st.integers(1, 12), hops=st.integers(0, 3), words=st.booleans())
def test_at_full_width_it_keeps_every_inner_product(n, d, hops, words):
    torch.manual_seed(n)
    graph, context = random_graph(n, d), Context(d, 16, hops).double()
    x = expected = graph.x.relu()
    context.fit(to_csr(x) if words else x, words)
    if words:
        expected = normalize(x * torch.log1p(n / (1 + (x > 0).sum(0))))
    spread = dense.normalized(dense.adjacency_of(graph)).matrix_power(hops)
    expected = spread @ (expected - expected.mean(0))
    for features in (x, to_csr(x)):  # new data is weighted as the fitted data was
        view = context(State.of(features, graph.edge_index, graph.edge_weight))
        torch.testing.assert_close(view @ view.T, expected @ expected.T, atol=1e-6, rtol=1e-5)


def test_it_keeps_the_directions_that_vary_most():
    x, context = torch.randn(200, 6) * torch.tensor([0.1, 5, 0.1, 0.1, 3, 0.1]), Context(6, 2, 0)
    context.fit(x)
    assert context.basis.abs().argmax(0).tolist() == [1, 4]


@pytest.mark.parametrize(("score", "searches"), [("cosine", 2), ("weighted-cosine", 3)])
def test_a_constant_graph_is_selected_once_for_each_input(score, searches, monkeypatch):
    calls, select = [], gk.topk_graph
    monkeypatch.setattr(gk, "topk_graph", lambda *a, **k: calls.append(1) or select(*a, **k))
    model, graph = build("dgsln", "node", preset="tuned", k=3, score=score), random_graph(20)
    state = model.prepare(graph)
    for _ in range(2):
        model(state).logits.sum().backward()
    graph.x = torch.randn_like(graph.x)
    changed = model(state._replace(x=graph.x)).logits
    assert len(calls) == searches
    torch.testing.assert_close(changed, model(graph).logits)
