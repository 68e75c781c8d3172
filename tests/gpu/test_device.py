"""What only a real GPU can show. `bench/gpu.py` runs these."""

import pytest
import torch
from torch.testing import assert_close

import gsl_kernels as gk
from gpu import features
from gsl_kernels import reference
from ops.gpu_targets import TARGETS
from ops.oracle import check_topk

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("backend", sorted({target.backend for target in TARGETS})),
]


def leaves(n, device="cuda"):
    return [torch.randn(n, 64, device=device, requires_grad=True) for _ in range(3)]


def step(inputs, backend, **options):
    out = gk.topk_attention(*inputs, 16, backend=backend, **options)
    return out, *torch.autograd.grad(out, inputs, out)


def check_some_rows(top, query, key, k, score, rows):
    part = gk.TopK(top.values[rows].cpu(), top.indices[rows].cpu(), None, top.size)
    check_topk(part, query[rows].cpu(), key.cpu(), k, score)


@pytest.mark.parametrize("score", ["dot", "l2"])
@pytest.mark.parametrize("kind", features.KINDS)
def test_large_inputs_are_exact_and_repeatable(backend, kind, score):
    x = kind(20_011).cuda()
    top, again = (gk.topk(x, x, 16, score, backend=backend) for _ in range(2))
    assert torch.equal(top.indices, again.indices) and torch.equal(top.values, again.values)
    check_some_rows(top, x, x, 16, score, torch.arange(0, len(x), 1000))


@pytest.mark.parametrize("n", [3, 4000])
def test_blocks_that_share_keys_meet_in_any_order(backend, n):
    """Three queries share out their keys in the scan. Of many, three overflow into its queue."""
    query, key = (torch.randn(rows, 64, device="cuda") for rows in (n, 100_000))
    query[:3] = 9 + 1e-4 * query[:3]
    key[::8] = 9
    first, *others = (gk.topk(query, key, 16, "l2", backend=backend) for _ in range(50))
    assert all(torch.equal(top.indices, first.indices) for top in others)
    assert (first.indices[:3].cpu() == 8 * torch.arange(16)).all()


@pytest.mark.parametrize("n", [200, 9000])
def test_graph_replay(backend, n):
    inputs, ptr = leaves(n), torch.tensor([0, 7, n // 3, n], device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(inputs, backend, ptr=ptr)
    with torch.cuda.graph(graph, stream=side):
        captured = [x.detach() for x in step(inputs, backend, ptr=ptr)]
    for x in inputs:
        x.detach().normal_()
    ptr[2] = n // 2
    graph.replay()
    assert_close(captured, list(step(inputs, backend, ptr=ptr)), rtol=1e-4, atol=1e-4)


def test_a_side_stream(backend):
    inputs = leaves(9000)
    want = step(inputs, backend)
    late = [torch.zeros_like(x, requires_grad=True) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would read the zeros
        for x, source in zip(late, inputs, strict=True):
            x.detach().copy_(source.detach())
        got = step(late, backend)
    torch.cuda.synchronize()
    assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("score", ["l2", "additive"])
def test_the_host_never_waits(backend, score):
    inputs, ptr = leaves(9000), torch.tensor([0, 50, 9000], device="cuda")
    score = gk.scores.Additive(64).cuda() if score == "additive" else score
    step(inputs, backend, ptr=ptr, score=score)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, *_ = step(inputs, backend, ptr=ptr, score=score)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.isfinite().all()


def repeated(run, *args):
    """The result in deterministic mode, which a second run must match bit for bit."""
    torch.use_deterministic_algorithms(True)
    try:
        first, second = run(*args), run(*args)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(first, second, rtol=0, atol=0)
    return first


def test_deterministic_gradients(backend):
    inputs = leaves(9000)
    first = repeated(step, inputs, backend)
    assert_close(first, step(inputs, backend), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(backend):
    inputs = leaves(9000)
    moved = [x.detach().to("cuda:1").requires_grad_() for x in inputs]
    got, want = step(moved, backend), step(inputs, backend)
    assert_close(got, want, check_device=False, rtol=1e-4, atol=1e-4)
    assert got[0].device.index == 1 and torch.cuda.current_device() == 0


def test_more_than_2_to_the_31_elements(backend):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB")
    key = torch.randn(2**24 + 5000, 128, dtype=torch.float16, device="cuda")
    query = key[-40:]
    top = gk.topk(query, key, 2, "l2", backend=backend)
    assert top.indices[:, 0].tolist() == list(range(len(key) - 40, len(key)))
    assert torch.equal(gk.topk_attention(query, key, key, 1, score="l2", backend=backend), query)


def threshold_step(inputs, backend):
    query, key, x = inputs
    graph = gk.threshold_graph(query, key, 0.0, "dot", store=False, backend=backend)
    out = graph @ x
    return out, *torch.autograd.grad(out, inputs, x)


def test_a_threshold_graph_is_exact_and_never_waits(backend):
    """Small integers keep every sum exact, in whatever order."""
    inputs = [x.detach().round().requires_grad_() for x in leaves(3001)]
    threshold_step(inputs, backend)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = threshold_step(inputs, backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    out = reference.threshold_graph(*inputs[:2], 0.0, "dot") @ inputs[2].double()
    want = out.float(), *torch.autograd.grad(out, inputs, inputs[2].double())
    assert_close(got, want, rtol=0, atol=0)


def test_a_threshold_graph_repeats_on_request(backend):
    repeated(threshold_step, leaves(3001), backend)


@pytest.mark.parametrize(("score", "sparse"), [("dot", False), ("l2", False), ("dot", True)])
def test_a_score_has_the_same_bits_in_every_kernel(backend, score, sparse):
    sides = [torch.randn(500, 100, device="cuda").relu() for _ in range(2)]
    sides = [x.to_sparse() if sparse else x for x in sides]
    graph = gk.threshold_graph(*sides, -torch.inf, score, store=False, backend=backend)
    eye, listed = torch.eye(500, device="cuda"), graph.to_dense()
    assert torch.equal(graph @ eye, listed) and torch.equal(graph.T @ eye, listed.T)


@pytest.mark.parametrize("width", [1433, 10**8])
def test_many_sparse_keys(backend, width):
    x = (torch.rand(20_011, 1433, device="cuda") < 0.0127).float()
    index = x.nonzero().T * torch.tensor([[1], [width // 1433]], device="cuda")
    words = torch.sparse_coo_tensor(index, x[x > 0], (len(x), width))
    got, want = (gk.topk(y, y, 16, backend=backend) for y in (words, x))
    assert torch.equal(got.indices, want.indices) and torch.equal(got.values, want.values)
