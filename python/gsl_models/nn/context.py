"""A view of each node for a graph learner to score: its features, blended with its neighbours'."""

import torch
from torch import Tensor, nn

from ..data.features import is_sparse, matmul, to_csr, unit_norm, with_values
from .conv import gcn_norm
from .state import State


class Context(nn.Module):
    """The leading `width` components of the features, centred, then carried `hops` steps over
    the given graph. If `fit` is told that rows are bags of `words`, they are weighted by TF-IDF.

    It uses no labels. Until `fit` is called, the components are random directions.
    """

    words: Tensor
    rarity: Tensor
    basis: Tensor
    centre: Tensor

    def __init__(self, in_channels: int, width: int, hops: int) -> None:
        super().__init__()
        self.width, self.hops = min(width, in_channels), hops
        self.register_buffer("words", torch.tensor(False))
        self.register_buffer("rarity", torch.ones(in_channels))
        self.register_buffer("basis", torch.randn(in_channels, self.width))
        self.register_buffer("centre", torch.zeros(self.width))

    def _weighted(self, x: Tensor) -> Tensor:
        if not self.words:
            return x
        x = to_csr(x)
        return unit_norm(with_values(x, x.values() * self.rarity[x.col_indices()]), 2)

    @torch.no_grad()
    def fit(self, x: Tensor, words: bool = False) -> None:
        if self.words.fill_(words):
            x = to_csr(x)
            counts = torch.bincount(x.col_indices()[x.values() != 0], minlength=x.shape[1])
            self.rarity.copy_(torch.log1p(x.shape[0] / (1 + counts)))
        x = self._weighted(x)
        rank = min(self.width, x.shape[0])
        components = torch.svd_lowrank(x.to_sparse() if is_sparse(x) else x, rank, niter=3)[2]
        self.basis.zero_()[:, :rank] = components
        self.centre.copy_(matmul(x, self.basis).mean(0))

    def forward(self, state: State) -> Tensor:
        view = matmul(self._weighted(state.x), self.basis) - self.centre
        graph = gcn_norm(state.graph, state.layout)
        for _ in range(self.hops):
            view = graph @ view
        return view

    def extra_repr(self) -> str:
        return f"{len(self.basis)}, {self.width}, hops={self.hops}"
