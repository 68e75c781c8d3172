"""Small inputs that break similar libraries, each with its right answer."""

from math import inf, nan

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from ops.oracle import (
    DTYPES,
    SCORES,
    check_attention,
    check_same_as_reference,
    check_topk,
    make_score,
)

NORMALIZE = pytest.mark.parametrize("normalize", ["softmax", "sparsemax"])


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("name", SCORES)
def test_identical_points_take_the_lowest_other_indices(ops, name):
    x = torch.randn(1, 19).repeat(12, 1)
    top = ops.topk(x, x, 3, make_score(name, 19), exclude_self=True)
    assert top.indices.tolist() == [[j for j in range(4) if j != i][:3] for i in range(12)]


@pytest.mark.parametrize("k", [1, 3, 150, 400])
def test_any_k(ops, k):
    query, key = torch.randn(9, 7), torch.randn(400, 7)
    check_topk(ops.topk(query, key, k), query, key, k)


@pytest.mark.parametrize("causal", [False, True])
def test_k_above_the_number_of_keys_is_full_attention(ops, causal):
    query, key, value = torch.randn(2, 4, 9, 8), torch.randn(2, 2, 13, 8), torch.randn(2, 2, 13, 5)
    options = {"is_causal": causal, "enable_gqa": True}
    want = scaled_dot_product_attention(query, key, value, **options)
    assert_close(ops.attention(query, key, value, 10**12, **options), want)


@pytest.mark.parametrize("name", ["l2", "Additive"])
def test_graphs_of_1_0_5_and_300_nodes(ops, name):
    batch = torch.repeat_interleave(torch.tensor([1, 0, 5, 300]))
    x, score = torch.randn(306, 4), make_score(name, 4)
    top = ops.topk(x, x, 8, score, batch=batch)
    check_topk(top, x, x, 8, score, batch=batch)
    assert top.mask.sum(1).tolist() == [1] + [5] * 5 + [8] * 300
    by_ptr = ops.topk(x, x, 8, score, ptr=torch.tensor([0, 1, 1, 6, 306]))
    assert torch.equal(by_ptr.indices, top.indices)


@NORMALIZE
def test_a_graph_with_queries_and_no_keys(ops, normalize):
    query, key, value = leaves((6, 3), (4, 3), (4, 2), dtype=torch.float64)
    graphs = {"batch": torch.tensor([0, 0, 1, 1, 2, 2]), "key_batch": torch.tensor([0, 0, 2, 2])}
    out, grad, *_ = check_attention(ops, query, key, value, 2, normalize=normalize, **graphs)
    assert not out[2:4].any() and not grad[2:4].any()


@pytest.mark.parametrize("shape", [(0, 5, 3, 2), (5, 0, 3, 2), (5, 5, 0, 2), (5, 5, 3, 0)])
@pytest.mark.parametrize("score", ["dot", "cosine", "l2"])
def test_sizes_of_zero(ops, shape, score):
    n, m, d, d_v = shape
    query, key, value = leaves((n, d), (m, d), (m, d_v))
    check_same_as_reference(ops, query.detach(), key.detach(), 2, score=score) if d == 0 else None
    out = ops.attention(query, key, value, 2, score=score)
    out.sum().backward()
    assert out.shape == (n, d_v) and out.isfinite().all() and (m > 0 or not out.any())
    assert all(x.grad.shape == x.shape and x.grad.isfinite().all() for x in (query, key, value))


@NORMALIZE
@pytest.mark.parametrize("low", [-50.0, -1e30])
def test_graphs_whose_scores_are_far_apart(ops, low, normalize):
    key = torch.tensor([50, 50.5, 49, low, low * 1.01])[:, None]
    batch, ones = torch.tensor([0, 0, 0, 1, 1]), torch.ones(5, 1)
    assert ops.topk(ones, key, 3, batch=batch).indices[4].tolist() == [3, 4, -1]
    assert_close(ops.attention(ones, key, ones, 3, batch=batch, normalize=normalize), ones)


def test_l2_far_from_the_origin(ops):
    x = 300_000 + torch.tensor([[0.0], [1], [3], [7]])
    assert ops.topk(x, x, 4, "l2").values[1].tolist() == [0, -1, -4, -36]


def test_l2_with_one_column_in_millions(ops):
    x = torch.randn(120, 32)
    x[:, 0] = torch.randint(3, (120,)) * 1e6 + 5e6
    top = ops.topk(x, x, 5, "l2")
    check_topk(top, x, x, 5, "l2")
    assert (top.values <= 0).all()


@pytest.mark.parametrize("name", ["cosine", "WeightedCosine"])
def test_cosine_of_a_zero_row(ops, name):
    x = torch.randn(5, 3)
    x[2] = 0
    top = ops.topk(x.requires_grad_(), x, 5, make_score(name, 3))
    top.values.sum().backward()
    assert not top.values[2].any() and not top.values[top.indices == 2].any()
    assert not x.grad[2].any() and x.grad.isfinite().all()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_cosine_of_rows_whose_squares_leave_float32(ops, size):
    x = torch.randn(9, 4)
    assert_close(ops.topk(x * size, x, 3, "cosine").values, ops.topk(x, x, 3, "cosine").values)


@NORMALIZE
@pytest.mark.parametrize("dtype", [torch.bool, *DTYPES])
def test_masked_rows_and_keys(ops, dtype, normalize):
    query, key, value = leaves((4, 3), (5, 3), (5, 2), dtype=torch.float64)
    mask = torch.ones(5, 4, dtype=torch.bool).T
    mask[1] = mask[:, 3] = False
    if dtype != torch.bool:
        mask = torch.randn(5, 4).T.to(dtype).masked_fill(~mask, -inf)
    out, grad_query, grad_key, grad_value = check_attention(
        ops, query, key, value, 5, attn_mask=mask, normalize=normalize
    )
    assert not any(x.any() for x in (out[1], grad_query[1], grad_key[3], grad_value[3]))


@NORMALIZE
@pytest.mark.parametrize("bad", [nan, -nan])
@pytest.mark.parametrize("name", ["dot", "cosine", "l2", "Additive", "WeightedL1"])
def test_a_nan_key_reaches_only_the_rows_that_see_it(ops, name, bad, normalize):
    query, key, value = torch.randn(3, 30, 4)
    key[14, 1] = bad
    options = {"score": make_score(name, 4), "batch": torch.arange(30) // 10, "exclude_self": True}
    sees = (options["batch"] == 1) & (torch.arange(30) != 14)
    assert (ops.topk(query, key, 3, **options).indices[sees, 0] == 14).all()
    out = ops.attention(query, key, value, 3, normalize=normalize, **options)
    assert out[sees].isnan().all() and out[~sees].isfinite().all()


def test_a_masked_nan_key_is_not_seen(ops):
    query, key, value = torch.randn(3, 6, 4)
    key[0] = value[0] = nan
    mask = torch.tensor([-inf, 0, 0, 0, 0, 0])
    assert ops.attention(query, key, value, 6, attn_mask=mask).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fill", [nan, inf, -inf, 0.0])
def test_special_scores_still_tie_by_index(ops, fill, dtype):
    key = torch.full((500, 1), fill, dtype=dtype)
    key[:120], key[1::2] = -inf, key[1::2] * (-1 if fill == 0 else 1)
    check_same_as_reference(ops, torch.ones(3, 1, dtype=dtype), key, 5)


def test_6000_tied_keys_and_a_better_one_after_them(ops):
    key = torch.cat([torch.ones(6000, 32), torch.full((1, 32), 2.0)])
    assert ops.topk(torch.ones(2, 32), key, 4).indices.tolist() == [[6000, 0, 1, 2]] * 2


def test_keys_that_each_beat_all_before_them(ops):
    key = torch.arange(1500.0)[:, None].repeat(1, 2)
    check_same_as_reference(ops, torch.tensor([[1.0, 2], [-1, -1]]).repeat(9, 1), key, 16)


@pytest.mark.parametrize("name", ["dot", "cosine", "l2", "GATv2"])
def test_strided_inputs_and_gradients(ops, name):
    score = make_score(name, 6)
    strided = torch.randn(6, 11, 2).permute(2, 1, 0), torch.randn(2, 30, 9)[:, ::2, 1:7]
    strided = (*strided, torch.randn(1, 15, 1).expand(2, 15, 4))
    grad = torch.randn(4, 1, 2).permute(2, 1, 0).expand(2, 11, 4)

    def run(inputs, grad):
        inputs = [x.detach().requires_grad_() for x in inputs]
        out = ops.attention(*inputs, 4, score=score)
        return out, *torch.autograd.grad(out, inputs, grad)

    assert_close(run(strided, grad), run([x.contiguous() for x in strided], grad.contiguous()))


def test_float16_near_200_is_ranked_in_float32(ops):
    query, key = (200 + torch.randn(2, 40, 64)).half()
    top = ops.topk(query, key, 4)
    check_topk(top, query, key, 4)
    assert top.values.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_attention_keeps_the_dtype(ops, dtype):
    query, key, value = leaves((20, 8), (20, 8), (20, 8), dtype=dtype)
    assert ops.attention(query, key, value, 4).dtype == dtype
    check_attention(ops, query, key, value, 4, tolerance=16 * torch.finfo(dtype).eps)
