"""`recall=`, `start=` and exact search by bounds, with the size limits lowered to match."""

import _thread
import signal
import threading
from math import inf, nan

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels.backends import cells, cpu
from gsl_kernels.backends.cells import costs


def rows(n, d=16, inner=5, dtype=torch.float32):
    """Near a curved surface of few dimensions, as real rows are."""
    seed = torch.Generator().manual_seed(d)
    x = (torch.randn(n, inner) @ torch.randn(inner, d, generator=seed) / 2).sin()
    return (x + 0.02 * torch.randn(n, d)).to(dtype)


def dense_scores(query, key, score, exclude_self=False):
    query, key = query.detach().double(), key.detach().double()
    if isinstance(score, gk.scores.WeightedCosine):
        weights = score.weight.detach().double()
        scores = sum(dense_scores(query * w, key * w, "cosine") for w in weights) / len(weights)
    elif score == "l2":
        scores = -(torch.cdist(query, key, compute_mode="donot_use_mm_for_euclid_dist") ** 2)
    else:
        unit = torch.nn.functional.normalize if score == "cosine" else lambda x, dim: x
        scores = unit(query, dim=-1) @ unit(key, dim=-1).mT
    if exclude_self:
        scores.diagonal(dim1=-2, dim2=-1).fill_(-inf)
    return scores


def check(top, scores, recall):
    """Distinct neighbours in order, with their true scores, at the recall asked for."""
    values, indices = top.values.detach(), top.indices
    assert (indices >= 0).all() and (indices.sort().values.diff() > 0).all()
    own = scores.gather(-1, indices)
    assert_close(values.double(), own, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert not (values.diff() > 0).any()
    ranks = scores.nan_to_num(inf, inf, -inf)
    kth = ranks.topk(indices.shape[-1]).values[..., -1:]
    found = ranks.gather(-1, indices) >= kth - 1e-6 * kth.abs().nan_to_num(0, 0)
    assert found.double().mean() >= recall - 0.01
    assert recall <= top.recall <= 1


def plain(monkeypatch, *args, **options):
    with monkeypatch.context() as patch:
        patch.setattr(cells, "serves", lambda job: False)
        return gk.topk(*args, **options)


def assert_same(first, second):
    assert torch.equal(first.indices, second.indices)
    assert_close(first.values, second.values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("score", ["l2", "cosine", "dot"])
@pytest.mark.parametrize("distinct", [False, True])
def test_cells_on_each_instruction_set(cpu_ops, searches, monkeypatch, score, distinct):
    key = rows(1100, dtype=torch.float64 if score == "cosine" else torch.float32)
    query = rows(500).to(key) if distinct else key
    options = {"score": score, "exclude_self": not distinct}
    top = gk.topk(query, key, 7, recall=0.9, **options)
    check(top, dense_scores(query, key, **options), 0.9)
    assert top.recall < 1
    check(
        gk.topk(query, key, 7, recall=0.97, start=top.indices, **options),
        dense_scores(query, key, **options),
        0.97,
    )
    exact = gk.topk(query, key, 7, **options)
    assert [call["exact"] for call in searches] == [False, False, True]
    assert_same(exact, plain(monkeypatch, query, key, 7, **options))
    assert exact.recall == 1


def test_wide_rows_are_projected_and_keep_their_bits(cpu_ops, searches, monkeypatch):
    monkeypatch.setattr(costs, "scored_pair", lambda job: 0.01)
    x = rows(900, 131, 3)
    assert_same(gk.topk(x, x, 5, "l2"), plain(monkeypatch, x, x, 5, "l2"))
    assert searches[0]["width"] < 131


def awkward(kind, x):
    n = len(x)
    some = torch.randperm(n)[: n // 40]
    if kind == "duplicates":
        return x[torch.randint(n // 6, (n,))]
    if kind == "one huge cluster":
        return torch.where(torch.rand(n, 1) < 0.6, x[:1] + 1e-6 * x, x)
    if kind == "far clusters":
        return x + 1000 * torch.randint(2, (n, 1))
    if kind == "integers":
        return (3 * x).round()
    if kind == "outliers":
        return x.index_copy(0, some, 1e4 * x[some])
    if kind == "zeros":
        return x.index_fill(0, some, 0)
    if kind in ("nan", "inf"):
        return x.index_put((some[:2], torch.tensor(0)), torch.tensor(float(kind)).to(x))
    return x * {"tiny": 1e-8, "huge": 1e12, "ordinary": 1}[kind]


KINDS = ["ordinary", "duplicates", "one huge cluster", "far clusters", "integers", "outliers"]
KINDS += ["zeros", "nan", "inf", "tiny", "huge"]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=4, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    seed=st.integers(0, 1000),
    score=st.sampled_from(["l2", "cosine", "dot"]),
    dim=st.integers(16, 40),
    k=st.sampled_from([1, 4, 10, 17]),
    distinct=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_awkward_rows(searches, monkeypatch, kind, seed, score, dim, k, distinct, dtype):
    torch.manual_seed(seed)
    key = awkward(kind, rows(1700, dim, dtype=dtype))
    query, key = (key[:500], key[500:]) if distinct else (key, key)
    options = {"score": score, "exclude_self": not distinct}
    expected = plain(monkeypatch, query, key, k, **options)
    assert_same(gk.topk(query, key, k, **options), expected)

    top = gk.topk(query, key, k, recall=0.95, **options)
    assert (top.indices >= 0).all() and (top.indices.sort().values.diff() > 0).all()
    found, true = (gk.edge_scores(query, key, x.indices, score) for x in (top, expected))
    size = found.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    assert (
        ((top.values - found).abs() <= 1e-4 * size + 1e-5 * (score != "l2") * size.max())
        .logical_or(~found.isfinite())
        .all()
    )
    kth = true.nan_to_num(inf, inf, -inf).amin(1, keepdim=True)
    assert (~(found < kth)).double().mean() >= 0.94


def test_nan_keys_rank_first_without_a_plain_search(searches):
    x = rows(2000).index_fill(0, torch.tensor([5, 700]), nan)
    top = gk.topk(x, x, 6, "l2", recall=0.9)
    assert len(searches) == 1 and top.recall < 1
    assert (top.indices[10:700, :2] == torch.tensor([5, 700])).all()
    check(top, dense_scores(x, x, "l2"), 0.9)


@pytest.mark.parametrize("k", [1, 40])
def test_short_and_long_lists(searches, k):
    x = rows(2600)
    check(
        gk.topk(x, x, k, "l2", exclude_self=True, recall=0.98), dense_scores(x, x, "l2", True), 0.98
    )
    assert searches


def test_heads_batches_and_rows(searches, monkeypatch):
    query, key = rows(4 * 2100).view(2, 2, 2100, 16), rows(2 * 2100).view(2, 1, 2100, 16)
    batch = torch.repeat_interleave(torch.tensor([900, 100, 1100]))
    monkeypatch.setattr(costs, "join", lambda *sizes: 0)
    picked = torch.randperm(2100)[:1500]
    options = {
        "batch": batch,
        "rows": picked,
        "exclude_self": True,
        "scale": 1 + torch.rand(2100, 1),
    }
    top = gk.topk(query, key, 6, "l2", recall=0.9, **options)
    assert len(searches) == 8
    scores = dense_scores(query, key, "l2", True).masked_fill(batch[:, None] != batch, -inf)
    scores = (scores * options["scale"])[..., picked, :]
    check(top, scores, 0.9)
    check(gk.topk(query, key, 6, "l2", recall=0.95, start=top.indices, **options), scores, 0.95)
    assert any(call["start"] is not None for call in searches)
    assert_same(
        gk.topk(query, key, 6, "l2", **options), plain(monkeypatch, query, key, 6, "l2", **options)
    )


def test_a_graph_does_not_depend_on_its_batch_or_on_threads(searches):
    x, batch = rows(3500), torch.repeat_interleave(torch.tensor([1000, 2500]))
    together = gk.topk(x, x, 8, "l2", batch=batch, exclude_self=True, recall=0.8)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            cold = gk.topk(x[1000:], x[1000:], 8, "l2", exclude_self=True, recall=0.8)
            warm = gk.topk(
                x[1000:], x[1000:], 8, "l2", exclude_self=True, recall=0.9, start=cold.indices
            )
            assert torch.equal(cold.indices + 1000, together.indices[1000:])
            results.append(warm)
    finally:
        torch.set_num_threads(before)
    assert_same(*results)


@pytest.mark.parametrize("distinct", [False, True])
def test_a_good_start_needs_no_cells(searches, distinct):
    key = rows(2000)
    query = rows(2000) if distinct else key
    start = gk.topk(query, key, 10, "l2").indices
    key = key + 0.025 * torch.randn_like(key)
    query = query if distinct else key
    top = gk.topk(query, key, 10, "l2", recall=0.98, start=start)
    assert searches[-1]["cells"] == 0 < searches[-1]["depth"]
    check(top, dense_scores(query, key, "l2"), 0.98)


@pytest.mark.parametrize("kind", ["random", "padding", "repeats", "self", "empty", "half", "wide"])
def test_a_useless_start_costs_no_recall(searches, kind):
    x = rows(1500)
    good = gk.topk(x, x, 8, "l2", exclude_self=True).indices
    start = {
        "random": torch.randint(1500, (1500, 8)),
        "padding": torch.full((1500, 3), -1),
        "repeats": good[:, :4].repeat(1, 3).int(),
        "self": torch.arange(1500)[:, None],
        "empty": good[:, :0],
        "half": good.where(torch.rand(1500, 1) < 0.5, 7),
        "wide": torch.cat([good[:, :4], torch.randint(1500, (1500, 900))], 1),
    }[kind]
    options = {"score": "l2", "exclude_self": True, "start": start}
    check(gk.topk(x, x, 8, recall=0.95, **options), dense_scores(x, x, "l2", True), 0.95)
    assert torch.equal(gk.topk(x, x, 8, **options).indices, good)


def test_scores_and_gradients_are_exact(searches):
    x, score = rows(1200).requires_grad_(), gk.scores.WeightedCosine(16, 2)
    top = gk.topk(x, x, 6, score, 3.0, recall=0.8)
    assert top.recall < 1
    check(top, 3 * dense_scores(x, x, score), 0.8)
    expected = gk.edge_scores(x, x, top.indices, score, 3.0)
    attended = gk.SparseTopKAttention(6, score, recall=0.8)(x, x, x, scale=3.0)
    by_hand = (expected.softmax(1)[..., None] * x[top.indices]).sum(1)
    assert_close(attended, by_hand)
    assert_close(gk.topk_graph(x, x, 6, score, 3.0, recall=0.8) @ x, by_hand)
    for pair in ((top.values, expected), (attended, by_hand)):
        grads = [
            torch.autograd.grad(y.sin().sum(), (x, score.weight), retain_graph=True) for y in pair
        ]
        assert_close(*grads, rtol=1e-3, atol=1e-3)


def test_knn_takes_recall(searches):
    x = rows(1200)
    top = gk.topk(x, x, 5, "l2", exclude_self=True, recall=0.8)
    assert torch.equal(gk.knn_graph(x, 5, recall=0.8)[0], top.indices.flatten())
    top = gk.topk(x[:600], x, 5, "cosine", recall=0.8)
    assert torch.equal(gk.knn(x, x[:600], 5, cosine=True, recall=0.8)[1], top.indices.flatten())
    assert len(searches) == 4


def test_compiled_and_mapped_calls_take_recall(searches):
    x = rows(2000).view(2, 1000, 16)

    def search(x):
        return gk.topk(x, x, 4, "l2", recall=0.8).indices

    assert torch.equal(torch.compile(search, fullgraph=True, backend="aot_eager")(x), search(x))
    assert torch.equal(torch.vmap(search)(x), search(x))


def test_other_searches_are_exact(ops):
    x = torch.randn(30, 4).to(ops.device)
    for options in ({}, {"is_causal": True}, {"score": gk.scores.GATv2(4).to(ops.device)}):
        options["backend"] = ops.backend
        top = gk.topk(x, x, 3, recall=0.5, **options)
        assert_same(top, gk.topk(x, x, 3, **options))
        assert top.recall == 1


def test_noise_is_searched_exactly_and_structure_is_not():
    noise, real = torch.randn(9000, 64), rows(17_000, 24)
    assert gk.topk(noise, noise, 10, "l2", recall=0.99).recall == 1
    assert gk.topk(real, real, 10, "l2", recall=0.95).recall < 1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        *(({"recall": value}, ValueError) for value in (0, -0.1, 95, nan)),
        *(({"recall": value}, TypeError) for value in ("high", True, torch.tensor(0.9))),
        ({"start": torch.zeros(5, 2)}, TypeError),
        ({"start": [[0]] * 5}, TypeError),
        ({"start": torch.zeros(4, 2).long()}, ValueError),
        ({"start": torch.full((5, 2), 5)}, IndexError),
        ({"start": torch.full((5, 2), -2)}, IndexError),
    ],
)
def test_bad_arguments_are_named(options, error):
    x, (name,) = torch.randn(5, 3), options
    with pytest.raises(error, match=name):
        gk.topk(x, x, 2, **options)
    for call in (gk.knn_graph, lambda x, k, recall: gk.SparseTopKAttention(k, recall=recall)):
        if name == "recall":
            with pytest.raises(error, match=name):
                call(x, 2, **options)


def test_ctrl_c_stops_a_search_by_cells(searches, monkeypatch):
    x, kernel, finished = torch.randn(150_000, 32), cpu.native.neighbours, []

    def interrupted(*arguments):
        threading.Timer(0.05, _thread.interrupt_main).start()
        kernel(*arguments)
        finished.append(True)

    monkeypatch.setattr(cpu.native, "neighbours", interrupted)
    monkeypatch.setattr(costs, "cell_size", lambda job: 400)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            gk.topk(x, x, 10, "l2", recall=0.999)
    finally:
        signal.signal(signal.SIGINT, before)
    assert searches and not finished
