"""Attention, forward and backward, beside what users run today; and how it scales."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import gsl_kernels as gk
import inputs
import peers
from peers import OURS

SHAPES = [(500, 64, 16), (2000, 64, 16), (8000, 64, 16), (5000, 128, 32), (6000, 24, 6)]


def leaves(n, d):
    return [torch.randn(n, d, requires_grad=True) for _ in range(3)]


def both_passes(attend, tensors):
    grad = torch.randn_like(tensors[0])

    def run():
        out = attend(*tensors)
        return torch.autograd.grad(out, tensors, grad[: len(out)])

    return run


def draw_shape(config, n, d, k):
    factor, d, k = inputs.draw(config, 1000, d, k)
    return n * factor // 1000, d, k


@pytest.mark.parametrize("name", [OURS, *peers.ATTENTION])
@pytest.mark.parametrize(
    ("shape", "mode"),
    [(shape, "both passes") for shape in SHAPES] + [(SHAPES[2], "forward"), (SHAPES[2], "rows")],
    ids=str,
)
def test_attention(measure, pytestconfig, shape, mode, name):
    n, d, k = draw_shape(pytestconfig, *shape)
    tensors, rows = leaves(n, d), torch.randperm(n)[: n // 10] if mode == "rows" else None
    module = gk.SparseTopKAttention(k)

    def attend(query, key, value):
        if name == OURS:
            return module(query, key, value, rows=rows)
        return peers.ATTENTION[name](query if rows is None else query[rows], key, value, k)

    call = both_passes(attend, tensors)
    if mode == "forward":
        call = torch.no_grad()(lambda: attend(*tensors))
    note = {"both passes": "", "forward": ", forward only", "rows": ", a tenth of the rows"}[mode]
    curve = n if mode == "both passes" and shape[1:] == SHAPES[0][1:] else None
    measure(call, "attention", f"n={n:,}, d={d}, k={k}{note}", name, curve=curve)


SEQUENCES = [(32, 128, 64), (16, 256, 32), (8, 512, 128), (32, 1024, 64), (2, 4096, 64)]
"""Heads, tokens and features."""


@pytest.mark.parametrize("name", [OURS, "SDPA"])
@pytest.mark.parametrize("passes", ["forward", "both ways"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", SEQUENCES, ids=str)
def test_an_eighth_of_the_keys(measure, pytestconfig, shape, causal, passes, name):
    heads, (n,), d = shape[0], inputs.draw(pytestconfig, shape[1]), shape[2]
    tensors = [torch.randn(1, heads, n, d, requires_grad=passes != "forward") for _ in "qkv"]
    own = partial(gk.topk_attention, k=n // 8)
    attend = partial(own if name == OURS else scaled_dot_product_attention, is_causal=causal)
    call = partial(attend, *tensors) if passes == "forward" else both_passes(attend, tensors)
    case = f"{heads} × {n:,}, d={d}, k={n // 8}{', causal' * causal}"
    measure(call, f"an eighth, {passes}", case, name)


STEPS = [  # heads, heads of keys, keys, features and k
    (8, 8, 512, 64, 16),
    (8, 8, 4096, 64, 16),
    (8, 8, 4096, 64, 128),
    (8, 8, 4096, 64, 512),
    (12, 12, 16_384, 64, 64),
    (32, 8, 4096, 128, 64),
]


@pytest.mark.parametrize("name", [OURS, "SDPA"])
@pytest.mark.parametrize("shape", STEPS, ids=str)
def test_decoding(measure, pytestconfig, shape, name):
    heads, key_heads, m, d, k = shape
    m, k = inputs.draw(pytestconfig, m, k)
    tensors = torch.randn(1, heads, 1, d), *torch.randn(2, 1, key_heads, m, d)
    attend = partial(gk.topk_attention, k=k) if name == OURS else scaled_dot_product_attention
    call = partial(attend, *tensors, enable_gqa=heads != key_heads)
    shared = f" on {key_heads}" * (heads != key_heads)
    measure(call, "decoding", f"{heads} heads{shared}, {m:,} keys, d={d}, k={k}", name)


@pytest.mark.parametrize("name", [OURS, "padded dense top-k"])
def test_small_graphs(measure, pytestconfig, name):
    d, k = inputs.draw(pytestconfig, 64, 8)
    batch = torch.repeat_interleave(torch.randint(15, 46, (128,)))
    attend = gk.topk_attention if name == OURS else peers.padded_attention
    call = both_passes(lambda *x: attend(*x, k, batch=batch), leaves(len(batch), d))
    measure(call, "batches", f"attention both ways, 128 graphs of about 30, d={d}, k={k}", name)


@pytest.mark.parametrize("mode", ["all rows", "a tenth of the rows", "one thread"])
def test_rows_and_threads(measure, pytestconfig, mode):
    n, d, k = draw_shape(pytestconfig, 20_000, 64, 16)
    rows = torch.randperm(n)[: n // 10] if "tenth" in mode else None
    call = both_passes(lambda *x: gk.topk_attention(*x, k, rows=rows), leaves(n, d))
    before = torch.get_num_threads()
    torch.set_num_threads(1 if mode == "one thread" else before)
    measure(call, "scaling", f"attention both ways, n={n:,}, d={d}, k={k}, {mode}", OURS)
    torch.set_num_threads(before)


@pytest.mark.parametrize("given", [False, True])
def test_given_edges(measure, pytestconfig, given):
    n, d, k = draw_shape(pytestconfig, 20_000, 64, 16)
    keep = torch.randint(n, (2, n * k)) if given else None
    call = both_passes(lambda *x: gk.topk_attention(*x, k, keep=keep), leaves(n, d))
    edges = "with as many given edges" if given else "with no given edges"
    measure(call, "scaling", f"attention both ways, n={n:,}, d={d}, k={k}, {edges}", OURS)


@pytest.mark.parametrize("groups", [0, 10, 2000])
def test_excluded_groups(measure, pytestconfig, groups):
    n, d, k = draw_shape(pytestconfig, 20_000, 64, 16)
    x = torch.randn(n, d)
    nearest = gk.topk(x, x[: max(groups, 1)], 1).indices[:, 0]  # so that a group holds similar rows
    ids = (nearest, nearest) if groups else None
    case = f"topk, n={n:,}, d={d}, k={k}, " + (
        f"{groups:,} groups excluded" if groups else "no groups"
    )
    measure(lambda: gk.topk(x, x, k, exclude_group=ids), "scaling", case, OURS)


def test_200_000_nodes(measure):
    call = both_passes(lambda *x: gk.topk_attention(*x, 8), leaves(200_000, 32))
    measure(call, "scaling", "attention both ways, n=200,000, d=32, k=8", OURS)


@pytest.mark.parametrize("n", [100_000, 1_000_000])
def test_additive_is_linear(measure, n):
    module = gk.SparseTopKAttention(8, gk.scores.Additive(32))
    call = both_passes(module, leaves(n, 32))
    measure(call, "scaling", f"Additive attention both ways, n={n:,}, d=32, k=8", OURS)
