"""Input that `fit` and the layers could only misread or ignore gets an error that names it."""

import os
import sys
from dataclasses import asdict

import pytest
import torch
from torch_geometric.data import Data

import gsl_models as gm

from .samples import communities, labelled_graphs


def fit(name, data, **options):
    return gm.fit(name, data, device="cpu", **{"epochs": 1, **options})


def no_edges():
    data = communities()
    return Data(x=data.x, y=data.y)


def values():
    return communities().update({"y": torch.randn(90)})


@pytest.mark.parametrize("level", ["node", "graph"])
@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        ((-1, 1, 1), "holds -1, 1, but a negative class means unlabelled"),
        ((-1.0, 1.0, 1.0), "holds -1, 1, but a negative class means unlabelled"),
        ((-2, -1, 0, 1, 2), "negative class means unlabelled"),
        ((10001, 60601, 94103), "3 classes would take 94,104 outputs"),
        ((0, 1, 255), "3 classes would take 256 outputs"),
        ((0, 1, 10**15), "3 classes would take"),
        ((1, 1, 1), "every training example has the same label, 1"),
        ((0.0, 1.0, torch.inf), "y must be finite"),
    ],
)
def test_codings_of_classes(numbers, message, level):
    y = torch.tensor(numbers)[torch.arange(90) % len(numbers)]
    data = communities().update({"y": y})
    if level == "graph":
        data = [graph.update({"y": y[i, None]}) for i, graph in enumerate(labelled_graphs())]
    with pytest.raises(ValueError, match=message):
        fit("gcn", data, task="classification")


def test_a_negative_class_that_is_chosen_for_training_is_not_dropped():
    data, first = communities(), torch.arange(90) < 30
    data.y -= 1
    with pytest.raises(ValueError, match="training examples include class -1"):
        fit("gcn", data, split=(first, ~first, []))
    with pytest.raises(ValueError, match="training examples include class -1"):
        fit("gcn", data.update({"train_mask": first}))


def test_a_sigmoid_cannot_reach_other_targets():
    with pytest.raises(ValueError, match="between 0 and 1"):
        fit("knn-gcn", values(), sigmoid=True)


@pytest.mark.parametrize("parts", [("train", "val"), ("train", "test"), ("val", "test")])
def test_overlapping_masks_or_indices(parts):
    masks = {name: torch.arange(90) // 30 == i for i, name in enumerate(("train", "val", "test"))}
    masks[parts[1]] |= masks[parts[0]] & (torch.arange(90) % 30 < 2)
    message = "{} and {} overlap: 2 examples".format(*parts)
    with pytest.raises(ValueError, match=message):
        fit("gcn", communities().update({f"{name}_mask": mask for name, mask in masks.items()}))
    with pytest.raises(ValueError, match=message):
        fit("gcn", communities(), split=[mask.nonzero().flatten() for mask in masks.values()])


@pytest.mark.parametrize(
    ("name", "make", "others", "key", "value"),
    [
        ("gcn", communities, {}, "batch_size", 8),
        ("gcn", communities, {}, "readout", "sum"),
        ("gcn", communities, {}, "residual", True),
        ("gcn", communities, {}, "sharpness", 2),
        ("gcn", communities, {"layers": 1}, "hidden", 8),
        ("gcn", no_edges, {}, "delete_edges", 0.5),
        ("gcn", values, {}, "agreement", 1),
        ("gcn", labelled_graphs, {}, "agreement", 1),
        ("dgsln", labelled_graphs, {}, "ratio", 0.3),
        ("dgsln", communities, {}, "initial_k", 3),
        ("dgsln", communities, {}, "hops", 3),
        ("dgsln", communities, {}, "projection", 8),
        ("dgsln", communities, {"conv": "gat"}, "share_weight", False),
        ("dgsln", communities, {"sparsifier": "dense"}, "k", 8),
        ("dgsln", communities, {"sparsifier": "knn"}, "ties", "all"),
        ("dgsln", communities, {"fusion": "average"}, "gate", 1),
        ("dgsln", communities, {"smoothness": 0}, "divergence", "kl"),
        ("dgsln", communities, {"preset": "tuned"}, "barrier", 1),
        ("hgp-sl", labelled_graphs, {}, "k", 8),
        ("topk", no_edges, {}, "gate", 1),
        ("topk", values, {}, "consistency", 2),
        ("knn-gcn", communities, {}, "add_edges", 0.5),
        ("idgl", communities, {}, "k", 5),
        ("idgl", communities, {}, "max_tokens", 5),
        ("idgl", communities, {"top_k": 5}, "epsilon", 0.5),
        ("idgl", communities, {"stopping": "fixed"}, "tolerance", 0.5),
        ("idgl", communities, {"iterations": 0}, "update", 0.5),
    ],
)
def test_a_setting_that_would_be_ignored(name, make, others, key, value):
    with pytest.raises(ValueError, match=f"^{key} would have no effect here: it needs"):
        fit(name, make(), **others, **{key: value})


@pytest.mark.parametrize("make", [communities, labelled_graphs])
def test_a_results_settings_can_be_passed_back(make):
    data = make()
    first = fit("dgsln", data, preset="tuned")
    assert torch.equal(fit("dgsln", data, **asdict(first.settings)).predict(), first.predict())


@pytest.mark.parametrize(
    ("name", "preset", "message"),
    [
        ("topk", "tuned", "unknown preset 'tuned': topk has none of its own"),
        ("gcn", "proteins", "'proteins' is not for node tasks"),
    ],
)
def test_a_preset_that_does_not_apply(name, preset, message):
    with pytest.raises(ValueError, match=message):
        fit(name, communities(), preset=preset)


def test_parts_of_the_data_that_would_be_ignored_or_misread():
    data, graphs = communities(), labelled_graphs()
    with pytest.raises(ValueError, match="edges as adj_t"):
        fit("gcn", Data(x=data.x, y=data.y, adj_t=torch.eye(90).to_sparse()))
    with pytest.raises(ValueError, match=r"not one a node.*Batch.from_data_list"):
        fit("gcn", [values() for _ in range(10)])
    with pytest.raises(ValueError, match="trained without edges"):
        fit("topk", no_edges()).predict(data)
    with pytest.raises(ValueError, match="ignore edge_weight"):
        fit("sagpool-h", [g.update({"edge_weight": torch.rand(g.num_edges)}) for g in graphs])


@pytest.mark.parametrize(
    "make", [lambda: gm.GSLConv(4, 4), lambda: gm.GraphLearner(4), lambda: gm.GSLPool(4)]
)
def test_a_pair_of_tensors(make):
    with pytest.raises(TypeError, match="not a bipartite pair"):
        make()((torch.ones(3, 4), torch.ones(2, 4)), torch.tensor([[2], [1]]))


def test_arguments_that_a_layer_would_ignore():
    with pytest.raises(ValueError, match="scor has no effect with learn=False"):
        gm.GSLConv(4, 4, learn=False, scor="cosine")
    with pytest.raises(ValueError, match="ties='all' has no effect"):
        gm.GraphLearner(4, ties="all", sparsifier="dense")


def test_a_checkpoint_of_the_same_nodes_in_other_graphs(tmp_path):
    data, checkpoint = communities(), [gm.Checkpoint(tmp_path / "run")]
    fit("dgsln", data, callbacks=checkpoint)
    with pytest.raises(ValueError, match="other data"):
        fit("dgsln", data.update({"batch": torch.arange(90) // 45}), callbacks=checkpoint)


def test_a_cpu_model_reseeds_no_accelerator(monkeypatch, tmp_path):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    fit("idgl", communities()).save(tmp_path / "model.pt")
    result = gm.load(tmp_path / "model.pt")
    assert result.predict().shape == (90, 3) and result.graph is not None and gm.convergence(result)
    assert seeds == []


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on a file's size")
@pytest.mark.parametrize("kind", ["model", "checkpoint"])
def test_a_write_that_runs_out_of_room_is_an_oserror_and_leaves_no_draft(kind, tmp_path):
    import resource

    data, path, limits = communities(), tmp_path / "file", resource.getrlimit(resource.RLIMIT_FSIZE)
    result = fit("gcn", data, hidden=4096)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"(?i)too large"):
            if kind == "model":
                result.save(path)
            fit("gcn", data, hidden=4096, callbacks=[gm.Checkpoint(path)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == []
