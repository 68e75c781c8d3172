"""Kinds of features that test a screen. Each function gives `n` rows."""

import torch
from torch.nn.functional import normalize


def normal(n):
    return normalize(torch.randn(n, 200))


def words(n):
    """Sparse bags of words: many scores are exactly 0, or tie."""
    return normalize((torch.rand(n, 140) < 0.06).float())


def hidden_layer(n):
    return (torch.randn(n, 5) @ torch.randn(5, 16) + 1).relu()


def nearly_parallel(n):
    return normalize(1 + 0.02 * hidden_layer(n))


def common_offset(n):
    return 100 + torch.randn(n, 64)


def sorted_on_a_line(n):
    return torch.linspace(-1, 1, n)[:, None] * torch.ones(3) + 1e-4 * torch.randn(n, 3)


def periodic(n):
    """A row's neighbours are all a multiple of 64 rows away."""
    return torch.randn(64, 8)[torch.arange(n) % 64] + 0.1 * torch.randn(n, 8)


def heavy_tails(n):
    return torch.randn(n, 24) * (2 * torch.randn(n, 1)).exp()


def one_outlier(n):
    x = torch.randn(n, 32)
    x[0] *= 1e9
    return x


def few_distinct_rows(n):
    return torch.eye(3)[torch.randint(3, (n,))]


def two_far_clusters(n):
    return torch.randn(n, 16) + 1e4 * torch.randint(2, (n, 1))


def one_huge_column(n):
    return torch.cat([torch.full((n, 1), 1e12), 1e-9 * torch.randn(n, 7)], 1)


def tiny(n):
    return 1e-15 * torch.randn(n, 8)


def huge(n):
    return 1e15 * torch.randn(n, 8)


SCREENED = [
    *[(kind, "dot") for kind in (normal, words, nearly_parallel, common_offset, heavy_tails)],
    *[(kind, "l2") for kind in (hidden_layer, common_offset, periodic, one_outlier)],
]
"""With the score for which the screen must leave few candidates."""

OVERFLOWING = [
    (few_distinct_rows, "dot"),
    (two_far_clusters, "l2"),
    (huge, "l2"),
    (one_huge_column, "dot"),
]
"""With the score for which it cannot."""

KINDS = list(dict.fromkeys([kind for kind, _ in SCREENED + OVERFLOWING] + [sorted_on_a_line, tiny]))
