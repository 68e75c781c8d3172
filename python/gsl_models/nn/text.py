"""The encoder in front of the text models."""

import torch
from torch import Tensor, nn

from ..data.features import dropout
from .segments import positions
from .state import Layout

STILL_READING = 0.7
"""The LSTM's batch is narrowed once only this share of its documents has words left."""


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
        sizes, order = layout.sizes.sort(descending=True)
        stretches = _stretches(sizes.tolist())
        steps, widths = sizes.new_tensor(stretches).T
        widths = widths.repeat_interleave(steps)
        starts, column = widths.cumsum(0) - widths, order.argsort()[layout.graph_ids]
        ahead, states = positions(layout), []
        behind = layout.sizes[layout.graph_ids] - 1 - ahead
        for lstm, step in zip(self.directions, (ahead, behind), strict=True):
            states.append(_read(lstm, words, starts[step] + column, stretches))
        return words, dropout(torch.cat(states, 1), self.dropout, self.training)


def _stretches(sizes: list[int]) -> list[tuple[int, int]]:
    """`(steps, documents)` for each call of the LSTM, which drops the documents that have ended.

    `sizes` descends.
    """
    stretches, start, width = [], 0, len(sizes)
    while width:
        rest = int(width * STILL_READING)
        if sizes[rest] > start:
            stretches.append((sizes[rest] - start, width))
        start, width = sizes[rest], rest
    return stretches


def _read(
    lstm: nn.Module, words: Tensor, slots: Tensor, stretches: list[tuple[int, int]]
) -> Tensor:
    """The state at each word. `slots` are their rows in the stretches, laid end to end."""
    lengths = [steps * width for steps, width in stretches]
    padded = words.new_zeros(sum(lengths), words.shape[1]).index_copy_(0, slots, words)
    states, memory = [], None
    for rows, (steps, width) in zip(padded.split(lengths), stretches, strict=True):
        memory = memory and tuple(part[:, :width].contiguous() for part in memory)
        state, memory = lstm(rows.view(steps, width, -1), memory)
        states.append(state.flatten(0, 1))
    return torch.cat(states)[slots]
