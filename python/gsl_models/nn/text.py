"""The encoder in front of the text models."""

import torch
from torch import Tensor, nn

from ..features import dropout
from .segments import positions
from .state import Layout


class TextEncoder(nn.Module):
    """Frozen word vectors E, and the states H of a bidirectional LSTM over each document."""

    vectors: Tensor

    def __init__(self, vectors: Tensor, hidden: int, dropout: float) -> None:
        super().__init__()
        if hidden % 2:
            raise ValueError(f"hidden must be even for text: half goes each way, got {hidden}")
        self.register_buffer("vectors", vectors.float(), persistent=False)
        # Two one-way LSTMs on rows padded at the end: packed sequences miss torch's fused CPU
        # kernel, and their backward pass is quadratic in the length.
        self.directions = nn.ModuleList(nn.LSTM(vectors.shape[1], hidden // 2) for _ in range(2))
        self.dropout = dropout

    def forward(self, tokens: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """E and H, each after dropout, with a row for each token."""
        words = dropout(nn.functional.embedding(tokens, self.vectors), self.dropout, self.training)
        ids, count, longest = layout.graph_ids, layout.num_graphs, int(layout.sizes.max())
        ahead, states = positions(layout), []
        for lstm, step in zip(self.directions, (ahead, layout.sizes[ids] - 1 - ahead), strict=True):
            slots = step * count + ids
            padded = words.new_zeros(longest * count, words.shape[1]).index_copy_(0, slots, words)
            states.append(lstm(padded.view(longest, count, -1))[0].flatten(0, 1)[slots])
        return words, dropout(torch.cat(states, 1), self.dropout, self.training)
