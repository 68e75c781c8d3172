"""`SparseTopKAttention` in place of `scaled_dot_product_attention`, and the sampled mode."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_models.memory import peak_extra_mb
from ops.oracle import SCORES, make_score


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 6)],
        [(2, 3, 5, 4), (1, 3, 7, 4), (2, 1, 7, 6)],
        [(5, 4), (2, 7, 4), (3, 1, 7, 6)],
    ],
)
def test_arguments_and_broadcasting_are_those_of_torch(shapes):
    inputs = *map(torch.randn, shapes), torch.randn(5, 7), 0.0, False
    want = scaled_dot_product_attention(*inputs, scale=0.3)
    assert_close(gk.SparseTopKAttention(7)(*inputs, scale=0.3), want)


def test_dropout_drops_kept_weights_and_rescales():
    x, identity = torch.randn(200, 4), torch.eye(200)
    full = gk.topk_attention(x, x, identity, 10)
    dropped = gk.topk_attention(x, x, identity, 10, dropout_p=0.25)
    assert_close(dropped, full * (dropped != 0) / 0.75)
    assert abs(dropped.count_nonzero() / 2000 - 0.75) < 0.05
    assert not gk.topk_attention(x, x, identity, 10, dropout_p=1.0).any()


def test_rows_keep_their_order_in_topk_and_their_place_in_attention():
    x, rows, batch = torch.randn(9, 4), torch.tensor([7, 2, 5]), torch.arange(9) // 5
    values, indices = gk.topk(x, x, 3, batch=batch)
    assert_close(tuple(gk.topk(x, x, 3, batch=batch, rows=rows)), (values[rows], indices[rows]))
    chosen = torch.isin(torch.arange(9), rows)[:, None]
    assert_close(gk.topk_attention(x, x, x, 3, rows=rows), gk.topk_attention(x, x, x, 3) * chosen)


@pytest.mark.parametrize("name", SCORES)
def test_no_n_by_m_tensor(name):
    n = 12_000  # the scores would take 576 MB, and even a boolean matrix 144
    x, mask = torch.randn(n, 8, requires_grad=True), torch.rand(n).half().expand(n, n)
    attention = gk.SparseTopKAttention(8, make_score(name, 8))
    peak = peak_extra_mb(lambda: attention(x, x, x, mask).sum().backward())
    if peak is None:
        pytest.skip("needs Linux")
    assert peak < 100


EDGES = torch.tensor([[1, 2, 3, 0, 0, 5, 6], [0, 0, 1, 2, 2, 4, 4]])  # in-degrees 2 1 2 0 2 0 0


@pytest.mark.parametrize(
    ("sample", "batch", "want"),
    [
        (2, None, [3, 5]),
        (0.5, None, [1, 3, 5, 6]),
        (1.0, None, list(range(7))),
        (0, None, []),
        (1, [0, 0, 0, 0, 5, 5, 5], [3, 5]),
        (0.6, [0, 0, 0, 0, 5, 5, 5], [0, 1, 3, 5, 6]),
        (2, [0, 1, 1, 1, 1, 1, 1], [0, 3, 5]),
    ],
)
def test_lowest_degree_nodes(sample, batch, want):
    assert gk.lowest_degree_nodes(EDGES, 7, sample, batch and torch.tensor(batch)).tolist() == want


def test_a_fraction_that_is_whole_is_not_rounded_up():
    assert gk.lowest_degree_nodes(EDGES[:, :0], 100, 0.07).tolist() == list(range(7))
    assert gk.lowest_degree_nodes(EDGES[:, :0], 0, 0.5).tolist() == []
