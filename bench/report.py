"""Turns the results of `pytest bench/` into the tables in docs/benchmarks.

python bench/report.py results.json
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from pages import DOCS, fill, write_svg

OURS = "gsl-kernels"
GRID = ("sizes", "scores and dtypes", "data")
"""The tables of `topk` on one graph with d >= 16."""


class Timing(NamedTuple):
    ms: float
    info: dict[str, Any]


Case = dict[str, Timing]


def read(results: dict[str, Any]) -> dict[str, dict[str, Case]]:
    """Each table's cases, and each case's timings by name."""
    tables: dict[str, dict[str, Case]] = defaultdict(lambda: defaultdict(dict))
    for entry in results["benchmarks"]:
        info = entry["extra_info"]
        tables[info["table"]][info["case"]][info["name"]] = Timing(
            1e3 * entry["stats"]["min"], info
        )
    return tables


def number(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 else f"{x:.3g}"


def memory(timing: Timing) -> str:
    megabytes = timing.info["memory_mb"]
    return "" if megabytes is None else "<1" if megabytes < 1 else f"{megabytes:,.0f}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---" if name in ("Case", "Fastest peer") else "---:" for name in header]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def fastest_peer(case: Case) -> str:
    return min((name for name in case if name != OURS), key=lambda name: case[name].ms)


def speed_up(case: Case, peer: str | None = None) -> float:
    return case[peer or fastest_peer(case)].ms / case[OURS].ms


def beside_fastest(cases: dict[str, Case], peak: float) -> str:
    rated = any(case[OURS].info.get("flops") for case in cases.values())
    rows = []
    for label, case in cases.items():
        ours, peer = case[OURS], fastest_peer(case)
        flops = ours.info.get("flops")
        rate = f"{flops / (1e6 * ours.ms * peak * ours.info['threads']):.0%}" if flops else ""
        own = [label, number(ours.ms), memory(ours), *[rate] * rated]
        other = [peer, number(case[peer].ms), memory(case[peer])]
        rows.append([*own, *other, f"{number(speed_up(case))}×"])
    own = ["Case", "ms", "MB", *["Of peak"] * rated]
    return markdown([*own, "Fastest peer", "ms", "MB", "Speed-up"], rows)


def beside_all(cases: dict[str, Case]) -> str:
    peers = [name for name in next(iter(cases.values())) if name != OURS]
    rows = [
        [label, number(case[OURS].ms), memory(case[OURS])]
        + [f"{number(speed_up(case, peer))}× ({memory(case[peer])} MB)" for peer in peers]
        for label, case in cases.items()
    ]
    return markdown(["Case", "ms", "MB", *peers], rows)


def machine(info: dict[str, Any]) -> str:
    own, cpu = info["gsl"], info["cpu"]
    versions = ", ".join(f"{name} {version}" for name, version in own["versions"].items())
    rates = dict(own["peaks"])
    reads = ", ".join(f"{size} MB at {rate:.0f} GB/s" for size, rate in rates.pop("reads").items())
    products = ", ".join(f"{rate:.0f} GFLOP/s in {name}" for name, rate in rates.items())
    return (
        f"{cpu['brand_raw']} (family {cpu.get('family')}), {own['threads']} threads, "
        f"{own['instruction_set']} kernels; `--shapes {own['shapes']}`; {versions}. "
        f"By `bench/peak.cpp`, a core peaks at {products}, and the cores together read {reads}."
    )


def both_directions(forward: dict[str, Case], both: dict[str, Case]) -> str:
    rows = [
        [label]
        + [
            cell
            for case in (forward[label], both[label])
            for cell in (number(case[OURS].ms), f"{number(speed_up(case))}×")
        ]
        for label in forward
    ]
    return markdown(["Case", "Forward, ms", "Speed-up", "Both ways, ms", "Speed-up"], rows)


def summary(tables: dict[str, dict[str, Case]]) -> str:
    ratios = [speed_up(case) for name in GRID for case in tables[name].values()]
    return (
        f"Over the {len(ratios)} cases of the next three tables, the geometric mean of the "
        f"speed-up is **{geometric_mean(ratios):.1f}×**. It is 2× or more in "
        f"{sum(x >= 2 for x in ratios)}, and below 1× in {sum(x < 1 for x in ratios)}."
    )


def plot(cases: dict[str, Case], path: Path) -> None:
    curve = sorted((c for c in cases.values() if c[OURS].info["curve"]), key=lambda c: c[OURS].ms)
    sizes = [case[OURS].info["curve"] for case in curve]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    time, space = figure.subplots(1, 2)
    for name in curve[0]:
        style = {"marker": "o", "linewidth": 3 if name == OURS else 1.2, "label": name}
        time.loglog(sizes, [case[name].ms for case in curve], **style)
        space.loglog(sizes, [case[name].info["memory_mb"] for case in curve], **style)
    for axes, label in ((time, "forward and backward, ms"), (space, "extra memory, MB")):
        axes.set(xlabel="nodes", ylabel=label)
        axes.set_xticks(sizes, [f"{n:,}" for n in sizes])
        axes.set_xticks([], minor=True)
    figure.legend(*time.get_legend_handles_labels(), loc="outside right center", frameon=False)
    write_svg(figure, path)


def main(path: str) -> None:
    results = json.loads(Path(path).read_text("utf-8"))
    tables, info = read(results), results["machine_info"]
    parts, peak = {"machine": machine(info)}, info["gsl"]["peaks"]["float32"]
    for name, cases in tables.items():
        wide = name in ("attention", "scaling", "threshold", "ties", "radius listed")
        parts[name] = beside_all(cases) if wide else beside_fastest(cases, peak)
    if "threshold" in tables:
        fill(DOCS / "graphs.md", parts.__getitem__)
    if "radius listed" in tables:
        fill(DOCS / "points.md", parts.__getitem__)
    if "attention" in tables:
        eighth = both_directions(tables["an eighth, forward"], tables["an eighth, both ways"])
        parts |= {"summary": summary(tables), "an eighth": eighth}
        fill(DOCS / "ops.md", parts.__getitem__)
        plot(tables["attention"], DOCS / "attention.svg")


if __name__ == "__main__":
    main(*sys.argv[1:])
