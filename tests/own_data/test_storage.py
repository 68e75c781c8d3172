"""Saved models and checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data

import gsl_models as gm
from gsl_models.training import Trainer
from gsl_models.training.checkpoint import OtherRunError

from . import samples

VERSION_1 = Path(__file__).with_name("fixtures") / "version1.pt"
"""Users have files like it, so it is never written again. A new version gets a new file."""


def test_a_version_1_file_opens_whole():
    result = gm.load(VERSION_1)
    assert (result.name, result.settings.hidden, result.settings.k) == ("topk", 4, 2)
    assert result.ids == [*samples.ODD_IDS, "00009", "00010", "00011"]
    assert result.classes == ["007", "=1+1", "rosé"]
    assert len(result.history) == 30
    assert result.data.edge_weight.tolist() == [0.5, 2, 0.5, 2]
    rows = {"id": ["a", "b"], "length": [0.2, None], "mass": [5100, 1900], "colour": ["red", ""]}
    found = torch.cat((result.predict()[:2], result.predict(rows)))
    expected = [
        [0.9858, 0.014, 0.0002],
        [0.0042, 0.0019, 0.9939],
        [0.9843, 0.0155, 0.0002],
        [0.0052, 0.0026, 0.9922],
    ]
    torch.testing.assert_close(found, torch.tensor(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gcn", [0.5543, 0.5533, 0.5647, 0.5524]),
        ("dgsln", [0.5142, 0.5451, 0.5391, 0.5979]),
        ("dgsln-h", [0.915, 0.281, 0.9807, 0.2809]),
        ("idgl", [0.5793, 0.584, 0.5843, 0.5934]),
    ],
)
def test_version_1_files_of_the_papers_models_predict_as_they_did(name, expected):
    result = gm.load(VERSION_1.with_name(f"version1-{name}.pt"))
    torch.testing.assert_close(result.predict()[:4, 0], torch.tensor(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["gcn", "dgsln"])
def test_a_version_1_checkpoint_resumes(name, tmp_path):
    """It was interrupted after three epochs of five."""
    path = shutil.copy(VERSION_1.with_name(f"version1-{name}.checkpoint"), tmp_path)
    nodes, checkpoint = torch.arange(12), gm.Checkpoint(path)
    data = Data(nodes[:, None] / 4, torch.stack((nodes, nodes.roll(1))), y=nodes // 6)
    split = nodes[::2], nodes[1::4], nodes[3::4]
    result = gm.fit(name, data, 0, "cpu", split=split, callbacks=[checkpoint], epochs=5, hidden=2)
    assert (checkpoint.resumed_at, len(result.history)) == (3, 5)


def table_that_version_1_read_otherwise(label):
    rows = range(24)
    columns = {
        "day": [f"2024-01-{1 + i % 4:02}" for i in rows],
        "compact": [str(20240101 + i * 5 % 24) for i in rows],
        "store_id": [f"0{1001 + i * 7 % 5}" for i in rows],
        "reading": ["-999" if i == 3 else f"{i % 7 / 4}" for i in rows],
        "mass": [f"{i % 3} kg" for i in rows],
        "year": [str(1990 + i) for i in rows],
        "note": [f"a {'red' if i % 2 else 'blue'} one, no. {i}" for i in rows],
        "root": ["?" if i % 5 == 0 else "club" for i in rows],
    }
    labels = {
        "kind": [("p", "q", "NA")[i % 3] for i in rows],
        "price": ["NA" if i == 5 else str(100 + 50 * (i % 6)) for i in rows],
        "size": ["?" if i == 5 else str(i / 4) for i in rows],
    }
    return columns | {label: labels[label]}


@pytest.mark.parametrize(("label", "outputs"), [("kind", 3), ("price", 6), ("size", 1)])
def test_a_version_1_checkpoint_of_a_table_resumes_with_its_features(
    label, outputs, tmp_path, caplog
):
    """It was interrupted after two epochs of four. The second fit finds it rewritten."""
    path = tmp_path / "checkpoint-validate.pt"
    shutil.copy(VERSION_1.with_name(f"version1-table-{label}.checkpoint"), path)
    table, options = table_that_version_1_read_otherwise(label), {"epochs": 4, "hidden": 2}
    for done in (2, 4):
        result = gm.fit_table(table, label, device="cpu", checkpoints=tmp_path, **options)
        assert f"resuming from a checkpoint after epoch {done}" in caplog.text
        assert (result.model.shape.features, result.model.shape.outputs) == (12, outputs)
        assert torch.equal(result.predict(table), result.predict())
    assert gm.fit_table(table, label, **options).model.shape.features != 12


def test_a_file_holds_only_plain_values(fitted, tmp_path):
    fitted.save(tmp_path / "model.pt")
    content = torch.load(tmp_path / "model.pt", weights_only=True)
    assert content["version"] == 2
    torch.save(content | {"version": 3}, tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"format version 3.*upgrade"):
        gm.load(tmp_path)


def test_a_damaged_or_foreign_file_is_refused(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "model.pt"
    weights = gm.load(VERSION_1).model.encode.weight.detach().numpy().tobytes()
    for damaged in (b"", whole[:-100], whole.replace(weights, weights[::-1])):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="is not a saved model, or is damaged"):
            gm.load(path)
    for foreign in (torch.nn.Linear(1, 1), {"weights": 1}):
        torch.save(foreign, path)
        with pytest.raises(ValueError, match="is not a saved model"):
            gm.load(path)


def test_a_failed_save_leaves_the_earlier_file(fitted, tmp_path, monkeypatch):
    def fill_the_disk(content, file):
        file.write(b"half")
        raise OSError("no space left")

    path = tmp_path / "model.pt"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        fitted.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize("stop", [12, 24], ids=["first run", "run on all labels"])
def test_an_interrupted_run_resumes_to_the_same_model(fitted, table, tmp_path, monkeypatch, stop):
    run_epoch, epochs = Trainer.run_epoch, []

    def counted(trainer):
        epochs.append(len(trainer.history))
        if len(epochs) == stop:
            raise KeyboardInterrupt
        run_epoch(trainer)

    monkeypatch.setattr(Trainer, "run_epoch", counted)
    monkeypatch.setattr(gm.Checkpoint.__init__, "__defaults__", (0.0,))
    options = {"epochs": 20, "checkpoints": tmp_path, "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        gm.fit_table(table, "kind", **options)
    with pytest.raises(OtherRunError):
        gm.fit_table(table, "kind", **options, lr=0.5)
    resumed = gm.fit_table(table, "kind", **options)
    assert epochs[stop] == epochs[stop - 1] > 0
    assert torch.equal(resumed.predict(), fitted.predict())


@pytest.mark.parametrize("label", ["kind", "price"])
@pytest.mark.parametrize("rows", ["old rows", "new rows"])
def test_version_1_columns_are_read_as_they_were(label, rows, tmp_path):
    """Dates, units, codes, percentages, currencies and -999, with the predictions of 0.1.0."""
    saved = json.loads(VERSION_1.with_name("version1-columns.json").read_text("utf-8"))
    result = gm.load(VERSION_1.with_name(f"version1-columns-{label}.pt"))
    result.save(tmp_path / "again.pt")
    path = samples.write(tmp_path / "t.csv", [saved[rows], *zip(*saved[rows].values())])  # noqa: B905
    for model in (result, gm.load(tmp_path / "again.pt")):
        for table in (saved[rows], path):
            assert model.predict(table)[:, 0].tolist() == pytest.approx(
                saved[label][rows], abs=1e-4
            )
