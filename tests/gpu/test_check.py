"""`gslk check`. The rehearsal of bench/gpu.py runs it on Triton's interpreter."""

import os

import pytest
import torch

import gsl_kernels as gk
from gpu.stand_in import launches
from gsl_kernels.backends import chunked
from gsl_models.cli import check, main


def crash(trial):
    os._exit(1)


def test_a_crash_is_reported_and_loses_no_other_check(monkeypatch, capsys):
    monkeypatch.setattr(check, "CHECKS", (crash, *check.CHECKS))
    assert main(["check", "--backend", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert printed.count(" ok ") == len(check.CHECKS) - 1 and printed.count("FAILED") == 1
    assert all(word in printed for word in (gk.__version__, torch.__version__, "bug report"))


@pytest.mark.parametrize("case", [x for x in check.CHECKS if x is not check.threshold_graph])
def test_a_wrong_neighbour_fails(monkeypatch, case):
    def select(job, right=chunked.select):
        values, indices, weights = right(job)
        return values, (indices - 1).abs(), weights

    monkeypatch.setattr(chunked, "select", select)
    assert "AssertionError" in check.failure_of(case, check.Trial("chunked", "cpu", False))


def test_a_gpu_would_take_every_route(monkeypatch):
    """Nothing runs, so each check stops at its first op's garbage."""

    def stop(trial, *args, run=check.Trial.run, **options):
        run(trial, *args, **options)
        raise RuntimeError("far enough")

    monkeypatch.setattr(check.Trial, "run", stop)
    trial = check.Trial("triton", "cpu", True)
    names = {x.__name__: launches(lambda x=x: check.failure_of(x, trial)) for x in check.CHECKS[:9]}
    screened = {name for name in names if "hits_kernel" in names[name]}
    assert len(screened) == 5 and sum("attention" in name for name in screened) == 3
    assert "sift_kernel" in names["large_k"] and "sift_kernel" in names["many_features"]


def test_an_unknown_back_end_is_refused(capsys):
    assert main(["check", "--backend", "tpu"]) == 2
    assert "--backend must be one of cpu" in capsys.readouterr().err
