"""Gated fusion of a learned graph with the one before it (Eq. 9)."""

from math import log

import torch
from torch import Tensor, nn

import gsl_kernels as gk

from ..data.features import matmul
from .choices import one_of

FUSIONS = ("scalar", "feature", "node", "average", "learned")


class Fusion(nn.Module):
    """`diag(w_s)·S + diag(w_a)·A`, with positive gates that start at `start` and 1.

    "scalar" learns one pair of gates, "node" a pair for each of `num_nodes` nodes, and "feature"
    computes them from each node's features. "average" and "learned" (S alone) learn nothing.
    """

    def __init__(
        self, kind: str, channels: int, start: float = 0.2, num_nodes: int | None = None
    ) -> None:
        super().__init__()
        if kind == "node" and num_nodes is None:
            raise ValueError("fusion='node' fits one graph only, and needs its num_nodes")
        if not start > 0:
            raise ValueError(f"gate must be positive, got {start}")
        self.kind, self.start = one_of("fusion", kind, FUSIONS), start
        if kind not in ("average", "learned"):
            pairs = num_nodes if num_nodes and kind == "node" else 1
            self.bias = nn.Parameter(torch.zeros(pairs, 2))
        if kind == "feature":
            self.weight = nn.Parameter(torch.zeros(channels, 2))

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """w_s and w_a, each with one entry or one for each node."""
        if self.kind == "node" and x.shape[0] != len(self.bias):
            raise ValueError(
                f"fusion='node' has gates for {len(self.bias)} nodes, got {x.shape[0]}"
            )
        raw = matmul(x, self.weight) + self.bias if self.kind == "feature" else self.bias
        learned, given = (nn.functional.softplus(raw) / log(2)).unbind(1)  # 1 where raw is 0
        return learned * self.start, given

    def forward(self, learned: gk.Graph, given: gk.Graph, x: Tensor) -> gk.Graph:
        """The fused graph. `x` is `[nodes, channels]`, for the gates that depend on a node."""
        if self.kind == "learned":
            return learned
        if self.kind == "average":
            return (learned + given).scale(0.5)
        learned_gate, given_gate = self.gates(x)
        return learned.scale(learned_gate) + given.scale(given_gate)

    def extra_repr(self) -> str:
        return self.kind
