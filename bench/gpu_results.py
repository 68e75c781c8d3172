"""Reads the measurements of bench/gpu.py, and turns them into a table and into `tuned.py`."""

import json
import runpy
from math import prod
from pathlib import Path
from typing import Any

UNFINISHED = "crashed or ran out of time: see the log"
TUNED = Path(__file__).resolve().parents[1] / "gsl_kernels/backends/triton/tuned.py"
LEAST_GAIN = 0.03
"""A candidate must save this share of the default's time, or noise would choose."""

Row = dict[str, Any]


def read(file: Path) -> dict[tuple[str, str, str], Row]:
    """The last word on each stage, case and method. A line that is being written is left out."""
    rows = map(json.loads, file.read_text().split("\n")[:-1])
    return {(row["stage"], row["case"], row["method"]): row for row in rows}


def winners(rows: list[Row]) -> dict[str, Any]:
    """For each field, the candidate that beats the default by most, over all the field's cases."""
    times: dict[str, dict[Any, dict[str, float]]] = {}
    defaults = {}
    for row in rows:
        if "field" in row:
            value = row["value"] if isinstance(row["value"], int) else tuple(row["value"])
            times.setdefault(row["field"], {}).setdefault(value, {})[row["case"]] = row["ms"]
            defaults |= {row["field"]: value} if row["default"] else {}
    found = {}
    for field, default in defaults.items():
        usual = times[field][default]
        ratios = {
            value: prod(own[case] / usual[case] for case in usual) ** (1 / len(usual))
            for value, own in times[field].items()
            if own.keys() == usual.keys()
        }
        if ratios[best := min(ratios, key=ratios.__getitem__)] < 1 - LEAST_GAIN:
            found[field] = best
    return found


def tuned_source(major: int, fields: dict[str, Any]) -> str:
    """`tuned.py` with these fields for an architecture, laid out as the formatter wants it."""
    table = runpy.run_path(str(TUNED))["TUNED"]
    table[major] = table.get(major, {}) | fields
    lines = []
    for architecture, own in sorted(table.items()):
        entries = [f'        "{name}": {value},' for name, value in sorted(own.items())]
        lines += [f"    {architecture}: {{", *entries, "    },"] if own else []
    head = TUNED.read_text().partition(" = {")[0]
    return "\n".join((f"{head} = {{", *lines, "}\n")) if lines else f"{head} = {{}}\n"


def _result(row: Row) -> str:
    if "error" in row:
        return f"{row['method']} FAILED ({row['error'].splitlines()[0][:70]})"
    if "kernels" in row:
        shares = ", ".join(f"{name} {ms:.2g}" for name, ms in row["kernels"].items())
        return f"{row['method']}: {shares} ms"
    if "GB" in row:
        return f"{row['method']} {row['GB']:.3g} GB"
    return f"{row['method']}{'*' * row.get('default', 0)} {row['ms']:.3g} ms"


def table(rows: list[Row]) -> str:
    """Two lines a case: its name, and its results beside its goals. A star marks a default."""
    cases: dict[tuple[str, str], dict[str, Row]] = {}
    for row in rows:
        if row.keys() & {"error", "kernels", "GB", "ms", "goals"} and row["stage"] != "precompile":
            cases.setdefault((row["stage"], row["case"]), {})[row["method"]] = row
    lines = []
    for (stage, case), methods in cases.items():
        goals, own = methods.pop("goals", {}).get("goals", {}), methods.get("triton", {}).get("ms")
        results = list(map(_result, methods.values()))
        for peer, goal in goals.items():
            if peer == "ms":
                results.append(f"goal {goal} ms")
            elif own and "ms" in methods.get(peer, {}):
                results.append(f"{methods[peer]['ms'] / own:.2f}x {peer} (goal {goal})")
        lines += [f"{stage}: {case}", f"    {'; '.join(results)}"]
    return "\n".join(lines)
