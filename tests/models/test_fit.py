"""`fit`, its result, and the file that holds one."""

from copy import deepcopy
from dataclasses import replace
from math import isnan

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

import gsl_models as gm
from gsl_models.data import features
from gsl_models.models import GCN, MODELS, ModelSpec
from gsl_models.models.stack import StackSettings
from gsl_models.presets import resolve
from gsl_models.training import Callback

from .samples import bag_of_words, communities, labelled_graphs

QUICK = {"hidden": 16, "lr": 0.02, "batch_size": 16}


def fit(name, data, **options):
    return gm.fit(name, data, device="cpu", **{"epochs": 2, **options})


@pytest.mark.parametrize("name", ["gcn", "dgsln", "dgsln-fast"])
@pytest.mark.parametrize("make", [communities, bag_of_words])
def test_learns_a_node_task(name, make):
    data = make()
    before = deepcopy(data.to_dict())
    result = fit(name, data, epochs=30)
    assert result.val_score > 0.85 and result.test_score > 0.85
    probabilities, test = result.predict(), result.split.test
    torch.testing.assert_close(probabilities.sum(1), torch.ones(90))
    assert (probabilities.argmax(1) == data.y)[test].double().mean() == result.test_score
    assert result.graph.shape == (90, 90) and len(result.history) == 30
    assert features.is_sparse(result.model.prepare(data).x) == (make is bag_of_words)
    torch.testing.assert_close(data.to_dict(), before)


@pytest.mark.parametrize("make", [communities, bag_of_words, labelled_graphs])
def test_the_tuned_preset_learns_and_is_saved_whole(make, tmp_path):
    data = make()
    batches = {"batch_size": 8} if make is labelled_graphs else {}
    result = fit("dgsln", data, preset="tuned", epochs=20, **batches)
    assert result.val_score > 0.85 and result.test_score > 0.7
    result.save(tmp_path / "model.pt")
    assert torch.equal(gm.load(tmp_path / "model.pt").predict(data), result.predict())


def test_a_sum_readout_tells_graphs_apart_by_size_alone():
    sizes = [3 + 6 * (i % 2) for i in range(40)]
    graphs = [Data(x=torch.ones(n, 1), y=torch.tensor([int(n > 3)])) for n in sizes]
    mean, total = (fit("gcn", graphs, readout=x, epochs=25, **QUICK) for x in ("mean", "sum"))
    assert (mean.test_score, total.test_score, total.model.mean_size) == (0.5, 1, 6)


def test_learns_a_graph_where_there_is_none():
    data = communities()
    result = fit("dgsln", Data(x=data.x * 1000 + 5000, y=data.y), epochs=30)
    edges, weights = result.graph.to_edge_index()
    assert result.test_score > 0.8
    assert weights[data.y[edges[0]] == data.y[edges[1]]].sum() > 0.7 * weights.sum()


@pytest.mark.parametrize("name", ["gcn", "dgsln-g", "dgsln-h-fast", "sagpool-h", "hgp-sl"])
def test_learns_a_graph_task(name):
    graphs = labelled_graphs()
    result = fit(name, graphs, epochs=10, **QUICK)
    labels = torch.cat([graph.y for graph in graphs])
    assert (result.predict().argmax(1) == labels).float().mean() > 0.85
    assert [len(ids) for ids in result.split] == [32, 4, 4]
    assert result.graph.shape[0] == sum(graph.num_nodes for graph in graphs)
    for new in (graphs[:3], Batch.from_data_list(graphs[:3])):
        torch.testing.assert_close(result.predict(new), result.predict()[:3])
    torch.testing.assert_close(result.predict(graphs[0]), result.predict()[:1])


def test_regression():
    data = communities()
    data.y = data.y + 0.5
    data.y[:5] = torch.nan
    result = fit("gcn", data, epochs=80, dropout=0.0, lr=0.03)
    assert result.test_score > 0.7 and result.predict().shape == (90, 1)


def test_test_labels_do_not_touch_training():
    data = communities()
    first = fit("dgsln", data)
    data.y[first.split.test] = 0
    again, other = (fit("dgsln", data, split=first.split, seed=seed) for seed in (0, 1))
    assert torch.equal(again.predict(), first.predict())
    assert not torch.equal(other.predict(), first.predict())


def test_the_callers_random_state_is_left_alone():
    data, state = communities(), torch.get_rng_state()
    with torch.no_grad():
        fit("gcn", data).predict()
    assert torch.equal(torch.get_rng_state(), state)


def test_masks_and_unlabelled_nodes():
    data, nodes = communities(), torch.arange(90)
    data.y[80:] = -1
    data.train_mask = nodes < 30
    train, val, test = fit("gcn", data).split
    assert sorted([*train, *val]) == list(range(30)) and test.tolist() == list(range(30, 80))
    data.val_mask = nodes >= 30
    result = fit("gcn", data)
    assert len(result.split.val) == 50 and isnan(result.test_score)


def test_a_data_set_of_one_graph_is_a_node_task():
    data = communities()
    assert torch.equal(fit("gcn", [data]).predict([data]), fit("gcn", data).predict())


@pytest.mark.parametrize("monitor", ["score", "loss", "objective"])
def test_stops_early_and_keeps_the_best_epoch(monitor):
    data = communities()
    data.y = torch.randint(3, (90,))
    result = fit("dgsln", data, epochs=200, patience=3, monitor=monitor, lr=0.05)
    ranks = [record[f"val_{monitor}"] for record in result.history]
    assert ranks[-4] == (max if monitor == "score" else min)(ranks)
    assert result.val_score == result.history[-4]["val_score"]


def test_warm_up_epochs_neither_stop_nor_win(monkeypatch):
    class Warming(GCN):
        warmup_epochs = 6

    monkeypatch.setitem(MODELS, "warming", ModelSpec("warming", StackSettings, Warming))
    assert len(fit("warming", communities(), epochs=50, patience=2, lr=0.0).history) == 9


def test_annealing_follows_half_a_cosine():
    class Rates(Callback):
        def on_epoch(self, trainer):
            rates.append(trainer.optimizer.param_groups[0]["lr"])

    rates = []
    fit("gcn", communities(), epochs=3, lr=0.4, anneal=True, callbacks=[Rates()])
    assert rates == pytest.approx([0.4, 0.3, 0.1])


@pytest.mark.parametrize("extra", [{}, {"anneal": True, "preset": "tuned"}], ids=str)
def test_a_run_resumes_exactly_from_its_state(extra):
    class Keep(Callback):
        def on_epoch(self, trainer):
            if len(trainer.history) == 2:
                self.state = deepcopy(trainer.state_dict())

    class Resume(Callback):
        def on_start(self, trainer):
            trainer.load_state_dict(keep.state)

    graphs, keep = labelled_graphs(), Keep()
    whole, resumed = (
        fit("gcn", graphs, epochs=4, callbacks=[callback], **QUICK, **extra)
        for callback in (keep, Resume())
    )
    assert torch.equal(whole.predict(), resumed.predict())


def test_presets_yield_to_the_callers_values():
    settings = fit("dgsln", communities(), preset="as-printed", lr=np.float32(0.5)).settings
    assert (settings.fusion, settings.reduction, settings.lr) == ("node", "sum", 0.5)
    assert type(settings.lr) is float


@pytest.mark.parametrize("name", ["gcn", "dgsln"])
@pytest.mark.parametrize("dataset", ["Cora", "CiteSeer", "PubMed", "PROTEINS", "DD", "NCI1"])
def test_the_paper_preset_replaces_a_data_sets_but_for_its_scaling(name, dataset):
    spec, level = MODELS[name], "graph" if dataset.isupper() else "node"
    own, paper = (resolve(spec, level, True, {"preset": x}) for x in (dataset, f"{dataset},paper"))
    plain = replace(resolve(spec, level, True, {}), scaling=own.scaling)
    assert replace(own, preset="") != plain == replace(paper, preset="")


@pytest.mark.parametrize(
    ("name", "change", "values", "message"),
    [
        ("dgsn", {}, {}, "Did you mean 'dgsln'"),
        ("dgsln-h", {}, {}, "data set of graphs"),
        ("dgsln", {}, {"hiden": 3}, "Did you mean 'hidden'"),
        ("dgsln", {}, {"preset": "printed"}, "unknown preset"),
        ("dgsln", {}, {"k": 2.5}, "k must be an integer"),
        ("dgsln", {}, {"dropout": 2}, "dropout must be between"),
        ("dgsln", {}, {"fusion": "sum"}, "fusion must be one of"),
        ("gcn", {}, {"k": 3}, "unknown setting 'k'"),
        ("gcn", {"y": None}, {}, "y must hold a label"),
        ("gcn", {"y": torch.full((90,), -1)}, {}, "no labelled example"),
        ("gcn", {"y": torch.ones(90)}, {}, "task='classification'"),
        ("gcn", {"x": torch.full((90, 2), torch.nan)}, {}, r"x\[0, 0\]"),
        ("gcn", {"edge_index": torch.tensor([[0], [90]])}, {}, "edge_index"),
        ("gcn", {"train_mask": torch.ones(3).bool()}, {}, "train_mask"),
        ("gcn", dict.fromkeys(["train_mask", "test_mask"], torch.ones(90).bool()), {}, "overlap"),
    ],
)
def test_bad_input_is_named(name, change, values, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        fit(name, communities().update(change), **values)


@pytest.mark.parametrize("make", [communities, bag_of_words, labelled_graphs])
def test_a_saved_model_predicts_identically(make, tmp_path):
    data = make()
    result = fit("dgsln", data, hidden=8)
    result.save(tmp_path / "model.pt")
    loaded = gm.load(tmp_path / "model.pt")
    assert torch.equal(loaded.predict(), result.predict())
    assert torch.equal(loaded.predict(data), result.predict())
    for name in ("settings", "history", "val_score", "test_score"):
        assert getattr(loaded, name) == getattr(result, name)


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    result, path = fit("gcn", communities()), tmp_path / "model.pt"
    result.save(path)
    before, result.extras["unsafe"] = path.read_bytes(), np.zeros(2)
    with pytest.raises(TypeError, match="plain values"):
        result.save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b"id,label\n", "damaged"),
        ({"weights": torch.ones(1)}, "not a saved model"),
        ({"format": "gsl-models", "version": 1, "extras": np.zeros(2)}, "not a saved model"),
        ({"format": "gsl-models", "version": 999}, "upgrade"),
    ],
)
def test_load_refuses_other_files(content, message, tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(ValueError, match=message):
        gm.load(path)
