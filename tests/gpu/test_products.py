"""The product route: a matrix product's tile as bounds, and the kernel that sifts it."""

from math import inf, nan

import pytest
import torch

from gpu import features
from gsl_kernels import reference
from gsl_kernels.backends.triton import products, tuning
from ops.gpu_targets import TARGETS, running
from ops.oracle import check_attention, check_same_as_reference, check_topk

ops = TARGETS[0]


@pytest.fixture
def sifting(monkeypatch):
    monkeypatch.setattr("gsl_kernels.backends.triton.route_of", lambda _: "products")
    with running("triton"):
        yield


@pytest.mark.usefixtures("sifting")
@pytest.mark.parametrize(("kind", "pair"), features.SCREENED[::3] + features.OVERFLOWING)
def test_the_result_is_exact(kind, pair):
    key = kind(150)
    check_topk(ops.topk(key[::15], key, 5, pair), key[::15], key, 5, pair)


@pytest.mark.usefixtures("sifting")
@pytest.mark.parametrize("pair", ["dot", "l2"])
def test_equal_keys_tie_however_the_product_rounds(monkeypatch, pair):
    def bmm(a, b, out):
        error = a.abs() @ b.abs() * a.shape[-1] * 2.0**-24
        out.copy_(a @ b + error * torch.linspace(-1, 1, b.shape[-1], device=a.device))

    monkeypatch.setattr(products.torch, "bmm", bmm)
    query, key = torch.randn(6, 40), torch.randn(1, 40).repeat(70, 1)
    assert (ops.topk(query, key, 3, pair).indices == torch.arange(3)).all()


def test_tf32_widens_the_bounds():
    exact = products._rounding(torch.float32, 64).relative
    torch.set_float32_matmul_precision("high")
    try:
        assert exact < 2.0**-15 < 2.0**-9 < products._rounding(torch.float32, 64).relative
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("sifting")
@pytest.mark.parametrize(("k", "dtype"), [(130, torch.float64), (600, torch.float16)])
def test_a_large_k_with_ties_padding_and_a_mask(k, dtype):
    query, key = (torch.randint(-2, 3, (n, 3)).to(dtype) for n in (4, 2 * k + 900))
    mask = torch.randint(3, (4, len(key))).to(dtype)
    mask[0, k // 2 :], mask[1, ::3], mask[2, 7] = -inf, -inf, nan
    check_same_as_reference(ops, query, key, k, attn_mask=mask, scale=0.5)


@pytest.mark.usefixtures("sifting")
@pytest.mark.parametrize("score", ["dot", "l2"])
def test_rows_that_are_not_finite(score):
    query, key = torch.randint(1, 9, (9, 5)).float(), torch.randint(1, 9, (90, 5)).float()
    key[[0, 30, 75, 89], 2] = torch.tensor([-inf, 2.0**70, nan, inf])
    query[[0, 7], 1] = torch.tensor([nan, inf])
    want = reference.score_matrix(query, key, score).float().argsort(descending=True, stable=True)
    assert torch.equal(ops.topk(query, key, 4, score).indices, want[:, :4])


@pytest.mark.parametrize("rows", [4, 12])
def test_heads_across_chunks(rows):
    """A chunk holds part of a head, or the two heads that share their keys."""
    shapes = (2, 2, 6, 3), (2, 1, 20, 3), (2, 2, 20, 2)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    changes = {"workspace": rows * 20 * 8, "sift": tuning.Tile(4, 32, 4, 4), "deep_features": 0}
    with running("triton", eager=True, **changes):
        check_attention(ops, *inputs, 3, tolerance=1e-4, attn_mask=torch.rand(2, 6, 20) < 0.8)
