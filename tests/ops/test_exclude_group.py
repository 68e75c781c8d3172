"""`exclude_group=`, which must equal the mask that it stands for, on every back end and route."""

from math import inf

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels import reference
from gsl_kernels.backends import groups
from gsl_models.memory import peak_extra_mb
from ops.oracle import make_score
from ops.test_recall import assert_same, check, dense_scores, plain, rows


def as_mask(ids):
    return ids[0][:, None] != ids[1]


@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_with_the_other_arguments(ops, monkeypatch, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    monkeypatch.setattr(groups, "MASK_ENTRIES", 150)
    torch.manual_seed(data.draw(st.integers(0, 999)))
    n, lead = pick(1, 9, 21), pick((), (2,))
    query, key = (torch.randn(*lead, n, 4, dtype=torch.float64) for _ in range(2))
    ids = [pick(1, -7, 2**40) * torch.randint(pick(1, 3, 30), (n,)) for _ in range(2)]
    hidden = torch.rand(pick((n, n), (n,))) < 0.2
    options = {
        "score": make_score(pick("dot", "l2", "Additive", "GATv2"), 4, torch.float64),
        "attn_mask": pick(None, ~hidden, torch.randn(hidden.shape).masked_fill(hidden, -inf)),
        "is_causal": pick(False, True),
        "batch": pick(None, torch.arange(n) // 8),
        "rows": pick(None, torch.randperm(n)[: n // 2 + 1]),
        "exclude_self": pick(False, True),
    }
    values, indices = reference.topk(query, key, 3, exclude_group=ids, **options)
    top = ops.topk(query, key, 3, exclude_group=[ops.to(x) for x in ids], **options)
    assert torch.equal(top.indices, indices)
    assert_close(top.values, values)


@pytest.mark.parametrize(
    ("n", "m", "d", "score", "dtype"),
    [
        (1700, None, 48, "cosine", torch.float32),  # screens, and one triangle
        (1700, None, 20, "l2", torch.float64),
        (1500, None, 2, "l2", torch.float32),  # the tree
        (2, 900, 32, "dot", torch.float32),  # few queries
        (300, 700, 12, "l2", torch.float32),
    ],
)
@pytest.mark.parametrize("same_ids", [True, False])
def test_on_each_route(cpu_ops, n, m, d, score, dtype, same_ids):
    query = torch.randn(n, d, dtype=dtype)
    key = query if m is None else torch.randn(m, d, dtype=dtype)
    ids = [(x[:, 0] > 0).int() + 2 * (x[:, 1] > 1) for x in (query, key)]  # near rows share ids
    ids[1] = ids[1] if same_ids else ids[1].flip(0)
    expected = gk.topk(query, key, 5, score, attn_mask=as_mask(ids))
    assert_same(gk.topk(query, key, 5, score, exclude_group=ids), expected)


def test_shared_key_heads_and_sparse_features(tile_ops):
    query, key, ids = (
        torch.randn(4, 1, 8),
        torch.randn(2, 30, 8),
        torch.randint(3, (31,)).split([1, 30]),
    )
    moved = [tile_ops.to(x) for x in ids]
    got = tile_ops.attention(query, key, key, 4, enable_gqa=True, exclude_group=moved)
    assert_close(got, gk.topk_attention(query, key, key, 4, as_mask(ids), enable_gqa=True))
    x, ids = (torch.rand(30, 9) * (torch.rand(30, 9) < 0.8)), (ids[1], ids[1])
    top = tile_ops.topk(
        x.to_sparse(), x.to_sparse(), 3, exclude_group=[tile_ops.to(x) for x in ids]
    )
    assert torch.equal(top.indices, gk.topk(x, x, 3, attn_mask=as_mask(ids)).indices)


@pytest.mark.parametrize("same_ids", [True, False])
def test_searches_by_cells(searches, monkeypatch, same_ids):
    x = rows(2000)
    ids = (3 * x[:, 0]).long(), (3 * x[:, 0 if same_ids else 1]).long()
    options = {"score": "l2", "exclude_group": ids}
    assert_same(gk.topk(x, x, 6, **options), plain(monkeypatch, x, x, 6, **options))
    scores = dense_scores(x, x, "l2").masked_fill(~as_mask(ids), -inf)
    check(gk.topk(x, x, 6, recall=0.9, **options), scores, 0.9)
    check(
        gk.topk(x, x, 6, recall=0.9, start=gk.topk(x, x, 40, "l2").indices, **options), scores, 0.9
    )
    assert len(searches) == 3
    alone = torch.zeros(2000, dtype=torch.int64)
    top = gk.topk(
        x, x, 6, "l2", exclude_group=(alone, alone), batch=torch.arange(2000) // 1000, recall=0.9
    )
    assert (top.indices == -1).all()


def test_attention_graphs_ties_and_given_edges():
    x = torch.randint(2, (2, 12, 3)).double().requires_grad_()
    ids, keep = torch.randint(3, (2, 12)).unbind(), torch.randint(12, (2, 30))
    for options in ({}, {"ties": "all"}, {"keep": keep}, {"normalize": "sparsemax"}):
        want = gk.topk_attention(x, x, x, 2, as_mask(ids), scale=1.0, **options)
        got = gk.topk_attention(x, x, x, 2, scale=1.0, exclude_group=ids, **options)
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, want)))
        assert_close(gk.topk_graph(x, x, 2, exclude_group=ids, **options) @ x, want)
    for score, eps in (("l2", -1.5), ("dot", -inf)):
        graph = gk.threshold_graph(x[0], x[0], eps, score, exclude_group=ids)
        assert_close(
            graph.to_dense(), reference.threshold_graph(x[0], x[0], eps, score, exclude_group=ids)
        )


def test_it_compiles_to_one_graph():
    def attend(x, labels):
        return gk.topk_attention(x, x, x, 3, exclude_group=(labels, labels))

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (12, 20):
        inputs = torch.randn(n, 4, requires_grad=True), torch.randint(3, (n,))
        assert_close(compiled(*inputs), attend(*inputs))


def test_memory_is_linear():
    x, ids = torch.randn(12_000, 16), torch.randint(10, (12_000,))
    extra = peak_extra_mb(lambda: gk.topk(x, x, 4, exclude_group=(ids, ids)))
    assert extra is None or extra < 30  # the mask would take 137


@pytest.mark.parametrize(
    ("ids", "error"),
    [
        (torch.zeros(4).long(), TypeError),
        ((torch.zeros(4).long(),), TypeError),
        (([0] * 4, [0] * 6), TypeError),
        ((torch.zeros(4), torch.zeros(6)), TypeError),
        ((torch.zeros(6).long(), torch.zeros(4).long()), ValueError),
        ((torch.zeros(4, 1).long(), torch.zeros(6).long()), ValueError),
    ],
)
def test_bad_ids_are_named(ids, error):
    with pytest.raises(error, match="exclude_group"):
        gk.topk(torch.randn(4, 3), torch.randn(6, 3), 2, exclude_group=ids)


def test_exclude_self_is_refused_for_some_of_the_keys():
    key, picked = torch.randn(9, 200), torch.tensor([7, 2])
    for call in (
        gk.topk,
        gk.topk_graph,
        gk.threshold_graph,
        lambda q, k, *a, **o: gk.topk_attention(q, k, k, *a, **o),
    ):
        with pytest.raises(ValueError, match=r"exclude_self.*rows=.*exclude_group="):
            call(key[picked], key, 1, exclude_self=True)
    by_rows = gk.topk(key, key, 3, rows=picked, exclude_self=True)
    assert_same(gk.topk(key[picked], key, 3, exclude_group=(picked, torch.arange(9))), by_rows)
