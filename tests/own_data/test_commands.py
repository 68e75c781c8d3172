"""`gslk fit`, `predict` and `plot`, and the files that they write."""

import os
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.sparse import load_npz

import gsl_models as gm
from gsl_models.cli import main
from gsl_models.data.files import atomic_write
from gsl_models.tables import outputs

from . import samples

GUARDED = {"=1+1": "'=1+1", "=cmd()": "'=cmd()", "@home": "'@home"}
IDS = [row[0] for row in samples.rows()]


def guarded(texts):
    return [GUARDED.get(text, text) for text in texts]


def gslk(*words):
    return main([str(word) for word in words])


def fit(table, out, *more):
    return gslk("fit", table, "--label", "KIND", "--out", out, "--epochs", 2, "--no-plots", *more)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def out(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("fit") / "out"
    assert gslk("fit", table, "--label", "kind", "--id", "id", "--out", out, "--epochs", 20) == 0
    return out


def test_predictions_come_back_as_typed_but_never_as_formulas(out):
    assert sorted(contents(out)) == sorted(outputs.OUTPUTS)
    header, *rows = samples.read(out / "predictions.csv")
    ids, labels, confidences, given, *chances = map(list, zip(*rows, strict=True))
    assert header == ["id", "prediction", "confidence", "label", "p_007", "p_=1+1", "p_rosé"]
    assert given == guarded(row[-1] for row in samples.rows())
    assert [max(row) for row in zip(*chances, strict=True)] == confidences
    assert np.array(chances, float).sum(0) == pytest.approx(1, abs=2e-4)
    assert (ids, labels) == (guarded(IDS), guarded(samples.truth()))
    assert all(1 / 3 < float(confidence) <= 1 for confidence in confidences)


def test_the_three_graph_files_agree(out):
    matrix = load_npz(out / "graph.npz").tocoo()
    assert abs(matrix - gm.load(out).graph.to_scipy()).max() == 0
    edges = [[IDS[i], IDS[j], str(w)] for i, j, w in zip(*matrix.nonzero(), matrix.data)]  # noqa: B905
    assert samples.read(out / "graph.csv")[1:] == [guarded(edge) for edge in edges]
    tree = ElementTree.parse(out / "graph.graphml")
    nodes = [(node.get("id"), node[0].text) for node in tree.findall(".//{*}node")]
    assert nodes == list(zip(IDS, samples.truth(), strict=True))
    found = tree.findall(".//{*}edge")
    assert [[edge.get("source"), edge.get("target"), edge[0].text] for edge in found] == edges


def test_the_report_and_a_written_graph_as_edges(out, table, tmp_path, capsys):
    assert fit(table, tmp_path, "--edges", out / "graph.csv") == 0
    printed = capsys.readouterr()
    assert "48 rows, 4 features, 24 labels, 3 classes" in printed.out
    assert "100.0%  baseline: logistic regression" in printed.out
    assert "epoch" not in printed.err  # no progress bar, as this is no terminal
    assert gm.load(tmp_path).data.num_edges == load_npz(out / "graph.npz").nnz


def test_an_earlier_result_is_replaced_only_on_request(out, table, tmp_path, capsys):
    folder = shutil.copytree(out, tmp_path / "out")
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    assert fit(table, folder) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert fit(table, folder, "--overwrite", "--ignore", "typo") == 2
    assert fit(table, folder, "--overwrite", "--edges", folder / "graph.csv") == 2
    assert contents(folder) == before
    assert fit(table, folder, "--overwrite") == 0
    after = contents(folder)
    assert after["model.pt"] != before["model.pt"]
    assert after["notes.txt"] == b"mine"
    assert "graph.png" not in after


def test_a_failed_write_touches_no_earlier_file(out, fitted, tmp_path, monkeypatch):
    def fail(*args):
        raise OSError("no space left")

    folder = shutil.copytree(out, tmp_path / "out")
    monkeypatch.setattr(outputs, "_graphml", fail)
    with pytest.raises(OSError, match="no space"):
        outputs.write_outputs(fitted, folder, overwrite=True)
    assert contents(folder) == contents(out)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--id", "colour"], "duplicate id 'red'"),
        (["--id", "kind"], "both the label and the id"),
        (["--model", "topj"], "Did you mean 'topk'"),
        (["--set", "k=0"], "k must be at least 1"),
        (["--set", "label=1"], "label is not a setting"),
        (["--edges", "absent.csv"], "absent.csv"),
        (["--encoding", "klingon"], "unknown encoding"),
    ],
)
def test_mistakes_get_a_message_and_write_nothing(table, tmp_path, capsys, words, message):
    assert fit(table, tmp_path / "out", *words) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_predict(out, table, tmp_path, capsysbinary):
    assert gslk("predict", out, table) == 0
    assert capsysbinary.readouterr().out == (out / "predictions.csv").read_bytes()
    rows = [samples.HEADER, *samples.rows(3, seed=1)]
    new, scored = samples.write(tmp_path / "new.csv", [r[3::-1] for r in rows]), tmp_path / "p.csv"
    assert gslk("predict", out, new, "--out", scored) == 0
    assert [row[1] for row in samples.read(scored)[1:]] == guarded(samples.CLASSES)
    assert gslk("predict", out, new, "--out", scored) == 2
    assert gslk("predict", out, new, "--out", new, "--overwrite") == 2


def test_plot(out, tmp_path):
    path = tmp_path / "zoe.svg"
    assert gslk("plot", out, "neighbours", "--node", "Zoë", "--out", path) == 0
    assert ElementTree.parse(path).getroot().tag.endswith("svg")
    assert gslk("plot", out, "training", "--out", path) == 2
    assert gslk("plot", out, "neighbours", "--node", "nobody", "--out", tmp_path / "n.png") == 2


def test_matplotlib_is_optional(fitted, tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "graph.png" not in outputs.write_outputs(fitted, tmp_path)
    assert "pip install matplotlib" in caplog.text
    assert gslk("plot", tmp_path, "graphs") == 2
    assert "pip install matplotlib" in capsys.readouterr().err


def test_a_terminal_gets_a_progress_bar(table, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert fit(table, tmp_path) == 0
    assert "training" in capsys.readouterr().err


def test_the_label_is_the_only_option_needed(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert gslk("fit", table, "--label", "kind", "--epochs", 1, "--no-plots") == 0
    assert gm.load("table-result").ids == IDS


@pytest.mark.parametrize(
    "command",
    [
        "predict out t.csv --out out/model.pt",
        "predict out t.csv --out out/../out/model.pt",
        "predict out t.csv --out absent/../t.csv",
        "predict out t.csv --out link.pt",
        "predict out t.csv --edges out/graph.csv --out out/graph.csv",
        "plot out training --out out/model.pt",
        "fit out/predictions.csv --label label --out absent/../out",
        "fit out/checkpoint-refit.pt --label kind --out out",
    ],
)
def test_no_output_replaces_an_input(out, table, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(out, tmp_path / "out")
    shutil.copy(shutil.copy(table, "t.csv"), "out/checkpoint-refit.pt")
    os.symlink("out/model.pt", "link.pt")
    before = contents(folder)
    assert gslk(*command.split(), "--overwrite") == 2
    assert "is an input" in capsys.readouterr().err
    assert contents(folder) == before
    assert (tmp_path / "t.csv").read_bytes() == table.read_bytes()


def test_write_outputs_spares_the_table_that_was_fitted(table, tmp_path):
    result = gm.fit_table(shutil.copy(table, tmp_path / "predictions.csv"), "kind", epochs=1)
    with pytest.raises(FileExistsError, match="is an input"):
        outputs.write_outputs(result, tmp_path, overwrite=True, pictures=False)


@pytest.mark.parametrize("room", [1000, 9000], ids=["a checkpoint", "the results"])
def test_a_full_disk_gets_a_message_and_leaves_no_draft(out, table, tmp_path, capsys, room):
    """A limit on the size of files makes writes fail part-way, as a full disk does."""
    resource = pytest.importorskip("resource")
    folder, limits = (
        shutil.copytree(out, tmp_path / "out"),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = fit(table, folder, "--overwrite", "--set", "hidden=1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert f"File too large: '{folder}'" in capsys.readouterr().err
    assert {n: c for n, c in contents(folder).items() if "checkpoint" not in n} == contents(out)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_next_run_clears_the_draft_of_a_killed_one_only(fitted, tmp_path):
    if not (child := os.fork()):
        with atomic_write(tmp_path / "model.pt") as file:
            file.write(b"half")
            os._exit(1)  # as abrupt as a kill: nothing is cleaned up
    os.waitpid(child, 0)
    assert len(list(tmp_path.iterdir())) == 1
    with atomic_write(tmp_path / "other.txt") as file:
        written = outputs.write_outputs(fitted, tmp_path, pictures=False)
        file.write(b"still running")
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted([*written, "other.txt"])
