"""DGSLN with the cosine score on Fashion-MNIST's PCA, with `recall` and without.

python bench/recall_training.py accuracy --recall 0.95
python bench/recall_training.py memory --recall 0.95
"""

import argparse
from statistics import mean, median

import torch
from torch_geometric.data import Data

from gsl_models import fit
from gsl_models.data.splits import random_split
from gsl_models.memory import process_peak_mb
from inputs import fashion, real_rows, shifted_images

SETTINGS = {"score": "cosine", "k": 10, "hidden": 32, "scaling": "none"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["accuracy", "memory"])
    parser.add_argument("--recall", type=float, default=1.0)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    x, y, epochs, seeds = real_rows("pca"), fashion("labels", 8).long(), 40, arguments.seeds
    if arguments.table == "memory":
        (x, y), epochs, seeds = shifted_images(400_000), 4, 1
    real_rows.cache_clear()
    results = []
    for seed in range(seeds):
        split = random_split(y, len(y) // 10, len(y) * 8 // 10, seed)
        options = {"epochs": epochs, "lr": 0.03, "recall": arguments.recall, "split": split}
        result = fit("dgsln", Data(x, y=y), seed, "cpu", **SETTINGS, **options)
        results.append((result.test_score, median(epoch["seconds"] for epoch in result.history)))
    accuracy, seconds = map(mean, zip(*results, strict=True))
    peak = process_peak_mb()
    print(f"{len(x):,} nodes: {accuracy:.2%}, {seconds:.2f} s an epoch, peak {peak:.0f} MB")
