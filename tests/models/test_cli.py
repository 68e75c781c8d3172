"""The `gslk` command."""

import json
import mmap
import re
import runpy
import sys
from statistics import fmean

import pytest

import gsl_kernels as gk
from gsl_models.cli import main
from gsl_models.memory import MB, peak_extra_mb

from .samples import stand_ins, write_tu


def train(capsys, words, *more):
    assert main(["train", *words.split(), *more, "--json"]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def test_train_prints_one_json_object_and_progress_elsewhere(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)  # the bar is for terminals
    words = "dgsln --dataset wine --seeds 2 --epochs 3 --set k=5 --set sample=0.5 --set lr=1e-2"
    report, progress = train(capsys, words)
    assert report["test_mean"] == pytest.approx(fmean(report["test_scores"]))
    assert len(report["test_scores"]) == 2 and 1 < report["val_mean"] <= 100
    assert report["epoch_seconds"] > 0 and report["peak_memory_mb"] > 50
    chosen = [report["settings"][key] for key in ("epochs", "k", "sample", "lr")]
    assert chosen == [3, 5, 0.5, 0.01] and "seed 1" in progress and "0/3" in progress


@pytest.mark.parametrize(("options", "runs"), [("", 10), ("--folds 2", 2), ("--split random", 1)])
def test_train_on_any_tu_set(options, runs, tmp_path, capsys):
    write_tu(tmp_path, "Shapes")
    words = f"dgsln-h --dataset Shapes --epochs 1 --set hidden=4 --set layers=2 {options}"
    assert len(train(capsys, words, "--root", str(tmp_path))[0]["runs"]) == runs


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gnc", "unknown model"),
        ("gcn --set hiden=3", "Did you mean 'hidden'"),
        ("gcn --set hidden=wide", "hidden must be an integer"),
        ("gcn --device cuda:99", "cannot be used"),
        ("gcn --vectors glove.txt", "vectors does not apply"),
        ("dgsln-h", "data set of graphs"),
        ("gcn --folds 2", "Wine has no folds"),
        ("gcn --split folds", "Wine has no folds"),
        ("gcn --split random --folds 2", "--folds does not apply"),
        ("gcn --set batch_size=8", "batch_size would have no effect"),
    ],
)
def test_a_mistake_gets_one_line(words, message, capsys):
    assert main(["train", *words.split(), "--dataset", "Wine"]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out


@pytest.mark.parametrize(("asked", "context"), [("", 64), ("paper", 0)])
def test_train_passes_the_data_sets_preset_and_prints_it(asked, context, capsys, monkeypatch):
    stand_ins(monkeypatch)
    words = f"dgsln --dataset Cora --epochs 1 --preset={asked}"
    settings = train(capsys, words)[0]["settings"]
    assert (settings["context"], settings["scaling"]) == (context, "rows")
    assert main(["train", *words.split()]) == 0
    assert f"preset: cora,{asked}".strip(",") in capsys.readouterr().out.splitlines()
    assert main(["train", *words.split(), "--split", "random"]) == 2


def test_info_as_a_module(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gslk", "info"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("gsl_models", run_name="__main__")
    printed = capsys.readouterr().out
    assert all(word in printed for word in (gk.__version__, *gk.available_backends(), "dgsln-h"))


def test_demo(capsys):
    assert main(["demo", "--quiet"]) == 0
    printed = capsys.readouterr().out
    learned, plain = map(float, re.findall(r"accuracy.* ([\d.]+)%", printed))
    assert learned > max(plain, 85)
    assert len(re.findall(r"time .* ms +peak memory", printed)) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset its high-water mark")
def test_memory_outside_torch_is_counted_even_once_freed():
    def touch():
        with mmap.mmap(-1, 40 * MB) as block:
            block[::4096] = bytes(40 * MB // 4096)

    assert 35 < peak_extra_mb(touch) < 50
    assert peak_extra_mb(lambda: None) < 5
