"""`fit_table`, and scoring new rows with its result."""

from math import isnan

import numpy as np
import pytest
import torch

import gsl_models as gm
from gsl_models.models import MODELS
from gsl_models.training import capacity

from . import samples


def new_rows(size=9):
    return samples.columns(samples.rows(size, seed=1, ids=[]))


def test_blank_rows_get_their_classes(fitted):
    assert fitted.predictions().labels == samples.truth()
    assert fitted.ids[: len(samples.ODD_IDS)] == samples.ODD_IDS
    assert fitted.val_score == fitted.baseline_score == 1
    assert len(fitted.split.train) == samples.SIZE // 2  # the last run used every label


def test_the_validation_split_is_stratified_and_keeps_a_lone_example(caplog):
    data = samples.columns(samples.rows())
    data["kind"][-1] = "lone"
    result = gm.fit_table(data, "kind", epochs=1, refit=False)
    assert "one example of class 'lone'" in caplog.text
    held = [data["kind"][i] for i in result.split.val]
    assert sorted(held) == sorted(2 * samples.CLASSES)


def test_one_label_a_class_trains_without_validation():
    result = gm.fit_table({"a": [0, 0.1, 5, 5.1], "y": ["p", "", "q", ""]}, "y", epochs=15)
    assert isnan(result.val_score)
    assert result.predictions().labels == ["p", "p", "q", "q"]


def test_the_graph_learns_to_ignore_noise():
    x = np.random.default_rng(0).normal(size=(200, 8))
    result = gm.fit_table({"x": x, "y": x[:, 0] > 0}, "y", epochs=25, refit=False)
    weights = result.model.metric
    assert weights[0] > weights[1:].max()


def test_regression_is_in_the_labels_units():
    a = np.linspace(0, 1, 60)
    y = np.where(np.arange(60) % 3, 1000 + 50 * a, np.nan)
    result = gm.fit_table({"a": a, "y": y}, "y", epochs=25)
    assert result.classes is None
    assert np.abs(result.predict()[:, 0].numpy() - (1000 + 50 * a)).mean() < 4


def test_new_rows_match_columns_by_name(fitted):
    rows = new_rows()
    expected = fitted.predictions(rows)
    assert (expected.ids, expected.labels) == (rows["id"], samples.truth(9))
    shuffled = {name.upper(): rows[name] for name in ("colour", "mass", "id", "length")}
    assert torch.equal(fitted.predict({"extra": [1] * 9, **shuffled}), expected.values)
    del rows["mass"]
    with pytest.raises(ValueError, match="no column 'mass'"):
        fitted.predict(rows)


def test_a_row_scores_the_same_in_any_company(fitted, table):
    rows, old = new_rows(), samples.columns(samples.rows())
    together = fitted.predict(rows)
    mixed = fitted.predict({name: [old[name][5], rows[name][2]] for name in rows})
    torch.testing.assert_close(mixed, torch.stack((fitted.predict()[5], together[2])))
    assert torch.equal(fitted.predict(table), fitted.predict())


def test_a_new_category_and_a_gap_are_reported(fitted, caplog):
    rows = new_rows(3)
    rows["colour"][1], rows["mass"][2] = "green", ""
    assert fitted.predictions(rows).labels == samples.truth(3)
    assert "row 1, column 'colour'" in caplog.text
    assert "row 2, column 'mass'" in caplog.text


def test_given_edges_carry_labels_to_old_and_new_rows():
    ids = [f"n{i}" for i in range(40)]
    labels = ["pq"[i % 2] if i < 16 else "" for i in range(40)]
    x = np.random.default_rng(0).normal(size=(40, 16))
    pairs = [(ids[i], ids[j]) for i in range(40) for j in range(i % 2, min(i, 16), 2)]
    edges = dict(zip(("source", "target"), zip(*pairs, strict=True), strict=True))
    result = gm.fit_table({"id": ids, "x": x, "y": labels}, "y", edges=edges, epochs=25)
    assert np.mean(np.array(result.predictions().labels) == list("pq" * 20)) > 0.9
    new = {"id": ["a", "b"], "x": np.zeros((2, 16))}
    links = {"source": ["a", "a", "b", "b"], "target": ["n1", "n3", "n0", "n2"]}
    assert result.predictions(new, edges=links).labels == ["q", "p"]
    with pytest.raises(ValueError, match="x must have 16 columns"):
        result.predict({"id": ["a"], "x": np.zeros((1, 17))})


@pytest.mark.parametrize("name", sorted(n for n, spec in MODELS.items() if "node" in spec.levels))
def test_every_node_model_fits_reloads_and_scores(name, table, tmp_path):
    result = gm.fit_table(table, "kind", model=name, epochs=2, device="cpu")
    result.save(tmp_path / "model.pt")
    loaded = gm.load(tmp_path)
    assert torch.equal(loaded.predict(), result.predict())
    assert torch.equal(loaded.predict(new_rows()), result.predict(new_rows()))
    assert gm.plots.learned_matrix(loaded).shape == (samples.SIZE, samples.SIZE)


def test_a_job_too_large_is_refused_before_it_starts(table, tmp_path, monkeypatch):
    with pytest.raises(MemoryError, match=r"training topk on 48 rows.* GB is free"):
        gm.fit_table(table, "kind", hidden=10**11, checkpoints=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(capacity, "available_bytes", lambda: 1000)
    with pytest.raises(MemoryError, match="reading"):
        gm.fit_table(table, "kind")
