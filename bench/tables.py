"""The figures of docs/own-data.md: `python bench/tables.py accuracy`, `large` or `reading`."""

import argparse
import csv
import logging
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale
from sklearn.semi_supervised import LabelSpreading

TABLES = {
    "Wine": datasets.load_wine,
    "Cancer": datasets.load_breast_cancer,
    "Digits": datasets.load_digits,
}


def export(path: Path, x: np.ndarray, y: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Writes a CSV with a stratified `share` of the labels. Returns them, with -1 for blank."""
    shown = np.full(len(y), -1)
    kept = train_test_split(np.arange(len(y)), train_size=share, stratify=y, random_state=seed)[0]
    shown[kept] = y[kept]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", *(f"f{j}" for j in range(x.shape[1])), "label"])
        for i, (row, label) in enumerate(zip(x.tolist(), shown, strict=True)):
            writer.writerow([f"{i:06d}", *row, "" if label < 0 else label])
    return shown


def logistic(x: np.ndarray, shown: np.ndarray) -> np.ndarray:
    x, known = scale(x), shown >= 0
    return LogisticRegression(max_iter=1000).fit(x[known], shown[known]).predict(x)


def accuracy(folder: Path, args: argparse.Namespace) -> None:
    """On the rows whose labels were blank. The peers get all the labels that `fit_table` gets."""
    from gsl_models import fit_table

    logging.getLogger("gsl_models.tables").setLevel(logging.ERROR)
    scores: dict[str, dict[str, list[float]]] = {}
    for name, loader in TABLES.items():
        x, y = loader(return_X_y=True)
        for seed in range(args.seeds):
            shown = export(folder / "table.csv", x, y, 0.1, seed)
            predicted = {}
            for method, settings in (("`gslk fit`", {}), ("The same with no graph", {"steps": 0})):
                result = fit_table(folder / "table.csv", "label", seed=seed, **settings)
                predicted[method] = np.array(result.predictions().labels, dtype=int)
            predicted["Logistic regression, z-scores"] = logistic(x, shown)
            for form, features in (("z-scores", scale(x)), ("raw", x)):
                spreading = LabelSpreading("knn", n_neighbors=10, alpha=0.8, max_iter=100)
                predicted[f"Label spreading, {form}"] = spreading.fit(features, shown).transduction_
            for method, labels in predicted.items():
                score = 100 * (labels == y)[shown < 0].mean()
                scores.setdefault(method, {}).setdefault(name, []).append(score)
    print("| | " + " | ".join(TABLES) + " | Mean |\n" + "| --- " * (len(TABLES) + 2) + "|")
    for method, runs in scores.items():
        cells = [f"{np.mean(values):.1f} ± {np.std(values):.1f}" for values in runs.values()]
        print(f"| {method} | {' | '.join(cells)} | {np.mean(list(runs.values())):.1f} |")


def large(folder: Path, args: argparse.Namespace) -> None:
    """The whole command in a process of its own, from its start to the last picture."""
    x, y = datasets.make_classification(
        args.rows or 50_000, 50, n_informative=10, n_redundant=10, n_classes=5, random_state=0
    )
    shown, out = export(folder / "table.csv", x, y, 0.02, 0), args.out or folder / "out"
    command = ["fit", folder / "table.csv", "--label", "label", "--id", "id", "--out", out]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "gsl_models", *command], check=True)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024  # kB on Linux
    with (out / "predictions.csv").open(newline="") as file:
        predicted = np.array([int(row["prediction"]) for row in csv.DictReader(file)])
    ours, plain = ((labels == y)[shown < 0].mean() for labels in (predicted, logistic(x, shown)))
    print(f"{len(x):,} x 50: {seconds:.0f} s, peak {peak:.0f} MB")
    print(f"accuracy on the blank rows {ours:.1%}; logistic regression {plain:.1%}")


def sample_tables(rows: int) -> Iterator[tuple[str, pd.DataFrame]]:
    random = np.random.default_rng(0)
    numbers = pd.DataFrame(random.normal(size=(rows, 50))).add_prefix("f")
    yield "Numbers of 17 digits", numbers
    yield "Numbers of 4 decimals", numbers.round(4)
    mixed = numbers.round(2).mask(random.random(numbers.shape) < 0.01)
    for name in mixed.columns[:10]:
        mixed[name] = random.integers(0, 1000, rows)
    for name in mixed.columns[10:19]:
        mixed[name] = random.choice(["north", "south", "east, upper", "west"], rows)
    mixed["f19"] = np.datetime64("2020-01-01") + random.integers(0, 1500, rows)
    yield "40 of numbers with gaps, 9 of categories, 1 of dates", mixed


def reading(folder: Path, args: argparse.Namespace) -> None:
    """CPU seconds from the file to typed columns, and on to features: the least of three runs."""
    from gsl_models.tables.columns import encode, read_column
    from gsl_models.tables.reading import read_table

    logging.getLogger("gsl_models.tables").setLevel(logging.ERROR)
    path = folder / "table.csv"
    print("| Columns | `pandas.read_csv` | Read | Read and encoded |\n" + "| --- " * 4 + "|")
    for name, frame in sample_tables(args.rows or 500_000):
        frame.to_csv(path, index=False)
        runs = []
        for _ in range(3):
            start = time.process_time()
            pd.read_csv(path)
            middle = time.process_time()
            table = read_table(path, ["f0"])
            features = [read_column(table, column)[0] for column in table.columns]
            read = time.process_time()
            encode(table, features)
            runs.append((middle - start, read - middle, time.process_time() - middle))
            del table
        theirs, *ours = np.min(runs, 0)
        cells = " | ".join(f"{seconds:.1f} s ({seconds / theirs:.1f}×)" for seconds in ours)
        print(f"| {name} | {theirs:.1f} s | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=("accuracy", "large", "reading"))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--rows", type=int, help="by default 50,000 for large, 500,000 for reading")
    parser.add_argument("--out", type=Path, help="keep the large run's outputs here")
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        figures = {"accuracy": accuracy, "large": large, "reading": reading}
        figures[args.figure](Path(folder), args)


if __name__ == "__main__":
    main()
