"""Top-k and attention over rows that are sharded across the ranks of `torch.distributed`.

Rank r holds the r-th run of consecutive rows, of any length. Every rank makes the same calls in
the same order, and runs the backward pass if any does.
"""

from .sharded import aggregate, topk, topk_attention

__all__ = ["aggregate", "topk", "topk_attention"]
