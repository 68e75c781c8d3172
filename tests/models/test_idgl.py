"""IDGL against its dense float64 transcription."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data

import gsl_kernels as gk
from gsl_kernels.graph import blocks, matmul
from gsl_kernels.ops import gram
from gsl_models import IDGL
from gsl_models.models import IDGLSettings, Shape
from gsl_models.nn.similarity import draw_anchors
from gsl_models.reference import DenseIDGL
from gsl_models.training.tasks import task_loss

from .samples import random_batch, random_graph

TERMS = {"skip": 0.4, "update": 0.6, "smoothness": 0.3, "barrier": 0.1, "frobenius": 0.2}
BASE = {
    **TERMS,
    "hidden": 6,
    "heads": 2,
    "k": 5,
    "epsilon": 0.3,
    "iterations": 5,
    "tolerance": 1e-4,
}
NO_DROPOUT = {"dropout": 0, "iteration_dropout": 0, "text_dropout": 0}
FORMS = {
    "plain": {},
    "factored": {"epsilon": 0},
    "anchors": {"anchors": 9},
    "factored anchors": {"anchors": 0.5, "epsilon": 0},
    "top-k": {"top_k": 4},
    "top-k anchors": {"top_k": 3, "anchors": 9},
    "no regulariser": {"smoothness": 0, "barrier": 0, "frobenius": 0},
    "barrier alone": {"smoothness": 0, "frobenius": 0, "anchors": 9},
    "no iteration": {"iterations": 0},
    "fixed": {"stopping": "fixed", "iterations": 3, "tolerance": 10},
}


class SameMasks(DenseIDGL):
    """Drops the entries that a `Graph` would."""

    def drop_entries(self, a):
        ones = torch.ones_like(a)
        graph = gk.Graph.from_edge_index(ones.T.nonzero().T, ones.flatten(), tuple(a.shape))
        return a * graph.dropout(self.settings.feature_dropout).to_dense()


def models(data, level="node", regression=False, extras=None, dense=DenseIDGL, **values):
    width = data.x.shape[1] if data.x.dim() > 1 else 1
    shape = Shape(width, 3, level, regression, data.edge_index is not None, None, extras or {})
    chosen = IDGLSettings(**BASE | NO_DROPOUT | values)
    ours, theirs = IDGL(shape, chosen).double(), dense(shape, chosen).double()
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def step(model, data, y):
    torch.manual_seed(1)
    output = model(data)
    loss = model.loss(output, lambda logits: task_loss(logits, y))
    loss.backward()
    return output, loss, {name: p.grad for name, p in model.named_parameters()}


def compare(data, level="node", regression=False, **values):
    count = data.x.shape[0] if level == "node" else data.num_graphs
    y = torch.rand(count, 3).double() if regression else torch.randint(3, (count,))
    ours, theirs = (step(m, data, y) for m in models(data, level, regression, **values))
    assert ours[0].iterations.tolist() == theirs[0].iterations.tolist()
    torch.testing.assert_close(ours[0].passes, theirs[0].passes, rtol=1e-8, atol=1e-9)
    torch.testing.assert_close(ours[1:], theirs[1:], rtol=1e-7, atol=1e-9)
    known = ~ours[0].changes.isnan()
    torch.testing.assert_close(ours[0].changes[known], theirs[0].changes[known])
    return ours[0]


def without_edges(data):
    data.edge_index = data.edge_weight = None
    return data


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("edges", [True, False])
def test_one_graph(form, edges):
    data = random_graph(30)
    compare(data if edges else without_edges(data), **FORMS[form])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("edges", [True, False])
def test_batch(form, edges):
    data = random_batch((12, 1, 23, 3, 17))
    compare(data if edges else without_edges(data), "graph", not edges, **FORMS[form])


@pytest.mark.parametrize("form", ["plain", "factored", "anchors", "top-k"])
def test_sparse_features(form):
    data = random_graph(30, d=40)
    x = data.x.abs() * (torch.rand(30, 40) < 0.2)
    x[3] = 0
    data.x = x.to_sparse()
    compare(data, **FORMS[form] | {"epsilon": 0.1 if form != "factored" else 0})


@pytest.mark.parametrize("form", ["plain", "anchors"])
def test_batch_of_sparse_features_without_edges(form):
    data = without_edges(random_batch((12, 1, 7)))
    x = torch.rand(20, 9).double() * (torch.rand(20, 9) < 0.7)
    data.x = x.to_sparse()
    compare(data, "graph", **FORMS[form])


@pytest.mark.parametrize("form", ["plain", "factored", "anchors", "factored anchors"])
def test_dropout_with_equal_masks(form):
    rates = {"dropout": 0.3, "iteration_dropout": 0.2, "feature_dropout": 0.4}
    compare(random_graph(30), dense=SameMasks, **rates, **FORMS[form])


@pytest.mark.parametrize("form", ["plain", "anchors"])
def test_cached_scores(form, monkeypatch):
    monkeypatch.setattr("gsl_kernels.formula.matrix.MIN_CACHED_WIDTH", 0)
    monkeypatch.setattr("gsl_kernels.graph.tiles.MIN_EDGES", 1)
    compare(random_graph(30), dense=SameMasks, feature_dropout=0.4, **FORMS[form])
    compare(without_edges(random_batch((12, 1, 70, 3))), "graph", k=60, **FORMS[form])


@pytest.fixture(params=["tiles", "kept", "wide"])
def route(request, monkeypatch):
    """Forces small graphs onto the route that wide scores take, and checks that they took it."""
    calls, make = [], blocks.thresholded
    monkeypatch.setattr(blocks, "thresholded", lambda *args: calls.append(1) or make(*args))
    if request.param != "tiles":
        monkeypatch.setattr(blocks, "MIN_WIDTH", 0)
        monkeypatch.setattr(blocks, "MIN_WORK", 0)
        monkeypatch.setattr(blocks, "PAIRS_PER_FEATURE", 100)
    if request.param == "wide":
        monkeypatch.setattr(matmul, "WIDE", 0)
        monkeypatch.setattr(matmul, "FEW", 1)
    yield
    assert bool(calls) == (request.param != "tiles")


def test_routes_with_zero_rows(route):
    data = random_batch((12, 1, 23, 3, 17))
    data.x[4:6] = 0
    assert len(compare(data, "graph", iterations=10).iterations.unique()) > 1
    compare(random_graph(30))


def test_text(route):
    graphs = [Data(x=torch.randperm(40)[:n], num_nodes=n) for n in (9, 1, 30, 4)]
    extras = {"vectors": torch.randn(40, 7)}
    compare(Batch.from_data_list(graphs), "graph", True, extras=extras, sigmoid=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("feature_dropout", [0, 0.3])
def test_computing_only_the_wanted_rows_changes_no_loss(form, sparse, feature_dropout, monkeypatch):
    monkeypatch.setattr("gsl_models.models.idgl_passes.MANY_NODES", 30)
    data, rows = random_graph(30), torch.tensor([17, 2, 29, 2, 8])
    data.x = data.x.relu().to_sparse() if sparse else data.x
    model = models(data, **FORMS[form], feature_dropout=feature_dropout)[0]
    found = []
    for wanted in (rows, None):
        torch.manual_seed(1)
        output = model(model.prepare(data)._replace(wanted=wanted))
        loss = model.loss(output, lambda logits: task_loss(logits[rows], rows % 3))
        grads = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        found.append((output.logits[rows], loss, grads, output.logits))
    torch.testing.assert_close(found[0][:3], found[1][:3])
    assert not torch.allclose(found[0][3], found[1][3])


def test_anchor_graph_in_blocks(monkeypatch):
    monkeypatch.setattr(gram, "MAX_ENTRIES", 100)
    compare(random_graph(30), anchors=10)


def test_many_iterations():
    assert compare(random_graph(8), stopping="fixed", iterations=40).iterations == 40


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.lists(st.integers(1, 20), min_size=1, max_size=4),
    epsilon=st.sampled_from([0, 0.2, 0.8]),
    anchors=st.sampled_from([None, 1, 0.6]),
    tolerance=st.sampled_from([1e-6, 1e-3, 0.5]),
    heads=st.integers(1, 3),
)
def test_any_batch(sizes, **values):
    torch.manual_seed(sum(sizes))
    compare(random_batch(sizes), "graph", **values)


def test_each_graph_stops_on_its_own(route):
    data = random_batch((12, 1, 23, 3, 17))
    model = models(data, "graph", iterations=10)[0].eval()
    together = model(data)
    assert len(together.iterations.unique()) > 1
    assert together.iterations.max() < 10
    alone = [model(graph) for graph in data.to_data_list()]
    assert [int(a.iterations) for a in alone] == together.iterations.tolist()
    for name in ("logits", "embedding"):
        parts = [getattr(a, name) for a in alone]
        torch.testing.assert_close(getattr(together, name), torch.cat(parts))
    whole = torch.block_diag(*(a.graph.to_dense() for a in alone))
    torch.testing.assert_close(together.graph.to_dense(), whole)


@pytest.mark.parametrize("form", ["plain", "factored", "top-k", "no iteration"])
def test_graph_is_the_one_that_predicts(form):
    data = without_edges(random_graph(30))
    model = models(data, **FORMS[form])[0].eval()
    output = model(data)
    torch.testing.assert_close(output.graph @ (output.embedding @ model.second), output.logits)


@pytest.mark.parametrize("epsilon", [0, 0.3])
def test_anchor_graph_links_nodes_to_anchors(epsilon):
    data = random_graph(30)
    model = models(data, anchors=4, skip=0, epsilon=epsilon)[0].eval()
    torch.manual_seed(1)
    anchors = draw_anchors(4, model.prepare(data).layout)[0]
    torch.manual_seed(1)
    used = model(data).graph.to_dense().sum(0).nonzero().squeeze(1)
    assert used.tolist() == sorted(anchors.tolist())


@pytest.mark.parametrize("form", ["plain", "factored", "anchors", "top-k"])
def test_zero_rows_and_isolated_nodes_stay_finite(form):
    data = Data(x=torch.randn(12, 4).double(), edge_index=torch.tensor([[0, 0, 2], [1, 1, 2]]))
    data.x[4:8] = 0
    _, loss, grads = step(models(data, **FORMS[form])[0], data, torch.randint(3, (12,)))
    assert all(value.isfinite().all() for value in (loss, *grads.values()))


@pytest.mark.parametrize("form", ["plain", "factored", "anchors"])
@pytest.mark.parametrize("t", [1, 2])
@pytest.mark.parametrize("margin", [0.999, 1.001])
def test_stopping_is_exact_where_a_bound_cannot_decide(form, margin, t, monkeypatch):
    monkeypatch.setattr("gsl_models.models.idgl_stopping.MANY_NODES", 0)
    monkeypatch.setattr("gsl_models.models.idgl_stopping.SAMPLE", 2)
    data = random_graph(30)
    torch.manual_seed(2)
    dense = models(data, **FORMS[form])[1]
    torch.manual_seed(1)
    change = float(dense(data).changes[t])
    torch.manual_seed(2)
    model = models(data, **FORMS[form], tolerance=margin * change)[0]
    torch.manual_seed(1)
    assert (int(model(data).iterations) > t) == (margin < 1)
