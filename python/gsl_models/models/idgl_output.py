"""The result of IDGL's forward pass, in which each graph of a batch ends at its own iteration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

import gsl_kernels as gk

from ..nn.similarity import Similarity
from .base import Output
from .idgl_passes import TINY, Pass
from .idgl_settings import IDGLSettings


@dataclass(kw_only=True, repr=False, eq=False)
class IDGLOutput(Output):
    """`logits`, `embedding` and `graph` are those of each graph's last iteration."""

    passes: Tensor
    """`[passes, examples, outputs]`: the logits of pass 0 and of each iteration. A graph that
    has stopped repeats its last."""
    shares: Tensor
    """`[passes, graphs]`: the weight of each pass in the loss."""
    iterations: Tensor
    """`[graphs]`: how many followed pass 0."""
    changes: Tensor
    """`[passes, graphs]`: what the stopping rule compares with `tolerance`, or NaN where it was
    not needed."""
    make_graph: Callable[[], gk.Graph | None]

    def __post_init__(self) -> None:
        del self.graph  # so that the property below makes it, if it is ever wanted

    @cached_property  # type: ignore[misc]
    def graph(self) -> gk.Graph | None:  # type: ignore[override]
        return self.make_graph()


def collect(
    passes: Sequence[Pass],
    logits: Tensor,
    penalties: Tensor,
    initials: tuple[gk.Graph, gk.Graph],
    learn: Similarity,
    s: IDGLSettings,
) -> IDGLOutput:
    """The output, from all passes' logits and regularisers, and L₀ before and after dropout."""
    active = torch.stack([step.running for step in passes])
    counts = active[1:].sum(0)
    shares = active.to(logits.dtype) / counts.clamp_min(1)
    shares[0] = 1
    last, embedding = counts[learn.layout.graph_ids], passes[-1].embedding
    if not active.all():
        latest = torch.arange(len(active), device=logits.device)[:, None].minimum(counts)
        logits = logits.take_along_dim(latest[..., None], 0)
        embeddings = torch.stack([step.embedding for step in passes])
        embedding = embeddings.take_along_dim(last[None, :, None], 0)[0]

    def learned(t: int, share: Tensor | float) -> gk.Graph:
        factor = share * (1 - s.skip) / passes[t].degree.clamp_min(TINY)
        return learn.between_nodes(passes[t].used.scale(factor))

    def make_graph() -> gk.Graph:
        graph = initials[1].scale(s.skip) + learned(0, 1)
        if len(passes) == 1:
            return graph
        graph = graph.scale(1 - s.update) + initials[0].scale(s.update * s.skip)
        for t in counts.unique().tolist():
            graph = graph + learned(t, (last == t).to(embedding.dtype) * s.update)
        return graph

    unknown = torch.full_like(shares[0], torch.nan)
    return IDGLOutput(
        logits[-1],
        (shares * penalties).sum(0).mean(),
        embedding=embedding,
        passes=logits,
        shares=shares,
        iterations=counts,
        changes=torch.stack([unknown if step.change is None else step.change for step in passes]),
        make_graph=make_graph,
    )
