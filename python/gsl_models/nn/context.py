"""What a graph learner can score in place of a node's own features."""

import torch
from torch import Tensor, nn

from ..data.features import is_sparse, matmul, to_csr, unit_norm, with_values
from .conv import gcn_norm
from .state import State


class Context(nn.Module):
    """Each node's leading principal components, averaged over its neighbourhood.

    Two nodes then score highly if their neighbourhoods are alike. It uses no labels. Until `fit`
    is called, the components are random directions.

    Args:
        in_channels: The width of the features.
        width: The number of components.
        hops: How many times they are multiplied by the normalised given graph.

    Examples:
        >>> import torch
        >>> from gsl_models.nn import Context, State
        >>> x, context = torch.randn(10, 8), Context(8, width=3, hops=2)
        >>> context.fit(x)
        >>> context(State.of(x, torch.randint(10, (2, 30)))).shape
        torch.Size([10, 3])
    """

    words: Tensor
    rarity: Tensor
    """The inverse document frequency of each word."""
    basis: Tensor
    centre: Tensor

    def __init__(self, in_channels: int, width: int, hops: int) -> None:
        super().__init__()
        self.width, self.hops = min(width, in_channels), hops
        self.register_buffer("words", torch.tensor(False))
        self.register_buffer("rarity", torch.ones(in_channels))
        self.register_buffer("basis", torch.randn(in_channels, self.width))
        self.register_buffer("centre", torch.zeros(self.width))

    def _tf_idf(self, x: Tensor) -> Tensor:
        if not self.words:
            return x
        x = to_csr(x)
        return unit_norm(with_values(x, x.values() * self.rarity[x.col_indices()]), 2)

    @torch.no_grad()
    def fit(self, x: Tensor, words: bool = False) -> None:
        """Finds the components of `x`, `[nodes, in_channels]`; of its TF-IDF form, if `words`."""
        if self.words.fill_(words):
            x = to_csr(x)
            counts = torch.bincount(x.col_indices()[x.values() != 0], minlength=x.shape[1])
            self.rarity.copy_(torch.log1p(x.shape[0] / (1 + counts)))
        x = self._tf_idf(x)
        rank = min(self.width, x.shape[0])
        components = torch.svd_lowrank(x.to_sparse() if is_sparse(x) else x, rank, niter=3)[2]
        self.basis.zero_()[:, :rank] = components
        self.centre.copy_(matmul(x, self.basis).mean(0))

    def forward(self, state: State) -> Tensor:
        """`[nodes, width]`. It has no parameters, so a state's layout keeps it between epochs."""
        return state.layout.cached(self, lambda: self._compute(state), state.x, state.graph)

    def _compute(self, state: State) -> Tensor:
        context = matmul(self._tf_idf(state.x), self.basis) - self.centre
        graph = gcn_norm(state.graph, state.layout)
        for _ in range(self.hops):
            context = graph @ context
        return context

    def extra_repr(self) -> str:
        return f"{len(self.basis)}, {self.width}, hops={self.hops}"
