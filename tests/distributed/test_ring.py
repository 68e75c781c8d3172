"""The sharded ops against one process. Every rank draws all the data, and passes in its shard."""

import ctypes
import os
import random
import runpy
import sys
from functools import partial
from itertools import pairwise
from math import inf, nan
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels import distributed, reference
from gsl_kernels.distributed import functions, merge
from gsl_kernels.distributed.ring import Ring
from gsl_models.memory import peak_extra_mb

from .launch import launch

F64 = torch.float64
SCORES = ["dot", "cosine", "l2", "Additive", "GATv2", "WeightedL1", "WeightedCosine"]


def cut(rows, draw, group=None):
    """This rank's slice of an uneven split, in which some shards are empty."""
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    ends = [0, *sorted(draw.choice([0, rows, *range(rows)]) for _ in range(ranks - 1)), rows]
    return slice(ends[rank], ends[rank + 1])


def summed(x, group=None):
    x = x.contiguous()
    dist.all_reduce(x, group=group)
    return x


def random_case(seed, group=None):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    n, k = draw.choice([0, 1, 7, 40, 90]), draw.choice([1, 3, 8, 100])
    m = draw.choice([n, n, 0, 2, 55])
    lead, key_lead = draw.choice([((), ()), ((2,), (2,)), ((2, 4), (2, 2)), ((3,), ())])
    score = SCORES[seed % len(SCORES)]
    if hasattr(gk.scores, score):
        score = getattr(gk.scores, score)(3).double()
    sizes = ((*lead, n, 3), (*key_lead, m, 3), (*key_lead, m, 2))
    q, key, v = (torch.randn(size, dtype=F64) for size in sizes)
    if m and draw.random() < 0.5:  # identical keys on different ranks
        key = key[..., torch.randint(min(m, 4), (m,)), :]
    scale = torch.tensor(0.7, dtype=F64, requires_grad=True)
    leaves = [q.requires_grad_(), key.requires_grad_(), v.requires_grad_(), scale]
    leaves += [] if isinstance(score, str) else list(score.parameters())
    rows, keys = cut(n, draw, group), cut(m, draw, group)
    options = {flag: draw.random() < 0.4 for flag in ("is_causal", "exclude_self")}
    options |= {"score": score, "scale": scale, "exclude_self": options["exclude_self"] and n == m}
    whole, own = dict(options), dict(options, group=group)
    if draw.random() < 0.4:
        whole["batch"], whole["key_batch"] = (torch.randint(4, (x,)).sort().values for x in (n, m))
        own |= {"batch": whole["batch"][rows], "key_batch": whole["key_batch"][keys]}
    shards = q[..., rows, :], key[..., keys, :], v[..., keys, :]

    if len(lead) < 2:
        ours, one = distributed.topk(*shards[:2], k, **own), gk.topk(q, key, k, **whole)
        assert torch.equal(ours.indices, one.indices[..., rows, :]), seed
        assert_close(ours.values, one.values[..., rows, :])
        assert ours.size == (rows.stop - rows.start, m)

    rule = {"normalize": draw.choice(["softmax", "sparsemax"]), "enable_gqa": len(lead) == 2}
    ours = distributed.topk_attention(*shards, k, **own, **rule)
    one = gk.topk_attention(q, key, v, k, **whole, **rule)
    assert_close(ours, one[..., rows, :])
    direction = torch.randn_like(one)
    grads = torch.autograd.grad(ours, leaves, direction[..., rows, :], materialize_grads=True)
    wanted = torch.autograd.grad(one, leaves, direction, materialize_grads=True)
    for grad, full, part in zip(grads, wanted, (rows, keys, keys), strict=False):
        assert_close(grad[..., part, :], full[..., part, :])  # with no reduction
    assert_close([summed(grad, group) for grad in grads[3:]], list(wanted[3:]))


def hard_inputs():
    draw = random.Random(1)
    same, rows = torch.ones(12, 3), cut(12, draw)
    wanted = torch.tensor([[j for j in range(4) if j != i][:3] for i in range(12)])
    top = distributed.topk(same[rows], same[rows], 3, "l2", exclude_self=True)
    assert torch.equal(top.indices, wanted[rows])

    # NaN ranks first, and a score of -inf is a neighbour still, ahead of the padding.
    key = torch.tensor([[-inf], [1], [nan], [-inf], [-0.0], [inf], [0], [-nan], [-inf]])
    for _ in range(5):
        rows = cut(9, draw)
        ours = distributed.topk(torch.ones(9, 1)[rows], key[rows], 9, is_causal=True)
        one = gk.topk(torch.ones(9, 1), key, 9, is_causal=True)
        assert_close(tuple(ours), tuple(x[rows] for x in one), equal_nan=True)

    # Large enough for the kernels' screen, which must not change a bit.
    for dtype in (torch.float32, torch.bfloat16):
        x, rows = torch.randn(3000, 32).to(dtype), cut(3000, draw)
        ours, one = distributed.topk(x[rows], x[rows], 5, "l2"), gk.topk(x, x, 5, "l2")
        assert_close(tuple(ours), tuple(y[rows] for y in one), rtol=0, atol=0)


def convolution_on_the_learned_graph():
    x, rows = torch.randn(30, 4, dtype=F64, requires_grad=True), cut(30, random.Random(4))
    top = distributed.topk(x[rows], x[rows], 4, "cosine", exclude_self=True)
    out = distributed.aggregate(top.values.softmax(-1), top.indices, x[rows])
    wanted = reference.topk_attention(x, x, x, 4, "cosine", exclude_self=True)
    assert_close(out, wanted[rows])
    assert_close(top.softmax() @ x, wanted[rows])
    grads = [torch.autograd.grad(y.sin().sum(), x)[0] for y in (out, wanted)]
    assert_close(summed(grads[0]), grads[1])

    weights = top.values.detach()
    for frozen in (0, 1):  # only one of the two wants a gradient
        inputs = [y.detach().requires_grad_(i != frozen) for i, y in enumerate((weights, x[rows]))]
        distributed.aggregate(inputs[0], top.indices, inputs[1]).sum().backward()
        counts = summed(
            torch.zeros(30, dtype=F64).index_add(0, top.indices.flatten(), weights.flatten())
        )
        wanted = counts[rows, None].expand(-1, 4) if frozen == 0 else x.sum(1)[top.indices]
        assert_close(inputs[1 - frozen].grad, wanted)


def no_rank_holds_every_row():
    ring, seen = Ring(None, [10] * dist.get_world_size()), []
    own = torch.arange(10.0)[:, None] + 10 * ring.rank
    ring.circulate([own], lambda start, block: seen.append((start, block[0].flatten())) or ())
    assert all(rows[0] == start for start, rows in seen)
    assert sorted(torch.cat([rows for _, rows in seen]).tolist()) == list(range(ring.starts[-1]))
    assert max(len(rows) for _, rows in seen[1:]) == 5


def mistakes_raise_on_every_rank():
    x, odd = torch.ones(4, 2), dist.get_rank() == 1
    with pytest.raises(ValueError, match="k must" if odd else "rank 1 was given a bad argument"):
        distributed.topk(x, x, 0 if odd else 2)
    for y, k in ((x, 2 + odd), (x.repeat(1, 1 + odd), 2), (x.clone().requires_grad_(odd), 2)):
        with pytest.raises(ValueError, match="the same call"):
            distributed.topk(y, y, k)
    with pytest.raises(ValueError, match="sorted across the ranks"):
        distributed.topk(x, x, 2, batch=torch.tensor([0, 0, 1, 1]))
    with pytest.raises(IndexError, match="indices must be below"):
        distributed.aggregate(x, torch.full((4, 2), 99 * odd), x)
    assert distributed.topk(x, x, 2).indices.tolist() == [[0, 1]] * 4


def all_checks():
    merge.ENTRIES = 64
    for seed in range(35):
        random_case(seed)
    hard_inputs()
    convolution_on_the_learned_graph()
    no_rank_holds_every_row()
    mistakes_raise_on_every_rank()
    for members in ([0, dist.get_world_size() - 1], [1]):
        group = dist.new_group(members)
        for seed in range(7) if dist.get_rank() in members else ():
            random_case(100 + seed, group)


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_same_as_one_process(ranks):
    assert launch(all_checks, ranks) == [0] * ranks


def memory_falls():
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: a freed tensor leaves at once

    def peak(group, ranks):
        x = torch.randn(9000 // ranks, 512, requires_grad=True)
        batch = (torch.arange(len(x)) + len(x) * dist.get_rank(group)) // 100
        step = partial(distributed.topk_attention, x, x, x, 8, batch=batch, group=group)
        return [peak_extra_mb(lambda: torch.autograd.grad(step().sum(), x)) for _ in range(2)][1]

    peaks = []
    for ranks in (1, 2, 3):
        group = dist.new_group(list(range(ranks)))
        peaks += [peak(group, ranks)] if dist.get_rank() < ranks else []
    # A lone rank needs no buffer for a visiting block, so the first fall is the smaller.
    assert None in peaks or all(b < 0.95 * a for a, b in pairwise(peaks)), peaks


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset its high-water mark")
def test_memory_falls_with_the_ranks():
    assert launch(memory_falls, 3) == [0] * 3


def one_rank_dies(step):
    x = torch.randn(50, 4, requires_grad=True)
    if dist.get_rank() == 1:
        setattr(functions, step, lambda *_: os._exit(9))
    with pytest.raises(RuntimeError):
        distributed.topk_attention(x, x, x, 3).sum().backward()
    os._exit(7)


@pytest.mark.parametrize("step", ["run_selection", "merge_into", "pair_gradients"])
def test_a_rank_that_dies_ends_the_others(step):
    assert launch(partial(one_rank_dies, step), 3) == [7, 9, 7]


def example():
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sharded.py"))["main"]
    assert main(nodes=401, steps=20) > 0.8


def test_the_example_learns():
    assert launch(example, 2, join=False) == [0, 0]


def test_a_process_group_is_needed():
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.topk(torch.ones(2, 2), torch.ones(2, 2), 1)
