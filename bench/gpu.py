"""Builds, checks, tunes and times the GPU back ends, in at most nine minutes.

    python bench/gpu.py [--out DIR] [--stages NAME ...] [--rehearse]

Needs no network and no data. Prints a table, and writes gpu.json, tuned.py and six logs. Every
stage is a process with a time limit. Within one, a test or a measurement that fails or hangs costs
only its own result, and leaves its traceback in the log.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from gpu_results import read, table, tuned_source, winners

ROOT = Path(__file__).resolve().parents[1]
SANITIZERS = ("memcheck --report-api-errors no", "racecheck", "synccheck")
COMPILERS = 4
"""Processes that fill Triton's cache."""

MACHINE = """
import json, torch
gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
print(json.dumps({"gpu": gpu and gpu.name, "major": gpu.major if gpu else 0}))
"""


class Stage(NamedTuple):
    name: str
    commands: list[list[str]]
    log: str
    rows: str = ""
    """The stage of its measurements. It is started again while it fails and they grow."""


class Group(NamedTuple):
    """Stages that run side by side. Time that one group leaves goes to the next."""

    ends: int
    """Seconds from the start of the script."""
    stages: list[Stage]


def build_commands(native: Path, rehearse: bool) -> list[list[str]]:
    import pybind11

    options = [
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={native}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    build = str(native / "build")
    keep_going = "-k0"  # Triton's stages need only the CPU module
    return [
        ["cmake", "-GNinja", "-S.", "-B", build, *options],
        ["cmake", "--build", build, "--", "-n" if rehearse else keep_going],
    ]


def plan(native: Path, lines: Path, rehearse: bool) -> list[Group]:
    """The groups that take times have the GPU to themselves."""

    def tests(name: str, cores: float, *chosen: str) -> Stage:
        """Most of the tests' time goes to compiling Triton kernels, on one core each."""
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "gpu_pytest"]
        if importlib.util.find_spec("xdist") and not rehearse:
            count = max(1, min(int((os.cpu_count() or 1) * cores), 12))
            command += ["-n", str(count), "--max-worker-restart=50"]
        return Stage(name, [[*command, "-p", "no:cacheprovider", *chosen]], name)

    def measure(name: str, stage: str, *args: str, log: str = "timings") -> Stage:
        command = [sys.executable, "bench/gpu_timings.py", stage, str(lines), *args]
        return Stage(name, [command], log, stage)

    def sanitize(tool: str) -> Stage:
        stage = measure("sanitizer", f"exercise-{tool.split()[0]}", log="sanitizer")
        prefix = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]  # each tensor has its own bounds
        if not rehearse and shutil.which("compute-sanitizer"):
            prefix += ["compute-sanitizer", "--tool", *tool.split(), "--error-exitcode", "1"]
            prefix += ["--target-processes", "application-only"]
        else:
            stage = stage._replace(name="sanitizer (only its calls)")
        return stage._replace(commands=[prefix + stage.commands[0]])

    conformance, device = ("tests/ops", "-k", "triton or screen or cuda"), ("tests/gpu",)
    check = [sys.executable, "-m", "gsl_models", "check"]
    sanitizers, shares = SANITIZERS, [(share, COMPILERS) for share in range(COMPILERS)]
    if rehearse:
        conformance = "tests/ops/test_gradients.py", "-k", "triton and raise and l2"
        device = (
            "tests/gpu/test_device.py",
            "tests/gpu/test_triton.py",
            "-k",
            "replay or one_scan and small",
        )
        check, sanitizers, shares = [*check, "--backend", "triton"], SANITIZERS[:1], [(0, 99)]
    side_by_side = [
        tests("conformance", 0.4, *conformance),
        tests("device", 0.2, *device),
        Stage("check", [check], "check"),
        *map(sanitize, sanitizers),
        *(measure("precompile", "precompile", *map(str, share)) for share in shares),
    ]
    return [
        Group(150, [Stage("build", build_commands(native, rehearse), "build")]),
        Group(340, side_by_side),
        Group(470, [measure("compare", "compare")]),
        Group(530, [measure("sweep", "sweep")]),
    ]


def run_command(command: list[str], log: Path, environment: Any, deadline: float) -> str:
    with log.open("a") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "ok"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGABRT)  # Python's fault handler logs where it was
        time.sleep(1)
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(stage: Stage, lines: Path, environment: dict[str, str], deadline: float) -> dict[str, Any]:
    def rows() -> list[dict[str, Any]]:
        return [row for row in read(lines).values() if row["stage"] == stage.rows]

    started, statuses, log = time.monotonic(), [], lines.with_name(f"{stage.log}.log")
    environment = environment | {"GSL_TEST_LOG": str(log)}
    for command in stage.commands:
        count = -1
        while count < len(rows()) and (count < 0 or statuses[-1] == "failed"):
            count = len(rows())
            statuses.append(run_command(command, log, environment, deadline))
    errors = sum("error" in row for row in rows())
    status = next((x for x in reversed(statuses) if x != "ok"), "failed" if errors else "ok")
    last = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])[:100]
    last = f"{stage.rows}: {errors} of {len(rows())} steps failed" if stage.rows else last
    seconds = round(time.monotonic() - started)
    return {"stage": stage.name, "status": status, "seconds": seconds, "last": last}


def environment_for(native: str, rehearse: bool) -> dict[str, str]:
    paths = [native, *(str(ROOT / x) for x in ("", "python", "bench")), os.getenv("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "OMP_NUM_THREADS": "1" if rehearse else "2",
        "TRITON_INTERPRET": str(int(rehearse)),
    }
    if rehearse:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    if shutil.which("nvcc"):
        environment.setdefault("GSL_KERNELS_CUDA", "1")
    return environment


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="default: build/gpu")
    parser.add_argument("--stages", nargs="+", help="only these, after the build")
    help = "on the CPU and Triton's interpreter, at toy sizes, with the installed C++ module"
    parser.add_argument("--rehearse", action="store_true", help=help)
    args, start = parser.parse_args(), time.monotonic()
    machine = {"gpu": "A rehearsal on no GPU", "major": 0}
    if not args.rehearse:  # in a process of its own, so that this one holds no GPU
        machine = json.loads(subprocess.check_output([sys.executable, "-c", MACHINE]))
    if not machine["gpu"]:
        parser.exit(2, "torch finds no GPU\n")
    machine |= {name: version(name) for name in ("torch", "triton")}
    out, stages = args.out.resolve(), list[dict[str, Any]]()
    lines = out / "timings.jsonl"
    with tempfile.TemporaryDirectory() as native:
        groups = plan(Path(native), lines, args.rehearse)
        names = dict.fromkeys(x.name.split()[0] for group in groups for x in group.stages)
        if unknown := set(args.stages or ()) - set(names):
            parser.error(f"no stage {unknown.pop()}: choose from {', '.join(names)}")
        out.mkdir(parents=True, exist_ok=True)
        for file in (lines, *(out / f"{x.log}.log" for group in groups for x in group.stages)):
            file.write_text("")
        print("{gpu}, torch {torch}, Triton {triton}".format(**machine), flush=True)
        environment = environment_for(native, args.rehearse)
        for ends, group in groups:
            chosen = [x for x in group if x.name.split()[0] in ("build", *(args.stages or names))]
            deadline = start + ends * (5 if args.rehearse else 1)
            with ThreadPoolExecutor(1 if args.rehearse else len(group)) as pool:
                for done in pool.map(
                    partial(run, lines=lines, environment=environment, deadline=deadline), chosen
                ):
                    print("{stage:12} {status:12} {seconds:4} s  {last}".format(**done), flush=True)
                    stages.append(done)
    rows = list(read(lines).values())
    chosen_values = winners(rows)
    report = {**machine, "stages": stages, "winners": chosen_values, "rows": rows}
    (out / "gpu.json").write_text(json.dumps(report, indent=1))
    lines.unlink()
    (out / "tuned.py").write_text(tuned_source(machine["major"], chosen_values))
    print(table(rows), f"Tuning winners, which {out / 'tuned.py'} holds: {chosen_values}", sep="\n")
    return any(stage["status"] != "ok" for stage in stages)


if __name__ == "__main__":
    sys.exit(main())
