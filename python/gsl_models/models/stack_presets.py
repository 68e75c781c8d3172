"""The presets of DGSLN and of its baselines."""

from typing import Any

from .settings import Settings

Presets = dict[str, dict[str, Any]]

GRAPH_TASK = {
    "hidden": 128,
    "layers": 3,
    "lr": 5e-4,
    "weight_decay": 1e-4,
    "epochs": 1000,
    "patience": 50,
    "monitor": "loss",
}
"""The DGSLN paper's settings for graph classification."""

POOLING: Presets = {"graph": GRAPH_TASK, "proteins": {"lr": 3e-3, "patience": 20}}
"""For SAGPool and HGP-SL, which are not tuned. PROTEINS' were chosen for speed."""

_NODE = {"hidden": 32, "dropout": 0.7, "lr": 0.02}
_GRAPH = {
    "hidden": 32,
    "dropout": 0.2,
    "lr": 5e-3,
    "epochs": 80,
    "patience": 15,
    "norm": "batch",
    "residual": True,
    "readout": "sum",
}
_CONTEXT = {
    "context": 64,
    "score": "cosine",
    "scale": 2.0,
    "k": 16,
    "symmetric": True,
    "gate": 1.5,
    "fixed_graph": True,
    "agreement": 1.0,
}

GCN_START: Presets = {"node": _NODE, "graph": _GRAPH}
DGSLN_START: Presets = {"node": _NODE | _CONTEXT, "graph": _GRAPH | {"ratio": 0.8}}
"""Where the searches of `bench/reproduce.py` start."""

_ANNEALED = {"anneal": True, "lr": 0.01, "epochs": 60, "patience": 60, "monitor": "score"}
GCN_WINNERS: Presets = {
    "cora/node": {"lr": 0.05, "weight_decay": 1e-3},
    "citeseer/node": {"dropout": 0.8, "hidden": 64},
    "pubmed/node": {"hidden": 16},
    "proteins/graph": {"hidden": 64},
    "dd/graph": {"layers": 2},
    "nci1/graph": {**_ANNEALED, "layers": 5, "hidden": 64},
}
DGSLN_WINNERS: Presets = {
    "cora/node": {"gate": 0.4, "hops": 5, "dropout": 0.8, "hidden": 64},
    "citeseer/node": {"k": 8, "context": 32, "weight_decay": 1e-3, "fusion": "feature"},
    "pubmed/node": {
        "k": 8,
        "context": 32,
        "agreement": 2.0,
        "sharpness": 2.5,
        "score": "weighted-cosine",
    },
    "proteins/graph": {"lr": 2e-3, "patience": 25},
    "dd/graph": {"fixed_graph": True},
    "nci1/graph": {
        **_ANNEALED,
        "layers": 5,
        "hidden": 64,
        "ratio": 1.0,
        "fixed_graph": True,
        "score": "cosine",
        "gate": 0.02,
    },
}
"""What each of those searches changed."""


def searched(defaults: Settings, levels: Presets, start: Presets, winners: Presets) -> Presets:
    """Each data set's preset, "tuned" for other data, and "paper", which undoes either.

    `levels` holds what a node task and a graph task change in `defaults`.
    """
    presets = dict(levels)
    for key, changes in winners.items():
        presets[key] = start[key.partition("/")[2]] | changes
    for level, values in start.items():
        own = [values, *(won for key, won in winners.items() if key.endswith(level))]
        undone = {name: getattr(defaults, name) for changes in own for name in changes}
        presets[f"paper/{level}"] = undone | levels.get(level, {})
        presets[f"tuned/{level}"] = presets[f"paper/{level}"] | values
    return presets
