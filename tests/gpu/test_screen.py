"""The tensor-core screen, with operands really rounded to fp16, in Triton and in CUDA C++."""

from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

import gsl_kernels as gk
from gpu import features
from gsl_kernels import reference
from gsl_kernels.backends.contracts import Selection
from gsl_kernels.backends.triton import operands, screen, tuning
from gsl_kernels.backends.triton.job import Job
from ops.gpu_targets import DEVICE, TARGETS, running
from ops.oracle import check_attention, check_same_as_reference, check_topk

SCREENS = [target for target in TARGETS if target.name != "triton"]


@pytest.fixture(params=SCREENS, ids=lambda target: target.name)
def ops(request):
    with request.param.active():
        yield request.param


def job_for(pair, query, key, k, **tensors):
    tensors = {name: x if x is None else x.to(DEVICE) for name, x in tensors.items()}
    return Job(Selection(pair, query.to(DEVICE), key.to(DEVICE), k=k, **tensors))


def candidates(pair, query, key, k, mask=None, **changes):
    """How many each query has, and how many surely fit. An overflow counts as infinitely many."""
    with running("triton", **changes):
        job = job_for(pair, query, key, k, mask=mask)
        plan = screen.Screen(job)
        plan.mark_candidates(range(job.slots))
    words, lengths = (x[: len(query)].cpu() for x in plan.hits)
    capacity = words.shape[1]
    held = torch.arange(capacity)[:, None] < lengths[:, None]
    marks = ((words * held)[..., None] >> torch.arange(32) & 1).sum((1, 2, 3))
    return torch.where(lengths.amax(1) > capacity, inf, marks), capacity


@pytest.mark.parametrize("pair", ["dot", "l2"])
@pytest.mark.parametrize("kind", features.KINDS)
def test_the_bounds_enclose_every_rank(kind, pair):
    key = kind(250)
    query = key[::2] * (1 + 1e-3 * torch.randn(125, 1))
    bias = torch.randn(250) * key.var(0).sum() * (torch.arange(250) % 2)
    with running("triton"):
        job = job_for(pair, query, key, 1, key_bias=bias)
        job.tile_by(128)
        made = operands.prepare_keys(job, 128)
        operands.prepare_queries(job, range(128))
    made = operands.Operands(*(x.double().cpu() for x in made))
    keys = torch.cat([made.keys[0], made.key_extras[0]], 1)
    bounds = []
    for side, sign in enumerate((1, -1)):
        queries = torch.cat([made.queries, made.query_extras[:, side]], 1)[:125]
        # The worst that a tensor core may do: cut off every addend and every partial sum.
        slack = queries.abs() @ keys.abs().T * keys.shape[1] * 1.25 * 2.0**-23
        bounds.append(queries @ keys.T - sign * slack)
    upper, lower = bounds
    floor = -(2.0**91) * made.units[:125, 0]
    assert (upper[:, 250:].amax(1) < floor).all() and (floor < upper[:, :250].amin(1)).all()

    unit = made.query_extras[:125, 0, :1] * made.scalars[0, 0] / (2 if pair == "l2" else 1)
    terms = query[:, None] * key if pair == "dot" else -(query[:, None] - key).square()
    in_order = sum(terms.unbind(-1)) + bias
    for ranks in (reference.score_matrix(query, key, pair) + bias, in_order.double()):
        # Some constant of each query must put all of its ranks between their bounds.
        below, above = (x[:, :250] - unit * ranks for x in (lower, upper))
        assert (below.amax(1) <= above.amin(1)).all()


@pytest.mark.parametrize(("kind", "pair"), features.SCREENED)
def test_few_keys_survive(kind, pair):
    key = kind(1500)
    counts, capacity = candidates(pair, key[1::12], key, 16)
    assert counts.min() >= 16 and counts.median() <= 32 and counts.max() <= capacity


@pytest.mark.parametrize("kind", [features.sorted_on_a_line, features.periodic])
def test_the_sample_follows_no_pattern_in_the_keys(kind):
    key = kind(4096)
    counts, _ = candidates("l2", key[::33], key, 8, sample_cost=32)  # one key in four
    assert counts.median() >= 8 * 3 and counts.max() <= 256


@pytest.mark.parametrize(("kind", "pair"), features.OVERFLOWING)
def test_near_duplicates_overflow(kind, pair):
    key = kind(1000)
    counts, capacity = candidates(pair, key[:20], key, 16, spare_words=16)
    assert (counts > 4 * capacity).all()


@pytest.mark.parametrize(("kind", "pair"), features.SCREENED[::2] + features.OVERFLOWING)
def test_the_result_is_exact(ops, kind, pair):
    key = kind(900)
    query = key[:: 900 // 40]
    check_topk(ops.topk(query, key, 8, pair), query, key, 8, pair)


@pytest.mark.parametrize("target", SCREENS, ids=lambda target: target.name)
@pytest.mark.parametrize("every", [2, 300])
def test_some_rows_overflow_and_the_rest_do_not(monkeypatch, target, every):
    """Those rows fill a tile or two of the queue, and the other tiles' programs share its keys."""
    query, key = torch.randint(-9, 10, (2, 300, 4)).float(), torch.randint(-9, 10, (600, 4)).float()
    query[:, 7::every] = key[1::2] = 20
    queues, scan = [], screen.scan
    monkeypatch.setattr(screen, "scan", lambda *args: (queues.append(args[-1]), scan(*args)))
    with running(target.backend, eager=True, spare_words=0, sample_cost=1000, processors=1):
        check_same_as_reference(target, query, key, 3, score="l2")
        queued = [int(queue.lengths[:12].sum()) for queue in queues]
        check_attention(target, query[0], key, torch.randn(600, 2), 3, 1e-5, score="l2")
    assert target.name == "cuda" or queued == [2 * len(range(7, 300, every))]


def masks(n, m):
    """A boolean mask and float ones, as models write them, with a run of masked keys."""
    allowed = (torch.rand(n, m) < 0.8) & (torch.arange(m) >= m // 3)
    noise = torch.randint(-8, 9, (n, m)) / 4
    return allowed, *(noise.where(allowed, low) for low in (-inf, torch.finfo().min, -1e9))


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("form", range(4))
def test_few_keys_survive_a_mask(rows, form):
    key = features.common_offset(600)
    counts, _ = candidates("l2", key[:20], key, 8, masks(rows, 600)[form])
    assert counts.min() >= 8 and counts.max() <= 24


@pytest.mark.parametrize("rows", [1, 20])
def test_a_row_that_sees_few_keys_marks_no_masked_one(rows):
    key, mask = torch.randn(300, 4), (torch.arange(300) % 100 == 5).repeat(rows, 1)
    assert (candidates("dot", key[:20], key, 8, mask)[0] == 3).all()


@pytest.mark.parametrize("shape", [(2, 1, 1), (1, 2, 1), (2, 1, 20)], ids=str)
@pytest.mark.parametrize("form", range(3))
def test_masks_over_keys_over_shared_keys_and_over_pairs(launched, shape, form):
    query, key = torch.randint(-3, 4, (2, 2, 20, 4)), torch.randint(-3, 4, (2, 1, 150, 4))
    mask = masks(2 * shape[2], 150)[form].view(*shape, 150)
    mask[..., 0, 52:] = mask[0, 0, 0, 0]  # fewer than k keys are left unmasked
    if form:
        mask[-1, -1, -1, 60:62] = torch.tensor([inf, nan])
    with running("triton", eager=True):
        top = SCREENS[0].topk(query.float(), key.float(), 4, scale=0.5, attn_mask=mask)
    want = gk.topk(query.float(), key.float(), 4, scale=0.5, attn_mask=mask)
    assert_close(tuple(top), tuple(want), rtol=0, atol=0, equal_nan=True)
    assert "hits_kernel" in launched


def test_a_mask_whose_heads_do_not_merge():
    x, mask = torch.randn(2, 2, 2, 5, 3), torch.rand(2, 1, 2, 5, 5) < 0.6
    with running("triton"):
        check_topk(SCREENS[0].topk(x, x, 2, attn_mask=mask), x, x, 2, attn_mask=mask)


@pytest.mark.parametrize("score", ["dot", "l2"])
def test_rows_that_are_not_finite(ops, score):
    query, key = torch.randint(1, 9, (20, 5)).float(), torch.randint(1, 9, (600, 5)).float()
    key[[0, 75, 300, 599], 2] = torch.tensor([-inf, 2.0**50, nan, inf])
    query[[0, 7], 1] = torch.tensor([nan, inf])
    top = ops.topk(query, key, 4, score)
    want = reference.score_matrix(query, key, score).float()
    assert torch.equal(top.indices, want.argsort(dim=1, descending=True, stable=True)[:, :4])


@pytest.mark.parametrize(("k", "dtype"), [(33, torch.float16), (64, torch.bfloat16)])
def test_a_long_list(ops, k, dtype):
    query, key = torch.randn(9, 128).to(dtype), torch.randn(700, 128).to(dtype)
    check_topk(ops.topk(query, key, k), query, key, k)


@pytest.mark.parametrize("target", SCREENS, ids=lambda target: target.name)
def test_heads_and_graphs_across_chunks(target):
    query, key = torch.randn(2, 2, 140, 6), torch.randn(2, 1, 400, 6)
    options = {
        "batch": torch.arange(140) // 65,
        "key_batch": torch.repeat_interleave(torch.tensor([3, 330, 67])),
    }
    with running(target.backend, eager=True, workspace=1):
        check_topk(target.topk(query, key, 4, **options), query, key, 4, **options)


@pytest.mark.parametrize("tile", [tuning.AMPERE.hits, tuning.Tile(256, 64, 128, 8, 3)], ids=str)
def test_other_tiles_of_the_second_pass(tile):
    query, key = torch.randn(30, 9), torch.randn(500, 9)
    options = {"batch": torch.arange(30) // 20, "key_batch": torch.arange(500) // 333}
    with running("triton", eager=True, narrow_hits=tile):
        check_topk(SCREENS[0].topk(query, key, 4, **options), query, key, 4, **options)
