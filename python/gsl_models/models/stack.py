"""The parts that DGSLN and its baselines share, so that they differ only in their layers."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import nn

from ..settings import Settings, bounded
from .base import Shape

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

SHARED_PRESETS: dict[str, dict[str, Any]] = {
    "graph": GRAPH_TASK,
    "cora": {"dropout": 0.8, "epochs": 300},
    "proteins": {"lr": 3e-3, "patience": 20},
}
"""Given to DGSLN and its baselines alike. Cora's were chosen on validation, PROTEINS' for speed."""


@dataclass(frozen=True)
class StackSettings(Settings):
    layers: int = bounded(2, 1)


@dataclass(frozen=True)
class PoolSettings(StackSettings):
    ratio: float = bounded(0.5, 1e-9, 1)
    """The fraction of each graph's nodes that a pooling layer keeps."""


def layer_widths(shape: Shape, settings: StackSettings) -> list[tuple[int, int]]:
    """A node task's last convolution gives the logits; a graph task's feeds the readout."""
    last = shape.outputs if shape.level == "node" else settings.hidden
    return list(pairwise([shape.features, *[settings.hidden] * (settings.layers - 1), last]))


def head(in_channels: int, shape: Shape, settings: Settings) -> nn.Module:
    """The classifier after a readout: 256, 128 and 64 wide at the paper's width."""
    wide, narrow = settings.hidden, max(settings.hidden // 2, 1)
    return nn.Sequential(
        *(nn.Linear(in_channels, wide), nn.ReLU(), nn.Dropout(settings.dropout)),
        *(nn.Linear(wide, narrow), nn.ReLU(), nn.Linear(narrow, shape.outputs)),
    )
