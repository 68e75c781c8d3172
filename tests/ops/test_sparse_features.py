"""CSR features in `topk`, attention, `threshold_graph` and `smoothness`, against dense copies."""

from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels import reference
from ops.oracle import check_topk, make_score
from ops.test_properties import draw_problem, for_examples
from ops.test_threshold import build, check

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC|invariant)")


def bag(n, d, share=0.3, dtype=torch.float64):
    return torch.randn(n, d, dtype=dtype) * (torch.rand(n, d) < share)


def learnable(dense):
    """Values that take gradients, a sparse matrix of them, and its dense copy."""
    index = dense.nonzero().T
    values = dense[tuple(index)].requires_grad_()
    sparse = torch.sparse_coo_tensor(index, values, dense.shape, check_invariants=True)
    return values, sparse, torch.zeros_like(dense).index_put(tuple(index), values)


def test_topk_equals_that_of_the_dense_copy(tile_ops):
    ops = tile_ops

    @for_examples(ops, 32)
    def _(draw):
        query, key, k, options = draw_problem(draw, ops, torch.float32, heads=False)
        same, query, key = key is query, query.round(), key.round()  # exact scores, many ties
        sparse = query.to_sparse_csr()
        top = ops.topk(sparse, sparse if same else key.to_sparse_csr(), k, **options)
        values, indices = reference.topk(query, key, k, **options)
        assert torch.equal(top.indices, indices) and torch.equal(top.values.double(), values)


@pytest.mark.parametrize("name", ["dot", "cosine", "WeightedCosine"])
def test_attention_and_graphs_with_gradients(tile_ops, name):
    ops = tile_ops
    (values, x, dense), (key_values, key, dense_key) = learnable(bag(21, 9)), learnable(bag(21, 9))
    score, value = make_score(name, 9, torch.float64), torch.randn(21, 2).double().requires_grad_()
    mask, scale = torch.randn(21, 21).double(), torch.tensor(2.0).double()
    inputs = [values, key_values, value, mask.requires_grad_(), scale.requires_grad_()]
    inputs += [] if isinstance(score, str) else list(ops.to(score).parameters())
    options = {"attn_mask": mask, "scale": scale, "rows": torch.randperm(21)[:9]}
    graph = build(ops, x, x, 0.05, score) + build(ops, x, key, 0.05, score, True)
    got = [graph @ ops.to(value), graph.smoothness(ops.to(key))]
    got += [ops.attention(x, key, value, 4, score=score, **options)]

    dense, dense_key, value = (ops.to(t) for t in (dense, dense_key, value))
    options = {option: ops.to(t) for option, t in options.items()}
    matrix = sum(reference.threshold_graph(dense, t, 0.05, score) for t in (dense, dense_key))
    want = [
        matrix @ value,
        -(matrix * reference.score_matrix(dense_key, dense_key, "l2")).sum(1) / 2,
    ]
    want += [reference.topk_attention(dense, dense_key, value, 4, score, **options).cpu()]
    check(got, want, inputs)


@pytest.mark.parametrize("heads", range(1, 9))
def test_any_number_of_heads(cpu_ops, heads):
    values, x, dense = learnable(bag(40, 7))
    score = gk.scores.WeightedCosine(7, heads).double()
    got, want = (
        build(cpu_ops, x, x, 0.1, score),
        reference.threshold_graph(dense, dense, 0.1, score),
    )
    check([got.squared_norm()], [want.square().sum(1)], [values, score.weight])


def test_rescoring_gives_the_values_and_their_gradients(tile_ops):
    ops = tile_ops
    values, x, _ = learnable(bag(30, 12))
    top = ops.topk(x, x, 5, "cosine", exclude_self=True)
    check_topk(top, x.detach().to_dense(), x.detach().to_dense(), 5, "cosine", exclude_self=True)
    check([top.values], [ops.edge_scores(x, x, top.indices, "cosine")], [values])


def test_many_keys_have_the_bits_of_dense_features(cpu_ops):
    """More keys than the kernels hold at once, in graphs that start within a chunk."""
    query, key = bag(40, 24, dtype=torch.float32), bag(13_000, 24, dtype=torch.float32)
    options = {"batch": torch.arange(40) // 33, "key_batch": torch.arange(13_000) // 6600}
    values, sparse, dense = learnable(query)
    sides = (sparse, key.to_sparse_csr()), (dense, key)
    got, want = (cpu_ops.topk(*pair, 7, **options) for pair in sides)
    assert torch.equal(got.indices, want.indices) and torch.equal(got.values, want.values)
    got, want = (build(cpu_ops, *pair, 1.0, "dot", **options).squared_norm() for pair in sides)
    assert torch.equal(got, want)
    got, want = (torch.autograd.grad(y.sum(), values)[0] for y in (got, want))
    assert_close(got, want, rtol=1e-4, atol=1e-3)


def test_layouts_duplicates_and_a_vast_vocabulary(tile_ops):
    ops = tile_ops
    x = bag(11, 6, 0.5).round()
    want = reference.topk(x, x[:7], 3)[1]
    coo = x.to_sparse()
    index, values = coo.indices().repeat(1, 2), coo.values().repeat(2) / 2
    twice = torch.sparse_coo_tensor(index, values, x.shape, check_invariants=True)
    for query in (x.to_sparse_csc(), twice, x):
        assert torch.equal(ops.topk(query, x[:7].to_sparse(), 3).indices, want)

    def hashed(x):
        index = x.nonzero().T * torch.tensor([[1], [2**28]])
        return torch.sparse_coo_tensor(index, x[x != 0], (len(x), 2**31 - 1), check_invariants=True)

    key = x[:7].index_fill(1, torch.tensor([2]), 0)  # a column that only queries use
    assert torch.equal(ops.topk(hashed(x), hashed(key), 3).indices, reference.topk(x, key, 3)[1])


def test_nan_and_empty_rows(tile_ops):
    ops = tile_ops
    x, batch = bag(8, 5, 0.6), torch.arange(8) // 4
    x[1, 0], x[6] = nan, 0
    x = x.to_sparse_csr()
    top = ops.topk(x, x, 2, "cosine", batch=batch)
    assert top.values[:4, 0].isnan().all() and top.values[4:].isfinite().all()
    assert top.indices[6].tolist() == [4, 5] and not top.values[6].any()
    degree = build(ops, x, x, -inf, batch=batch).degree()
    assert degree[:4].isnan().all() and degree[4:].isfinite().all() and degree[6] == 0


def test_bad_arguments():
    x = bag(4, 3, 1.0).to_sparse_csr()

    def csr(ptr, col):
        return torch.sparse_csr_tensor(ptr, col, [1.0] * len(col), (2, 3), check_invariants=False)

    for error, match, call in (
        (TypeError, "needs dense", lambda: gk.topk(x, x, 2, "l2")),
        (TypeError, "needs dense", lambda: gk.threshold_graph(x, x, 0.0, gk.scores.GATv2(3))),
        (ValueError, "3 features", lambda: gk.topk(x, bag(4, 2).to_sparse(), 2)),
        (ValueError, "matrix", lambda: gk.topk(x, bag(4, 3)[None], 2)),
        (ValueError, "value", lambda: gk.topk_attention(x, x, bag(4, 3)[None], 2)),
        (ValueError, "scale", lambda: gk.topk(x, x, 2, scale=torch.tensor(-1.0))),
        (IndexError, "query", lambda: gk.topk(*[csr([0, 1, 2], [0, 3])] * 2, 1)),
        (ValueError, "offsets", lambda: gk.topk(*[csr([0, 3, 2], [0, 1])] * 2, 1)),
    ):
        with pytest.raises(error, match=match):
            call()
