"""`bench/reproduce.py`, and that the presets and the manual say what its results do."""

import json
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
from filelock import FileLock

from gsl_models.cli import main as gslk
from gsl_models.models import find_model
from gsl_models.presets import resolve
from gsl_models.training import Trainer
from models.samples import stand_ins


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    return import_module("reproduce")


@pytest.fixture
def recorded(bench, tmp_path):
    return bench.Store(bench.RESULTS, tmp_path)


@pytest.fixture
def runner(bench, tmp_path, monkeypatch):
    stand_ins(monkeypatch)
    return bench.Runner(bench.Store(tmp_path / "results", tmp_path / "out"), tmp_path, "cpu")


@pytest.fixture
def epochs(monkeypatch):
    """The number of each epoch that is trained."""
    run_epoch, numbers = Trainer.run_epoch, []
    monkeypatch.setattr(
        Trainer, "run_epoch", lambda self: numbers.append(len(self.history)) or run_epoch(self)
    )
    return numbers


def test_the_page_shows_the_recorded_results(bench, recorded):
    """After changing a preset, run its cells again and then `--page`."""
    table = partial(bench.markdown, fetch=recorded.runs, only_run=True)
    assert import_module("pages").filled(bench.PAGE, table) == bench.PAGE.read_text("utf-8")


def test_each_preset_is_the_winner_of_its_search(bench, recorded):
    for search in bench.search.SEARCHES:
        trials, best = list(search.trials(recorded.runs)), search.start
        assert len(trials) == len(search.changes) + 1, best
        for trial in trials:
            best = best.but(**trial.changes) if trial.kept else best
        assert best.settings == search.winner.settings, best


def test_searches_record_no_test_score_and_share_no_seed_with_the_tables(bench):
    lines = [x for path in bench.RESULTS.glob("*.jsonl") for x in path.read_text().splitlines()]
    assert lines
    for record in map(json.loads, lines):
        for run in record["runs"]:
            searching = record["purpose"] == "search"
            assert ("test" not in run) == (run["seed"] >= bench.search.FIRST_SEED) == searching


def test_a_cell_scores_what_gslk_train_does(bench, runner, capsys):
    cell = bench.Cell("dgsln", "Cora", {"epochs": 3}, range(2))
    runner.complete(cell)
    words = "train dgsln --dataset Cora --epochs 3 --seeds 2 --json --device cpu"
    assert gslk(words.split()) == 0
    expected = json.loads(capsys.readouterr().out)["test_scores"]
    scores = [run["test"] for run in runner.store.runs(cell).values()]
    assert scores == pytest.approx(expected, abs=1e-3)
    record = json.loads((runner.store.folder / "Cora.jsonl").read_text())
    assert record["settings"]["context"] == cell.settings.context > 0
    assert {"torch", "gsl-kernels", "cpu", "threads"} <= record["environment"].keys()


def test_only_what_is_missing_is_trained(bench, runner, epochs, monkeypatch):
    cell = bench.Cell("gcn", "PROTEINS", {"epochs": 3}, folds=2)
    run_epoch = Trainer.run_epoch

    def interrupted(trainer):
        if len(epochs) == 4:
            raise KeyboardInterrupt
        run_epoch(trainer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run_epoch", interrupted)
        runner.complete(cell)
    assert list(runner.store.runs(cell)) == [(0, 0)]
    runner.complete(cell)
    runner.complete(cell)
    assert epochs == [0, 1, 2, 0, 1, 2] and len(runner.store.runs(cell)) == 2
    assert not runner.store.runs(cell.but(lr=0.5))
    assert not runner.store.runs(replace(cell, folds=0))


def test_a_run_that_another_process_holds_is_left_to_it(bench, runner):
    cell = bench.Cell("gcn", "Cora", {"epochs": 1}, range(2))
    with FileLock(runner._checkpoint(cell, (0, None)).with_suffix(".lock")):
        runner.complete(cell)
    assert list(runner.store.runs(cell)) == [(1, None)]


def test_the_command_says_what_it_has_not_run(bench, tmp_path, capsys):
    folders = ["--results", str(tmp_path), "--out", str(tmp_path / "out")]
    bench.main(["idgl-1", "--only", "^knn-gcn Wine", *folders])
    rows = [line.split("|")[1:] for line in capsys.readouterr().out.splitlines()[4:8]]
    assert rows[0][4].strip() == "not run [97.8]"
    mean, _, _, published = rows[-1][4].split()
    assert float(mean) > 85 and published == "[95.9]"


def test_every_cell_of_every_table_has_valid_settings(bench, recorded):
    cells = bench.cells_in_use(recorded)
    assert len({(cell.model, cell.settings) for cell in cells}) > 200
    for cell in cells:
        spec, shape = find_model(cell.model), cell.shape
        passed = resolve(spec, shape.level, shape.has_edges, cell.arguments)
        assert not any(passed.unused(shape).get(key) for key in cell.arguments), cell


def test_pictures(bench, runner):
    for name, draw in bench.PICTURES.items():
        figure = draw(lambda *x: runner.train(bench.Cell(*x, {"epochs": 1}), (0, None)))
        assert all(axes.has_data() for axes in figure.axes), name
