"""Builds, checks, tunes and times the GPU back ends, in at most eight minutes.

    python bench/gpu.py [--out DIR] [--stages NAME ...]

Needs no network and no data. Prints a short table, and writes gpu.json and each stage's log.
Every stage is a process with a time limit, so one that fails or hangs costs only its own result.
"""

import argparse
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
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 470
SANITIZERS = ("memcheck --report-api-errors no", "racecheck", "synccheck")


class Stage(NamedTuple):
    name: str
    commands: list[list[str]]
    seconds: int
    needs: str = ""
    """A program without which the stage is skipped."""


def plan(native: Path, out: Path) -> list[list[Stage]]:
    """Groups of stages that run side by side. Those that take times have the GPU to themselves."""
    import pybind11

    build = str(native / "build")
    options = [
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={native}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    cmake = [
        ["cmake", "-GNinja", "-S.", "-B", build, *options],
        ["cmake", "--build", build, "--", "-k0"],  # Triton's stages need only the CPU module
    ]
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]

    def workers(share: float) -> list[str]:
        """Most of the tests' time goes to compiling Triton kernels, on one core each."""
        count = max(1, min(int((os.cpu_count() or 1) * share), 12))
        return ["-n", str(count)] if importlib.util.find_spec("xdist") else []

    def measure(name: str) -> list[list[str]]:
        return [[sys.executable, "bench/gpu_timings.py", name, str(out / "timings.jsonl")]]

    sanitize = [
        [
            *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"),  # so that each tensor has its own bounds
            *("compute-sanitizer", "--tool", *tool.split(), "--error-exitcode", "1"),
            *("--kernel-name", "kernel_substring=3gsl4cuda", *measure("exercise")[0]),
        ]
        for tool in SANITIZERS
    ]
    conformance = [*pytest, *workers(0.6), "tests/ops", "-k", "triton or screen or cuda"]
    return [
        [Stage("build", cmake, 100)],
        [
            Stage("conformance", [conformance], 190),
            Stage("device", [[*pytest, *workers(0.25), "tests/gpu"]], 190),
            Stage("sanitizer", sanitize, 190, needs="compute-sanitizer"),
            Stage("precompile", measure("precompile"), 190),
        ],
        [Stage("compare", measure("compare"), 120)],
        [Stage("sweep", measure("sweep"), 60)],
    ]


def run(stage: Stage, out: Path, environment: dict[str, str], deadline: float) -> dict[str, Any]:
    started, status = time.monotonic(), "ok"
    deadline = min(deadline, started + stage.seconds)
    if stage.needs and not shutil.which(stage.needs):
        return {"stage": stage.name, "status": "skipped", "seconds": 0, "last": f"no {stage.needs}"}
    path = out / f"{stage.name}.log"
    with path.open("w") as log:
        for command in stage.commands:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
            try:
                if process.wait(max(deadline - time.monotonic(), 0)):
                    status = "failed"
            except subprocess.TimeoutExpired:
                status = "out of time"
                break
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
    last = "".join(path.read_text(errors="replace").strip().splitlines()[-1:])
    seconds = round(time.monotonic() - started)
    return {"stage": stage.name, "status": status, "seconds": seconds, "last": last[:100]}


def show(stages: list[dict[str, Any]], timings: list[dict[str, Any]]) -> None:
    for stage in stages:
        print("{stage:12} {status:12} {seconds:4} s  {last}".format(**stage))
    cases: dict[str, list[str]] = {}
    for row in timings:
        result = f"{row['value']:.3g} {row['unit']}" if "value" in row else row["note"][:60]
        cases.setdefault(row["case"], []).append(f"{row['method']} {result}")
    for case, results in cases.items():
        print(f"{case}\n    {'; '.join(results)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="default: build/gpu")
    parser.add_argument("--stages", nargs="+", help="only these, after the build")
    args = parser.parse_args()
    deadline = time.monotonic() + TOTAL_SECONDS
    import torch

    if not torch.cuda.is_available():
        parser.exit(2, "torch finds no GPU\n")
    out = args.out.resolve()
    stages: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as native:
        groups = plan(Path(native), out)
        names = [stage.name for group in groups for stage in group]
        if unknown := set(args.stages or ()) - set(names):
            parser.error(f"no stage {unknown.pop()}: choose from {', '.join(names)}")
        out.mkdir(parents=True, exist_ok=True)
        lines = out / "timings.jsonl"
        lines.write_text("")
        paths = [native, str(ROOT), str(ROOT / "python"), os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "2",
            "TRITON_INTERPRET": "0",
        }
        if shutil.which("nvcc"):
            environment.setdefault("GSL_KERNELS_CUDA", "1")
        for group in groups:
            group = [x for x in group if x.name in ("build", *(args.stages or names))]
            with ThreadPoolExecutor(len(names)) as pool:
                stages += pool.map(lambda stage: run(stage, out, environment, deadline), group)
    timings = [json.loads(line) for line in lines.read_text().splitlines()]
    lines.unlink()
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": importlib.import_module("triton").__version__,
    }
    report = {**machine, "stages": stages, "timings": timings}
    (out / "gpu.json").write_text(json.dumps(report, indent=1))
    print("{gpu}, torch {torch}, Triton {triton}".format(**machine))
    show(stages, timings)
    return any(stage["status"] not in ("ok", "skipped") for stage in stages)


if __name__ == "__main__":
    sys.exit(main())
