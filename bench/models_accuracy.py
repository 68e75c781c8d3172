"""The accuracy tables of docs/dgsln.md: `python bench/models_accuracy.py nodes --root data`.

Each cell is one `gslk train` command. Its report is kept under `--cache`, so a table that was
interrupted goes on where it stopped. Options not listed here are passed to every command.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from gsl_models.cli import train
from gsl_models.files import atomic_write
from gsl_models.memory import keep_freed_memory

ABLATIONS = [
    "",
    *(f"--set score={score}" for score in ("l2", "cosine", "mlp", "gatv2")),
    "--set fixed_graph=true",
    *(f"--set sparsifier={rule}" for rule in ("dense", "sparsemax", "knn")),
    *(f"--set fusion={kind}" for kind in ("learned", "average", "feature")),
    "--set smoothness=0 --set barrier=0 --set frobenius=0",
    "--set barrier=0 --set frobenius=0",
    "--set smoothness=0",
    "--set divergence=kl",
    "--preset glcn-loss",
    *(f"--set conv={conv}" for conv in ("gat", "sage", "gin")),
    "--preset as-printed",
]
NOISE = [f"--set delete_edges={rate}" for rate in (0.2, 0.4, 0.6, 0.8)] + [
    f"--set add_edges={rate}" for rate in (0.5, 1.0)
]
TABLES = {
    "nodes": (
        ["gcn", "dgsln", "dgsln-fast", "dgsln --preset as-printed"],
        [f"--dataset {name} --seeds 5" for name in ("Cora", "CiteSeer", "PubMed")],
    ),
    "graphs": (
        ["gcn", "dgsln-h", "dgsln-h-fast", "dgsln-g", "dgsln", "sagpool-h", "hgp-sl"],
        ["--dataset PROTEINS"],
    ),
    "ablations": ([f"dgsln {x}".strip() for x in ABLATIONS], ["--dataset Cora --seeds 3"]),
    "graph-ablations": ([f"dgsln-h {x}".strip() for x in ABLATIONS], ["--dataset PROTEINS"]),
    "robustness": (["gcn", "dgsln"], [f"--dataset Cora --seeds 3 {x}" for x in NOISE]),
}
"""The rows and the columns of each table, as arguments of `gslk train`."""


def report(words: list[str], root: str, cache: Path) -> dict[str, Any]:
    path = cache / (re.sub(r"[^\w.=]+", "-", " ".join(words)) + ".json")
    if not path.exists():
        parser = argparse.ArgumentParser()
        train.configure(parser)
        result = train.evaluate(parser.parse_args([*words, "--root", root, "--quiet"]))
        with atomic_write(path) as file:
            file.write(json.dumps(result).encode())
    return json.loads(path.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--root", default="data")
    parser.add_argument("--cache", type=Path, default=Path("build/accuracy"))
    parser.add_argument("--rows", default="", help="a regular expression that picks rows")
    args, others = parser.parse_known_args()
    keep_freed_memory()
    rows, columns = TABLES[args.table]
    print("| | " + " | ".join(columns) + " |\n" + "| --- " * (len(columns) + 1) + "|")
    for row in filter(re.compile(args.rows).search, rows):
        cells = [report(f"{row} {x}".split() + others, args.root, args.cache) for x in columns]
        figures = (
            f"{x['test_mean']:.1f} ± {x['test_std']:.1f} ({x['val_mean']:.1f})" for x in cells
        )
        print(f"| `{row}` | " + " | ".join(figures) + " |", flush=True)


if __name__ == "__main__":
    main()
