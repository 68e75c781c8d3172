"""The ops as citizens of torch: tracing, transforms, autocast, threads and processes."""

import copy
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import gsl_kernels as gk
from gpu import interpreter
from gsl_kernels import backends
from gsl_kernels.backends import chunked
from gsl_models.memory import peak_extra_mb
from ops.gpu_targets import DEVICE, running
from ops.oracle import SCORES, make_score


class Recorder(TorchDispatchMode):
    """Keeps one call of each of our ops for each combination of arguments present."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "gsl_kernels":
            self.calls[(op, *(x is None for x in args))] = args
        return op(*args, **(kwargs or {}))


@pytest.fixture
def triton():
    if not interpreter.AVAILABLE:
        pytest.skip("needs Triton")
    with running("triton"):
        yield


@pytest.mark.usefixtures("triton")
def test_opcheck_of_every_op():
    x = torch.randn(2, 7, 3, requires_grad=True)
    options = {"batch": torch.arange(7) // 4, "rows": torch.tensor([5, 1])}
    with Recorder() as recorder:
        gk.topk_attention(x, x, x, 3, score=gk.scores.GATv2(3), **options).sum().backward()
        (gk.topk(x, x, 9, "cosine", attn_mask=torch.randn(7, 7)).softmax() @ x).sum().backward()
        (gk.threshold_graph(x, x, 0.0, store=False) @ x.flatten(0, 1)).sum().backward()
        (gk.threshold_graph(x[0], x[0], -torch.inf) @ x[1]).sum().backward()
        gk.knn_graph(x[0], 3)
        gk.radius_graph(x[0], 2.0, options["batch"])
        gk.nearest(x[0], x[1, gk.fps(x[1], options["batch"])])
        gk.topk(x, x, 3, recall=0.9, start=torch.zeros(2, 7, 1).long()).values.sum().backward()
        gk.TopKMultiheadAttention(3, 1, k=2)(*[x[0]] * 3, attn_mask=torch.eye(7).bool())
        sparse = x[0].relu().to_sparse()
        gk.topk(sparse, sparse, 3)
        gk.threshold_graph(sparse, sparse, 0.0, store=True).degree().sum().backward()
        y = x.detach().to(DEVICE).requires_grad_()  # only a GPU has one op for the backward pass
        gk.topk_attention(y, y, y, 3, backend="triton").sum().backward()
    registered = torch._C._dispatch_get_all_op_names()
    ours = {name for name in registered if name.startswith("gsl_kernels::")}
    assert {op.name() for op, *_ in recorder.calls} == ours
    for (op, *_), args in recorder.calls.items():
        torch.library.opcheck(op, tree_map_only(torch.Tensor, torch.Tensor.detach, args))


@pytest.mark.parametrize("name", SCORES)
def test_compile_makes_one_graph_for_batches_of_changing_size(name):
    torch.compiler.reset()
    attention = gk.SparseTopKAttention(4, make_score(name, 6))

    def model(x, batch, rows):
        out = attention(x, x, x, batch=batch, rows=rows)
        if name != "l2":
            return out
        top = gk.topk(x, x, 3, name, batch=batch, exclude_self=True)
        return out + (top.values * gk.edge_scores(x, x, top.indices, name)).sum(1, keepdim=True)

    # Graph breaks and guards arise in Dynamo. The later stages are slow, and treat all ops alike.
    compiler = {"dot": "inductor", "GATv2": "aot_eager"}.get(name, "eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in (20, 35, 50):
            x = torch.randn(n, 6, requires_grad=True)
            inputs = x, torch.arange(n) // 5, torch.randperm(n)[: n // 2]
            results = [f(*inputs) for f in (compiled, model)]
            assert_close(*results)
            assert_close(*(torch.autograd.grad(y.sum(), x) for y in results), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", SCORES)
def test_autocast_changes_the_output_dtype_but_not_the_ranking(name):
    x, score = torch.randn(30, 8, requires_grad=True), make_score(name, 8)
    want = gk.topk(x, x, 4, score)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(gk.topk(x, x, 4, score).values, want.values)
        out = gk.topk_attention(x, x.bfloat16(), x, 4, score=score)
        out.sum().backward()
    assert out.dtype == torch.bfloat16 and x.grad.isfinite().all()


@pytest.mark.parametrize("in_dims", [(0, 0, 0), (1, None, None), (None, 0, None), (None, None, 2)])
@pytest.mark.parametrize("name", ["dot", "l2", "Additive", "GATv2"])
def test_vmap_of_grad(name, in_dims):
    score, mask = make_score(name, 4, torch.float64), torch.rand(6, 6) < 0.8

    def loss(*inputs):
        options = {"attn_mask": mask, "batch": torch.arange(6) // 4, "rows": torch.tensor([5, 0])}
        return gk.topk_attention(*inputs, 3, score=score, **options).square().sum()

    shared = torch.randn(3, 2, 6, 4, dtype=torch.float64)
    samples = [
        [
            (x if dim is None else torch.randn_like(x))
            for x, dim in zip(shared, in_dims, strict=True)
        ]
        for _ in range(5)
    ]
    stacked = [
        column[0] if dim is None else torch.stack(column, dim)
        for column, dim in zip(zip(*samples, strict=True), in_dims, strict=True)
    ]
    got = torch.vmap(torch.func.grad(loss, (0, 1, 2)), in_dims)(*stacked)
    for i, sample in enumerate(samples):
        sample = [x.clone().requires_grad_() for x in sample]
        assert_close([x[i] for x in got], list(torch.autograd.grad(loss(*sample), sample)))


def test_backward_through_vmap():
    x = torch.randn(3, 6, 4, requires_grad=True)

    def attend(x):
        return gk.topk_attention(x, x, x, 2)

    assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (torch.vmap(attend), attend)))


def test_compiled_vmap():
    x = torch.randn(3, 6, 4, requires_grad=True)
    mapped = torch.vmap(lambda x: gk.topk_attention(x, x, x, 2))
    compiled = torch.compile(mapped, fullgraph=True, backend="aot_eager")
    assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (compiled, mapped)))


def test_forward_mode_raises_rather_than_giving_zeros():
    x = torch.randn(6, 4)
    with pytest.raises(NotImplementedError):
        torch.func.jvp(lambda x: gk.topk(x, x, 2).values, (x,), (x,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        gk.topk(torch.autograd.forward_ad.make_dual(x, x), x, 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(reentrant):
    def gradient(wrap):
        torch.manual_seed(1)
        x = torch.randn(20, 4, requires_grad=True)
        wrap(lambda x: gk.topk_attention(x, x, x, 5, dropout_p=0.5), x).square().sum().backward()
        return x.grad

    got = gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    assert_close(got, gradient(lambda f, x: f(x)))


@pytest.mark.parametrize("name", SCORES)
def test_meta_tensors(name):
    with torch.device("meta"):
        x = torch.empty(2, 9, 4, requires_grad=True)
        options = {"batch": torch.empty(9, dtype=torch.int64), "rows": torch.arange(3)}
        out = gk.topk_attention(x, x, x, 3, score=make_score(name, 4), **options)
    out.sum().backward()
    assert out.is_meta and out.shape == x.grad.shape == x.shape


def test_a_device_with_no_kernel_gets_the_chunked_path_and_holds_no_matrix(monkeypatch):
    assert backends.resolve("auto", torch.device("mps")) is chunked
    monkeypatch.setattr(chunked, "CHUNK", 1 << 16)

    def peak(n):
        x = torch.randn(n, 4, requires_grad=True)
        return peak_extra_mb(
            lambda: gk.topk_attention(x, x, x, 4, backend="chunked").sum().backward()
        )

    peak(200)  # loads the code
    assert (peak(2048) or 0) < 8  # the matrix has 16 MB


def test_module_state_and_copies():
    module, x = gk.SparseTopKAttention(3, gk.scores.GATv2(4)), torch.randn(9, 4)
    loaded = gk.SparseTopKAttention(3, gk.scores.GATv2(4))
    loaded.load_state_dict(module.state_dict())
    for other in (loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(other(x, x, x), module(x, x, x))


def test_modules_pickled_whole_by_the_first_release():
    saved = torch.load(
        Path(__file__).with_name("fixtures") / "modules-0.1.0.pt", weights_only=False
    )
    x, (attention, attended), (multihead, mixed) = saved.values()
    assert_close((attention(x, x, x), multihead(x, x, x)[0]), (attended, mixed))


def neighbours(x):
    return gk.topk(x, x, 5, "l2").indices


def test_python_threads_and_forked_workers():
    clouds = list(torch.randn(8, 700, 12))
    want = [neighbours(x) for x in clouds]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(neighbours, clouds)), want)
    workers = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    assert_close(list(DataLoader(clouds, None, collate_fn=neighbours, **workers)), want)


def test_ctrl_c_stops_a_long_call():
    x = torch.randn(3_000_000, 16)  # 10¹³ pairs: it would not end by itself
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            gk.topk(x, x, 1, gk.scores.WeightedL1(16))
    finally:
        signal.signal(signal.SIGINT, before)
