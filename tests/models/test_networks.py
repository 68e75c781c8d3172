"""Whole models against their equations."""

import pytest
import torch
from torch_geometric.data import Batch

from gsl_kernels.graph import StoredGraph
from gsl_models import GraphLearner
from gsl_models.models import Shape, find_model
from gsl_models.presets import resolve

from . import dense
from .samples import random_graph

GRAPH_MODELS = ["gcn", "sagpool-g", "sagpool-h", "hgp-sl"] + [
    f"dgsln{form}{fast}" for form in ("", "-g", "-h") for fast in ("", "-fast")
]


def build(name, level="graph", **values):
    spec = find_model(name)
    settings = resolve(spec, level, True, {"hidden": 6, "dropout": 0.0, **values})
    shape = Shape(5, 3, level, num_nodes=20 if level == "node" else None)
    return dense.shaken(spec.build(shape, settings))


def some_graphs(density=0.15):
    return [random_graph(n, density=density) for n in (9, 1, 40, 2, 17)]


def check(model, formula, graphs):
    output = model(Batch.from_data_list(graphs))
    logits, penalties = zip(*(formula(model, graph) for graph in graphs), strict=True)
    wanted = torch.cat(logits), sum(penalties) / len(graphs)
    dense.assert_same((output.logits, output.regularizer), wanted, list(model.parameters()))


@pytest.mark.parametrize("name", ["dgsln", "dgsln-fast"])
@pytest.mark.parametrize("preset", ["", "as-printed", "tuned"])
def test_node_models(name, preset):
    check(build(name, "node", preset=preset), dense.dgsln, [random_graph(20)])


@pytest.mark.parametrize("name", [name for name in GRAPH_MODELS if "dgsln" in name])
def test_graph_models(name):
    check(build(name), dense.dgsln, some_graphs())


@pytest.mark.parametrize(
    "ablation",
    [
        {"score": "l2"},
        {"score": "mlp"},
        {"fixed_graph": True},
        {"sparsifier": "sparsemax"},
        {"fusion": "average"},
        {"divergence": "kl"},
        {"smoothness": 0, "barrier": 0, "frobenius": 0},
        {"preset": "glcn-loss"},
        {"preset": "as-printed"},
        {"symmetric": True, "context": 3, "score": "gatv2"},
        {"norm": "layer", "residual": True, "readout": "sum"},
    ],
    ids=str,
)
def test_ablations(ablation):
    check(build("dgsln-h", **ablation), dense.dgsln, some_graphs())


@pytest.mark.parametrize(
    "change",
    [
        {"score": "weighted-cosine", "hops": 0},
        {"fixed_graph": False, "context": 2},
        {"fusion": "feature", "hops": 3},
        {"norm": "batch", "residual": True, "layers": 4},
    ],
    ids=str,
)
def test_changes_to_the_tuned_node_model(change):
    check(build("dgsln", "node", preset="tuned", k=5, **change), dense.dgsln, [random_graph(20)])


@pytest.mark.parametrize("level", ["node", "graph"])
def test_gcn_is_dgsln_with_no_learner(level):
    values = {"layers": 3, "norm": "layer", "residual": True, "readout": "sum", "agreement": 0.7}
    gcn, dgsln = (build(name, level, **values) for name in ("gcn", "dgsln"))
    dgsln.norms, dgsln.head = gcn.norms, gcn.head
    for layer, conv in zip(dgsln.convs, gcn.convs, strict=True):
        layer.conv, layer.learner = conv, None
    graph = random_graph(20, density=0.05)
    output = gcn(graph)
    wanted = dense.dgsln(dgsln, graph)
    dense.assert_same((output.logits, output.regularizer), wanted, list(gcn.parameters()))


def test_batch_norm_trains_on_a_single_node():
    model = build("dgsln-h", preset="tuned")
    assert model(Batch.from_data_list([random_graph(1)])).logits.isfinite().all()


def test_a_fixed_graph_is_learned_once():
    model = build("dgsln-h", fixed_graph=True)
    learners = [layer.learner is not None for layer in (*model.convs, *model.pools)]
    assert learners == [True] + [False] * 5


@pytest.mark.parametrize("sparsifier", ["sparsemax", "topk", "dense"])
def test_hgp_sl(sparsifier):
    model = build("hgp-sl", sparsifier=sparsifier, layers=2)
    model.pools[0].score.key_weight.data *= 0.05  # flat rows, so that sparsemax keeps many
    check(model, dense.hgpsl, [*some_graphs(0.1), random_graph(70, density=0.01)])


@pytest.mark.parametrize("name", GRAPH_MODELS)
def test_a_prediction_does_not_depend_on_the_batch(name):
    model, graphs = build(name).eval(), some_graphs(0.3)
    together = model(Batch.from_data_list(graphs)).logits
    torch.testing.assert_close(together, torch.cat([model(graph).logits for graph in graphs]))


@pytest.mark.parametrize("fusion", ["scalar", "feature"])
@pytest.mark.parametrize("score", ["additive", "gatv2"])
def test_the_task_loss_reaches_every_gate_and_score(fusion, score):
    model = build("dgsln-h", fusion=fusion, score=score, hidden=16, k=8)
    graphs = [random_graph(n, density=0.1) for n in range(20, 40)]
    model(Batch.from_data_list(graphs)).logits.square().sum().backward()
    for name, parameter in model.named_parameters():
        gradient = parameter.grad.abs()
        smallest = gradient.amax(0).min() if "fusion" in name else gradient.max()  # each gate
        assert smallest > 1e-10 or "query_weight" in name, name


def test_the_additive_query_weight_trains_only_where_a_row_straddles_zero():
    """Elsewhere it shifts all of a row's scores alike, which the softmax undoes."""
    learner, x = GraphLearner(1, k=3).double(), torch.tensor([[-1.0], [0.3], [2.0]]).double()
    torch.nn.init.ones_(learner.score.query_weight), torch.nn.init.ones_(learner.score.key_weight)
    straddling, positive = (
        torch.autograd.grad(learner(f)[1].square().sum(), learner.score.query_weight)[0].abs()
        for f in (x, x + 5)
    )
    assert straddling > 1e-4 and positive < 1e-12


@pytest.mark.parametrize(
    "term",
    [{"smoothness": 1}, {"smoothness": 1, "divergence": "kl"}, {"barrier": 1}, {"frobenius": 1}],
    ids=str,
)
def test_each_term_of_the_loss_reaches_every_layers_score(term):
    model = build("dgsln-h", **{"smoothness": 0, "barrier": 0, "frobenius": 0, **term})
    model(Batch.from_data_list(some_graphs())).regularizer.backward()
    for layer in (*model.convs, *model.pools[:-1]):
        assert layer.learner.score.key_weight.grad.abs().max() > 1e-10


def test_ties_too_many_to_list_still_train():
    graph = random_graph(1500, density=0.002)
    graph.x = torch.eye(5).double()[torch.arange(1500) % 2]
    model = build("dgsln-h", ties="all", layers=2)
    output = model(Batch.from_data_list([graph]))
    (output.logits.sum() + output.regularizer).backward()
    assert not isinstance(output.graph, StoredGraph)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
