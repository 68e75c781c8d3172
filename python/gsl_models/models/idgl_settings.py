"""IDGL's settings."""

from dataclasses import dataclass
from typing import Literal

from .encoded import KNNSettings
from .settings import Shape, Unused, bounded, needs


@dataclass(frozen=True)
class IDGLSettings(KNNSettings):
    """The settings of `idgl` and `idgl-anchor`. Greek letters are the paper's symbols.

    Examples:
        >>> from gsl_models.models import IDGLSettings
        >>> IDGLSettings(epsilon=0.3, heads=1).iterations
        10
    """

    skip: float = bounded(0.8, 0, 1)
    """λ: the share of the initial graph."""
    update: float = bounded(0.1, 0, 1)
    """η: the share of an iteration's graph, against that of pass 0."""
    smoothness: float = bounded(0.2)
    """α: the weight of the loss on edges between nodes whose features differ."""
    barrier: float = bounded(0.0)
    """β: the weight of the loss on nodes of low degree, which keeps the graph connected."""
    frobenius: float = bounded(0.0)
    """γ: the weight of the loss on the squared edge weights, which keeps the graph thin."""
    epsilon: float = bounded(0.0, 0, 1)
    """ε: similarities above it become edges."""
    heads: int = bounded(4, 1)
    """m: the number of weighted cosines that are averaged."""
    tolerance: float = bounded(1e-3)
    """δ: iterations stop once the graph's relative squared change is no more than this."""
    iterations: int = bounded(10)
    """T: the most iterations after pass 0."""
    stopping: Literal["dynamic", "fixed"] = "dynamic"
    """Under "fixed", every forward pass runs `iterations` iterations."""
    iteration_dropout: float = bounded(0.5, 0, 1)
    """On the embedding of each iteration; `dropout` is for that of pass 0."""
    warmup: int = bounded(0)
    """The first epochs, which run pass 0 alone."""
    top_k: int | None = bounded(None, 1)
    """Keep each row's largest positive similarities, in place of those above `epsilon`."""
    anchors: int | float | None = bounded(None, 1e-9)
    """Score against this many random nodes of each graph (an int), or this fraction (a float)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.anchors, float) and self.anchors > 1:
            raise ValueError(f"anchors must be a count or a fraction up to 1, got {self.anchors}")

    def unused(self, shape: Shape) -> Unused:
        iterating = ("update", "stopping", "iteration_dropout", "warmup")
        return (
            super().unused(shape)
            | {"feature_dropout": None}  # for text too, it drops entries of the first graph
            | needs(shape.has_edges, "data with edges", "delete_edges", "add_edges")
            | needs(not shape.has_edges, "data with no edges", "k")
            | needs(self.top_k or not shape.has_edges, "top_k, or data with no edges", "recall")
            | needs(self.top_k is None, "top_k=None", "epsilon")
            | needs(self.iterations, "iterations=1 or more", *iterating)
            | needs(self.iterations and self.stopping == "dynamic", "a stopping rule", "tolerance")
        )
