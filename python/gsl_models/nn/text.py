"""The encoder in front of the text models."""

import torch
from torch import Tensor, nn

from ..data.features import dropout
from .state import Layout

SHRINK_AT = 0.7
"""The LSTM drops the finished documents from its batch when only this share is unfinished."""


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
        """E and H, each after dropout, with a row for each of the `[nodes]` token ids."""
        words = dropout(nn.functional.embedding(tokens, self.vectors), self.dropout, self.training)
        sizes, order = layout.sizes.sort(descending=True)
        chunks = _chunks(sizes.tolist())
        steps, widths = sizes.new_tensor(chunks).T
        widths = widths.repeat_interleave(steps)
        starts, column = widths.cumsum(0) - widths, order.argsort()[layout.graph_ids]
        from_start, states = layout.positions, []
        from_end = layout.sizes[layout.graph_ids] - 1 - from_start
        for lstm, step in zip(self.directions, (from_start, from_end), strict=True):
            states.append(_run_lstm(lstm, words, starts[step] + column, chunks))
        return words, dropout(torch.cat(states, 1), self.dropout, self.training)


def _chunks(sizes: list[int]) -> list[tuple[int, int]]:
    """Cuts time into chunks, each one call of the LSTM on the documents that have not ended.

    Returns `(steps, documents)` for each chunk. `sizes`, the documents' lengths, must descend.
    """
    chunks, start, width = [], 0, len(sizes)
    while width:
        rest = int(width * SHRINK_AT)
        if sizes[rest] > start:
            chunks.append((sizes[rest] - start, width))
        start, width = sizes[rest], rest
    return chunks


def _run_lstm(
    lstm: nn.Module, words: Tensor, slots: Tensor, chunks: list[tuple[int, int]]
) -> Tensor:
    """The LSTM's state at each word. `slots` are the words' rows in the flattened chunks."""
    lengths = [steps * width for steps, width in chunks]
    padded = words.new_zeros(sum(lengths), words.shape[1]).index_copy_(0, slots, words)
    states, memory = [], None
    for rows, (steps, width) in zip(padded.split(lengths), chunks, strict=True):
        memory = memory and tuple(part[:, :width].contiguous() for part in memory)
        state, memory = lstm(rows.view(steps, width, -1), memory)
        states.append(state.flatten(0, 1))
    return torch.cat(states)[slots]
