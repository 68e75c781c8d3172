"""Attention, forward and backward, beside what users run today; and how it scales."""

import pytest
import torch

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


def test_200_000_nodes(measure):
    call = both_passes(lambda *x: gk.topk_attention(*x, 8), leaves(200_000, 32))
    measure(call, "scaling", "attention both ways, n=200,000, d=32, k=8", OURS)


@pytest.mark.parametrize("n", [100_000, 1_000_000])
def test_additive_is_linear(measure, n):
    module = gk.SparseTopKAttention(8, gk.scores.Additive(32))
    call = both_passes(module, leaves(n, 32))
    measure(call, "scaling", f"Additive attention both ways, n={n:,}, d=32, k=8", OURS)
