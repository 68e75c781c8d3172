"""`gslk fit`, `predict` and `plot`, and the files that they write."""

import shutil
import sys
from xml.etree import ElementTree

import pytest
from scipy.sparse import load_npz

import gsl_models as gm
from gsl_models.cli import main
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
    ids, labels, confidences = map(list, zip(*rows, strict=True))
    assert header == ["id", "prediction", "confidence"]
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
    assert "training" in printed.err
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
