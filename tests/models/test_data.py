"""Splits, batches, perturbed edges, features and loaders."""

import json

import numpy as np
import pytest
import scipy.sparse
import torch
from torch_geometric.data import Batch, Data

import gsl_models as gm
from gsl_models.data import GraphSet, features, load_dataset, tu
from gsl_models.data.perturb import perturb
from gsl_models.data.splits import random_split, stratified_folds

from .samples import communities, random_graph, write_tu


def pairs(edge_index):
    return set(map(tuple, edge_index.T.tolist()))


def test_a_batch_equals_pygs():
    graphs = [random_graph(n) for n in (4, 0, 9, 1, 6)]
    ids = torch.tensor([4, 1, 2, 2, 3])
    ours, theirs = GraphSet.of(graphs).batch(ids), Batch.from_data_list([graphs[i] for i in ids])
    for name in ("x", "edge_index", "edge_weight", "batch"):
        assert torch.equal(ours[name], theirs[name])


def test_an_edge_cannot_reach_into_the_next_graph():
    graphs = [random_graph(3), Data(x=torch.ones(2, 5), edge_index=torch.tensor([[0], [2]]))]
    with pytest.raises(IndexError, match="graph 1"):
        GraphSet.of(graphs)


@pytest.mark.parametrize("seed", range(3))
def test_random_splits_are_stratified_and_train_on_every_class(seed):
    y = torch.tensor([0] * 60 + [1] * 39 + [2] + [-1] * 7)
    split = random_split(y, 0.2, 70, seed)
    assert sorted(torch.cat(split).tolist()) == list(range(100))
    assert [len(ids) for ids in split] == [10, 20, 70]
    assert set(y[split.train].tolist()) == {0, 1, 2}
    assert abs(int((y[split.val] == 0).sum()) - 12) <= 2


def test_folds_test_each_example_once():
    y = torch.tensor([0] * 70 + [1] * 30)
    folds = stratified_folds(y)
    assert sorted(torch.cat([fold.test for fold in folds]).tolist()) == list(range(100))
    for fold in folds:
        assert sorted(torch.cat(fold).tolist()) == list(range(100)) and y[fold.test].sum() == 3


def test_edges_are_deleted_and_added_in_pairs():
    data = communities()
    given = pairs(data.edge_index)
    changed = perturb(data, 0.4, 0.5, 0).edge_index
    assert len(pairs(changed)) == changed.shape[1] and pairs(changed) == pairs(changed.flip(0))
    assert len(given - pairs(changed)) == 2 * round(0.4 * len(given) / 2)
    assert abs(len(pairs(changed) - given) - 0.5 * len(given)) <= 1
    assert pairs(data.edge_index) == given


def test_added_edges_stay_in_their_graph_and_stop_when_it_is_full():
    edge = torch.tensor([[0, 1], [1, 0]])
    graphs = GraphSet.of([Data(x=torch.ones(n, 1), edge_index=edge) for n in (3, 2, 30)])
    changed = perturb(graphs, 0, 5, 0)
    batch = changed.batch(torch.arange(3))
    assert changed.edge_ptr.diff().tolist() == [6, 2, 12]
    assert torch.equal(*batch.batch[batch.edge_index])


@pytest.mark.parametrize("sparse", [False, True])
def test_dropout_keeps_the_mean(sparse):
    x = (torch.rand(200, 300) < 0.2).float()
    dropped = features.to_dense(features.dropout(features.to_csr(x) if sparse else x, 0.25))
    torch.testing.assert_close(dropped.unique(), torch.tensor([0, 4 / 3]))
    assert abs(dropped.sum() / x.sum() - 1) < 0.02 and not dropped[x == 0].any()


def test_a_tu_set_gets_degree_features_and_published_folds(tmp_path):
    write_tu(tmp_path, "COLLAB")
    assert len(load_dataset("collab", tmp_path).folds) == 10
    path = tmp_path / "splits/COLLABORATIVE_DEGREE/COLLAB_splits.json"
    path.parent.mkdir(parents=True)
    fold = {"test": [3], "model_selection": [{"train": [0, 1], "validation": [2]}]}
    path.write_text(json.dumps([fold]))
    benchmark = load_dataset("COLLAB", tmp_path)
    assert [ids.tolist() for ids in benchmark.folds[0]] == [[0, 1], [2], [3]]
    assert benchmark.data.x[:4, :-1].argmax(1).tolist() == [3, 1, 1, 1]


@pytest.mark.parametrize("labelled", [False, True])
def test_a_tu_sets_attributes_are_scaled_or_left_out(labelled, tmp_path):
    write_tu(tmp_path, "SHAPES")
    raw, nodes = tmp_path / "TUDataset/SHAPES/raw", range(180)
    (raw / "SHAPES_node_attributes.txt").write_text("".join(f"{100 * i}, 7\n" for i in nodes))
    if labelled:
        (raw / "SHAPES_node_labels.txt").write_text("".join(f"{i % 3}\n" for i in nodes))
    x, line = load_dataset("SHAPES", tmp_path).data.x, torch.arange(180.0)
    torch.testing.assert_close(x[:, 0], (line - line.mean()) / line.std(correction=0))
    assert not x[:, 1].any() and x[:, 2:].sum() == 180 * labelled
    without = load_dataset("SHAPES", tmp_path, attributes=False).data.x
    assert without.shape[1] == (3 if labelled else 65)


def test_a_missing_data_set_is_named(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(tu, "TUDataset", offline)
    with pytest.raises(FileNotFoundError, match=r"'Corra' is not in.*Cora, CiteSeer"):
        load_dataset("Corra", tmp_path)


def test_cora_full_loads_from_its_npz(tmp_path):
    raw = tmp_path / "CoraFull/cora/raw"
    raw.mkdir(parents=True)
    arrays = {"labels": np.array([0] * 200 + [1] * 91 + [2] * 9)}
    for name, width in (("adj", 300), ("attr", 400)):
        matrix = scipy.sparse.random(300, width, 0.02, "csr", random_state=0)
        parts = ("data", "indices", "indptr", "shape")
        arrays |= {f"{name}_{part}": getattr(matrix, part) for part in parts}
    np.savez(raw / "cora.npz", **arrays)
    benchmark = load_dataset("corafull", tmp_path)
    split, y = benchmark.split(0), benchmark.data.y
    assert [y[ids].bincount().tolist() for ids in split] == [[20, 20, 3], [30, 30, 3], [150, 41, 3]]
    assert gm.fit("dgsln-fast", benchmark.data, split=split, epochs=1).predict().shape == (300, 3)
