"""Finite differences for every score and its parameters."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from ops.oracle import SCORES, make_score


@pytest.fixture
def ops(tile_ops):
    """No GPU target screens float64, so all of them would run the same kernels."""
    return tile_ops


def problem(name):
    query, key, value = (torch.randn(2, n, 3).double().requires_grad_() for n in (5, 7, 7))
    score = make_score(name, 3, torch.float64)
    return query, key, value, score


def parameters(ops, score):
    """gradcheck perturbs its inputs in place, so the score sees the change."""
    return () if isinstance(score, str) else tuple(ops.to(score).parameters())


@pytest.mark.parametrize("name", SCORES)
def test_gradcheck_of_attention(ops, name):
    query, key, value, score = problem(name)
    scale = torch.tensor([0.7, 1.3]).double().view(2, 1, 1).requires_grad_()
    mask = torch.randn(5, 7).double().requires_grad_()

    def attend(query, key, value, scale, mask, *_):
        options = {"scale": scale, "attn_mask": mask, "rows": torch.tensor([4, 0, 2])}
        return ops.attention(query, key, value, 4, score=score, is_causal=True, **options)

    inputs = (query, key, value, scale, mask, *parameters(ops, score))
    assert gradcheck(attend, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("name", SCORES)
def test_edge_scores_repeat_topk_and_its_gradients(ops, name):
    query, key, _, score = problem(name)
    options = {"scale": 0.5, "rows": torch.tensor([3, 0, 1])}
    top = ops.topk(query, key, 3, score, is_causal=True, **options)
    again = ops.edge_scores(query, key, top.indices, score, **options)
    assert_close(again, top.values)
    inputs, grad = (query, key, *parameters(ops, score)), torch.randn_like(again)
    assert_close(*(torch.autograd.grad(x, inputs, grad) for x in (again, top.values)))

    def rescore(query, key, *_):
        return ops.edge_scores(query, key, top.indices, score, **options)[top.mask]

    assert gradcheck(rescore, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("name", ["dot", "cosine", "Additive"])
def test_second_derivatives_of_inner_products(ops, name):
    *inputs, score = problem(name)

    def attend(*inputs):
        return ops.attention(*inputs, 3, score=score)

    assert gradgradcheck(attend, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("name", ["l2", "GATv2"])
def test_other_second_derivatives_raise(ops, name):
    query, key, _, score = problem(name)
    total = ops.topk(query, key, 3, score).values.sum()
    (grad,) = torch.autograd.grad(total, query, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (grad.square().sum() + query.sum()).backward()
