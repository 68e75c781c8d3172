"""bench/gpu.py gets one short run on a GPU, so all of it is rehearsed here."""

import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpu import interpreter, tunings
from gsl_kernels.backends.triton import tuning

BENCH = Path(__file__).resolve().parents[2] / "bench"

pytestmark = pytest.mark.skipif(interpreter.GPU, reason="there the script itself runs these tests")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return runpy.run_path(str(BENCH / "gpu.py"))


def test_the_whole_script_at_toy_sizes(tmp_path):
    pytest.importorskip("pybind11")
    command = [sys.executable, BENCH / "gpu.py", "--rehearse", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    logs = "".join(log.read_text()[-3000:] for log in tmp_path.glob("*.log"))
    assert done.returncode == 0, done.stdout + done.stderr + logs
    report = json.loads((tmp_path / "gpu.json").read_text())
    rows = report["rows"]
    assert len(report["stages"]) == len(list(tmp_path.iterdir())) == 8
    assert {row["field"] for row in rows if "field" in row} == set(tunings.CANDIDATES)
    assert {"triton", "SDPA", "matmul and topk"} <= {row["method"] for row in rows if "ms" in row}
    sanitized = {name for row in rows for name in row.get("launched", ())}
    assert sanitized == tunings.all_kernels()
    assert set(runpy.run_path(str(tmp_path / "tuned.py"))["TUNED"].get(0, ())) == set(
        report["winners"]
    )


MISHAPS = """
import os, sys, time
from pathlib import Path
from gpu_timings import Task, perform

def hang():
    time.sleep(100)

steps = {"error": lambda: 1 / 0, "crash": os.abort, "hang": hang, "last": lambda: {"ms": 1}}
perform("trial", (Task("case", *step) for step in steps.items()), Path(sys.argv[1]), 2)
"""


def test_a_measurement_that_fails_crashes_or_hangs_costs_no_other(script, tmp_path):
    lines = tmp_path / "lines.jsonl"
    lines.touch()
    stage = script["Stage"](
        "trial", [[sys.executable, "-c", MISHAPS, str(lines)]], "trial", "trial"
    )
    done = script["run"](stage, lines, script["environment_for"]("", True), time.monotonic() + 300)
    rows = {row["method"]: row for row in script["read"](lines).values()}
    assert done["status"] == "failed" and rows["last"]["ms"] == 1
    assert "ZeroDivisionError" in rows["error"]["traceback"]
    assert "error" in rows["crash"] and "error" in rows["hang"]
    log = (tmp_path / "trial.log").read_text()
    assert "Aborted" in log and "in hang" in log


def test_a_failed_test_keeps_its_traceback_if_the_run_dies_later(script, tmp_path):
    tests = tmp_path / "test_mishaps.py"
    tests.write_text("import os\ndef test_a(): assert 6 * 7 == 43\ndef test_b(): os._exit(1)\n")
    command = [sys.executable, "-m", "pytest", "-p", "gpu_pytest", "-c", os.devnull, str(tests)]
    command += ["-p", "no:cacheprovider"]
    lines = tmp_path / "lines.jsonl"
    lines.touch()
    stage = script["Stage"]("tests", [command], "tests")
    script["run"](stage, lines, script["environment_for"]("", True), time.monotonic() + 300)
    assert "(6 * 7) == 43" in (tmp_path / "tests.log").read_text()


def test_the_winners_are_a_tuning(script, monkeypatch):
    def row(field, case, value, ms, default=False):
        return {"field": field, "case": case, "value": value, "ms": ms, "default": default}

    rows = [
        *(row("finish", case, [1, 32, 32, 1, 1], 10, True) for case in "ab"),
        *(row("finish", case, [1, 32, 64, 2, 1], ms) for case, ms in (("a", 5), ("b", 12))),
        row("finish", "a", [1, 64, 64, 4, 1], 1),  # it failed on the other case
        *(row("sample_cost", "a", 256, 10, True), row("sample_cost", "a", 64, 9.9)),
        *(row("large_work", "a", 8, 10, True), row("large_work", "a", 2, 7)),
    ]
    source = script["tuned_source"](9, script["winners"](rows))
    exec(source, names := {})
    before = tuning.for_architecture(9)
    monkeypatch.setattr(tuning, "TUNED", names["TUNED"])
    assert tuning.for_architecture(9) == before._replace(
        finish=tuning.Tile(1, 32, 64, 2), large_work=2
    )
    assert (
        script["tuned_source"](9, {}) == (Path(tuning.__file__).with_name("tuned.py")).read_text()
    )
