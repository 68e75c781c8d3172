"""The figures of docs/own-data.md: `python bench/tables.py accuracy` or `... large`."""

import argparse
import csv
import logging
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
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
        args.rows, 50, n_informative=10, n_redundant=10, n_classes=5, random_state=0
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
    print(f"{args.rows:,} x 50: {seconds:.0f} s, peak {peak:.0f} MB")
    print(f"accuracy on the blank rows {ours:.1%}; logistic regression {plain:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=("accuracy", "large"))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--out", type=Path, help="keep the large run's outputs here")
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        {"accuracy": accuracy, "large": large}[args.figure](Path(folder), args)


if __name__ == "__main__":
    main()
