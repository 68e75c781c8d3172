"""The tensor-core screen, with operands really rounded to fp16, in Triton and in CUDA C++."""

from math import inf, nan

import pytest
import torch

from gpu import features, tunings
from gsl_kernels import reference
from gsl_kernels.backends.contracts import Selection
from gsl_kernels.backends.triton import operands, screen, tuning
from gsl_kernels.backends.triton.job import Job
from ops.gpu_targets import DEVICE, TARGETS, running
from ops.oracle import check_same_as_reference, check_topk

SCREENS = [target for target in TARGETS if target.name != "triton"]


@pytest.fixture(params=SCREENS, ids=lambda target: target.name)
def ops(request):
    with request.param.active():
        yield request.param


def job_for(pair, query, key, k, bias=None):
    query, key = query.to(DEVICE), key.to(DEVICE)
    bias = None if bias is None else bias.to(DEVICE)
    selection = Selection(
        pair, query, key, None, None, bias, *[None] * 3, 1.0, 1.0, False, k, False
    )
    return Job(selection)


def candidates(pair, query, key, k, **changes):
    """How many each query has, and how many fit."""
    with running("triton", **changes):
        job = job_for(pair, query, key, k)
        plan = screen.Screen(job)
        return plan.find_candidates(range(job.slots))[: len(query)].cpu(), plan.capacity


@pytest.mark.parametrize("pair", ["dot", "l2"])
@pytest.mark.parametrize("kind", features.KINDS)
def test_the_bounds_enclose_every_rank(kind, pair):
    key = kind(250)
    query = key[::2] * (1 + 1e-3 * torch.randn(125, 1))
    bias = torch.randn(250) * key.var(0).sum() * (torch.arange(250) % 2)
    with running("triton"):
        job = job_for(pair, query, key, 1, bias)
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
    assert (lower[:, 250:].amax(1) < upper[:, :250].amin(1)).all()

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
    counts, capacity = candidates("l2", key[::33], key, 8, sample_cost=32)  # one key in four
    assert counts.median() >= 8 * 3 and counts.max() <= capacity


@pytest.mark.parametrize(("kind", "pair"), features.OVERFLOWING)
def test_near_duplicates_overflow(kind, pair):
    key = kind(1000)
    counts, capacity = candidates(pair, key[:20], key, 16)
    assert (counts > capacity).all()


@pytest.mark.parametrize(("kind", "pair"), features.SCREENED[::2] + features.OVERFLOWING)
def test_the_result_is_exact(ops, kind, pair):
    key = kind(900)
    query = key[:: 900 // 40]
    check_topk(ops.topk(query, key, 8, pair), query, key, 8, pair)


def test_some_rows_overflow_and_the_rest_do_not(ops):
    key = torch.randint(-9, 10, (800, 4)).float()
    key[1::2] = 20
    check_same_as_reference(ops, key[:50], key, 5, score="l2", exclude_self=True)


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
        "exclude_self": True,
    }
    with running(target.backend, eager=True, workspace=1):
        check_topk(target.topk(query, key, 4, **options), query, key, 4, **options)


@pytest.mark.parametrize("tile", [tuning.AMPERE.hits, tunings.CANDIDATES["hits"][-1]], ids=str)
def test_other_tiles_of_the_second_pass(tile):
    query, key = torch.randn(30, 9), torch.randn(500, 9)
    options = {"batch": torch.arange(30) // 20, "key_batch": torch.arange(500) // 333}
    with running("triton", eager=True, hits=tile):
        check_topk(SCREENS[0].topk(query, key, 4, **options), query, key, 4, **options)
