"""DGSLN_n on a made-up graph of CoraFull's size: `python bench/models_memory.py cosine`.

The peak is that of the whole process, with the features held dense as PyG's loader holds them.
"""

import argparse
from statistics import median

import torch
from torch_geometric.data import Data

from gsl_models import fit
from gsl_models.cli.options import add_training_options, chosen_settings
from gsl_models.memory import process_peak_mb

NODES, FEATURES, CLASSES, LINKS, WORDS = 19_793, 8_710, 70, 63_421, 57


def like_cora_full() -> Data:
    x = torch.zeros(NODES, FEATURES).scatter_(1, torch.randint(FEATURES, (NODES, WORDS)), 1.0)
    links = torch.randint(NODES, (2, LINKS))
    return Data(x, torch.cat((links, links.flip(0)), 1), y=torch.randint(CLASSES, (NODES,)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("score")
    add_training_options(parser)
    args = parser.parse_args()
    torch.manual_seed(0)
    settings = {"score": args.score, "epochs": 5, **chosen_settings(args)}
    result = fit("dgsln", like_cora_full(), device=args.device, **settings)
    seconds = median(record["seconds"] for record in result.history)
    print(f"{args.score}: {1000 * seconds:.0f} ms an epoch, peak {process_peak_mb():.0f} MB")


if __name__ == "__main__":
    main()
