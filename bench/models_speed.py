"""Epoch times of DGSLN beside its baselines: `python bench/models_speed.py PROTEINS --root data`.

An epoch is training plus validation. The models take turns, so that drift hits them alike.
"""

import argparse
from statistics import median

import torch
from torch import Tensor

import gsl_kernels as gk
from gsl_models import GraphLearner
from gsl_models.data import Benchmark, load_dataset
from gsl_models.memory import keep_freed_memory
from gsl_models.models import find_model
from gsl_models.nn import Layout
from gsl_models.presets import with_dataset
from gsl_models.training import Trainer
from gsl_models.training.fitting import make_trainer

GRAPH_MODELS = ["dgsln-h", "dgsln-h-fast", "gcn", "sagpool-h"]
NODE_MODELS = ["dgsln", "dgsln-fast", "gcn"]


class DenseSparsemax(GraphLearner):
    """The usual way: each graph's whole score matrix, unpadded, through entmax's sparsemax."""

    def learn(self, x: Tensor, layout: Layout) -> gk.Graph:
        from entmax import sparsemax

        score, sizes, edges, weights = self.score, layout.sizes.tolist(), [], []
        assert isinstance(score, gk.scores.Additive) and self.sample is None
        us, vs = ((x @ w).split(sizes) for w in (score.query_weight, score.key_weight))
        for u, v, first in zip(us, vs, layout.ptr.tolist(), strict=False):
            matrix = sparsemax(torch.nn.functional.leaky_relu(u[:, None] + v, score.slope), 1)
            row, col = matrix.nonzero(as_tuple=True)
            edges.append(torch.stack((col, row)) + first)
            weights.append(matrix[row, col])
        return gk.Graph.from_edge_index(torch.cat(edges, 1), torch.cat(weights), len(x))


def contender(label: str, benchmark: Benchmark, **options: object) -> Trainer:
    """`label` is a model's name, or NAME:SPARSIFIER, where "entmax" is `DenseSparsemax`."""
    name, _, sparsifier = label.partition(":")
    if sparsifier not in ("", "entmax"):
        options["sparsifier"] = sparsifier
    paper = "" if name.startswith(("sagpool", "hgp-sl")) else "paper"  # the same widths for all
    options["preset"] = with_dataset(find_model(name), benchmark.name, paper)
    torch.manual_seed(0)
    trainer = make_trainer(name, benchmark.data, **options)
    for module in trainer.model.modules():
        if sparsifier == "entmax" and isinstance(module, GraphLearner):
            module.__class__ = DenseSparsemax
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument(
        "models", nargs="*", help="NAME or NAME:SPARSIFIER; ratios are to the first"
    )
    parser.add_argument("--root", default="data")
    parser.add_argument("--epochs", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    keep_freed_memory()  # as gslk does
    benchmark = load_dataset(args.dataset, args.root)
    split = benchmark.split_of(0)
    labels = args.models or (GRAPH_MODELS if benchmark.folds else NODE_MODELS)
    trainers = [contender(x, benchmark, device=args.device, split=split) for x in labels]
    for _ in range(args.epochs):
        for trainer in trainers:
            trainer.run_epoch()
    times = [median(record["seconds"] for record in trainer.history) for trainer in trainers]
    print(f"{benchmark.name}, {args.device}, {torch.get_num_threads()} threads")
    for label, seconds in zip(labels, times, strict=True):
        print(f"{label:<20} {1000 * seconds:9.1f} ms {seconds / times[0]:6.2f}x")


if __name__ == "__main__":
    main()
