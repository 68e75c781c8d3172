"""IDGL and kNN-GCN through `fit`."""

from math import isnan

import pytest
import torch
from torch_geometric.data import Batch, Data

import gsl_models as gm
from gsl_models.models import find_model
from gsl_models.presets import resolve

from .samples import communities, labelled_graphs

NAMES = ["idgl", "idgl-anchor", "knn-gcn"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("edges", [True, False])
def test_learns_nodes_and_reloads(name, edges, tmp_path):
    data = communities()
    result = gm.fit(name, data if edges else Data(x=data.x, y=data.y), epochs=10, lr=0.05)
    assert result.test_score > 0.8
    assert result.graph.shape == (90, 90)
    result.save(tmp_path / "model.pt")
    torch.testing.assert_close(gm.load(tmp_path / "model.pt").predict(), result.predict())


@pytest.mark.parametrize("name", NAMES)
def test_learns_graphs(name):
    assert gm.fit(name, labelled_graphs(), epochs=10, lr=0.03, hidden=8).test_score == 1


def test_regresses_graphs():
    graphs = labelled_graphs(60)
    for graph in graphs:
        graph.y = graph.x.mean().reshape(1)
    assert gm.fit("idgl", graphs, epochs=15, lr=0.02, hidden=8, dropout=0).val_score > 0.6


def test_node_task_on_several_graphs():
    result = gm.fit("idgl", Batch.from_data_list([communities(30), communities(60)]), epochs=3)
    assert result.predict().shape == (90, 3)


def test_knn_gcn_ignores_edges():
    data = communities()
    both = [gm.fit("knn-gcn", d, epochs=2).predict() for d in (data, Data(x=data.x, y=data.y))]
    torch.testing.assert_close(*both)


@pytest.mark.parametrize(("epochs", "iterates"), [(3, False), (4, True)])
def test_warmup_runs_pass_zero_alone(epochs, iterates, tmp_path):
    gm.fit("idgl", communities(), epochs=epochs, warmup=3).save(tmp_path / "model.pt")
    result = gm.load(tmp_path / "model.pt")
    assert bool(result.output(result.data).iterations) == iterates


@pytest.mark.parametrize("name", ["idgl", "idgl-anchor"])
@pytest.mark.parametrize("data", [communities, labelled_graphs])
def test_convergence(name, data):
    batches = {"batch_size": 3} if data is labelled_graphs else {}
    result = gm.fit(name, data(), epochs=2, hidden=8, **batches)
    records, fixed = gm.convergence(result), gm.convergence(result, iterations=12)
    assert isnan(records[0]["change"])
    assert records[-1]["change"] <= result.settings.tolerance < records[1]["change"]
    assert [record["iteration"] for record in fixed] == list(range(13))
    assert fixed[1] == pytest.approx(records[1])
    if name == "idgl":
        assert records[-1]["val_score"] == result.val_score
        assert records[-1]["test_score"] == result.test_score


def test_ablations_lie_over_the_published_settings():
    chosen = resolve(find_model("idgl"), "node", False, {"preset": "digits,no-regularizer"})
    assert (chosen.heads, chosen.warmup, chosen.smoothness, chosen.barrier) == (8, 120, 0, 0)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("idgl", {"epsilon": -0.1}, "epsilon must be between"),
        ("idgl", {"anchors": 2.5}, "anchors must be a count or a fraction"),
        ("idgl", {"sigmoid": True}, "sigmoid is for regression"),
        ("bilstm", {}, "bilstm is not for node tasks"),
    ],
)
def test_bad_settings(name, values, message):
    with pytest.raises(ValueError, match=message):
        gm.fit(name, communities(), **values)


def test_convergence_needs_idgl():
    with pytest.raises(ValueError, match="only idgl"):
        gm.convergence(gm.fit("knn-gcn", communities(), epochs=1))
