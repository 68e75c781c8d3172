"""The steps that save launches: spans, attention's output, and the backward pass."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gsl_kernels as gk
from gpu import interpreter
from gsl_kernels import reference
from gsl_kernels.backends.contracts import Selection, mean_span
from gsl_kernels.backends.triton import tuning
from gsl_kernels.primitives.lowering import Scope, lower_spans
from ops.gpu_targets import DEVICE, TARGETS, running
from ops.oracle import check_attention

backends = pytest.mark.parametrize(
    "ops", [x for x in TARGETS if x.name != "screen"], ids=lambda target: target.name
)
SIZES = torch.tensor([3, 0, 1, 37, 9])
PTR, BATCH = torch.cat((SIZES[:1] * 0, SIZES.cumsum(0))), torch.repeat_interleave(SIZES)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_spans_are_those_of_torch(data):
    sizes = data.draw(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1))
    options, dtype = {}, data.draw(st.sampled_from([torch.int64, torch.int32]))
    counts, ragged = torch.tensor([(1, 0), *sizes], device=DEVICE).T, data.draw(st.booleans())
    for side, own in zip(("", "key_"), counts, strict=True) if ragged else ():
        if data.draw(st.booleans()):
            options[f"{side}batch"] = torch.repeat_interleave(own).to(dtype)
        else:
            options[f"{side}ptr"] = torch.cat((own[:1] * 0, own.cumsum(0))).to(dtype)
    n, m = counts.sum(1).tolist()
    causal = not ragged or data.draw(st.booleans())
    scope = Scope(is_causal=causal, causal_offset=data.draw(st.integers(-3, 3)), **options)
    rows = torch.arange(0, n, 2, device=DEVICE) if data.draw(st.booleans()) else None
    with running("triton", spans=tuning.Tile(16, 1, 1, 1)):
        query = torch.empty(n, 0, device=DEVICE)
        got, want = (lower_spans(query, m, scope, rows, name) for name in ("triton", "chunked"))
    assert torch.equal(got, want)


def test_a_batch_tells_how_uneven_its_graphs_are():
    x, batch = torch.empty(100, 0, device=DEVICE), (torch.arange(100, device=DEVICE) - 89).relu()
    with running("triton"):
        spans = lower_spans(x, 100, Scope(batch=batch), None, "triton")
    assert mean_span(Selection("dot", x, x, spans=spans)) == (90 * 90 + 10) // 100


@backends
@pytest.mark.parametrize("score", ["dot", "l2"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]
)
def test_a_step_on_small_graphs(ops, launched, score, dtype, tolerance):
    shapes = (2, 50, 5), (1, 50, 5), (1, 50, 40)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    options = {"score": score, "exclude_self": True, "scale": 0.5}
    with running(ops.backend):
        out = ops.attention(*inputs, 6, ptr=PTR, **options)
        got = out, *torch.autograd.grad(out, inputs, grad := torch.randn_like(out))
    out = reference.topk_attention(*inputs, 6, batch=BATCH, **options)
    want = out.to(dtype), *torch.autograd.grad(out, inputs, grad.double())
    assert_close(got, want, rtol=tolerance, atol=tolerance)
    assert launched == ["scan_kernel", "gradients_kernel"] * (ops.name != "cuda")


@backends
def test_long_lists_and_wide_rows(ops):
    """The CUDA kernel sorts three times for 200 keys, and takes two edges a lane."""
    inputs = [torch.randn(n, d, requires_grad=True) for n, d in ((5, 70), (200, 70), (200, 3))]
    with running(ops.backend, small_keys=200):
        check_attention(ops, *inputs, 64, tolerance=1e-4)


@backends
def test_values_weights_and_output_may_all_have_gradients(ops, launched):
    def gradients(backend, device):
        x = leaf.to(device)
        out, values, _, weights = torch.ops.gsl_kernels.attend(
            *("dot", x, x, *[None] * 6, 0.5, 1.0, False, 4, x, x.dtype, None, backend)
        )
        top = gk.topk(x, x, 4, "l2", backend=backend).values
        return torch.autograd.grad(sum(y.sin().sum() for y in (out, values, weights, top)), leaf)

    leaf = torch.randn(12, 3, requires_grad=True)
    with running(ops.backend):
        assert_close(gradients(ops.backend, DEVICE), gradients("cpu", "cpu"), rtol=1e-4, atol=1e-4)
    assert launched.count("gradients_kernel") == 2


@backends
def test_a_nan_reaches_only_its_own_graph(ops):
    x = torch.randn(50, 4)
    x[0] = torch.nan
    with running(ops.backend):
        out = ops.attention(x.requires_grad_(), x, x, 5, ptr=PTR)
        (grad,) = torch.autograd.grad(out.sum(), x)
    assert all(y[:3].isnan().all() and y[3:].isfinite().all() for y in (out, grad))


@backends
@pytest.mark.skipif(interpreter.GPU, reason="a failed assertion would end the process's use of it")
@pytest.mark.parametrize("ptr", [[1, 9], [0, 8], [0, 5, 4, 9], [0]])
def test_a_bad_ptr_is_refused(monkeypatch, ops, ptr):
    x, ptr = torch.randn(9, 2), torch.tensor(ptr)
    with running(ops.backend):
        with pytest.raises(ValueError, match="ptr must be sorted"):
            ops.attention(x, x, x, 2, ptr=ptr)
        if ops.name == "triton":  # and by the kernel, if the host does not look
            monkeypatch.setattr("gsl_kernels.backends.triton.runs_on_host", lambda: False)
            with interpreter.asserting(), pytest.raises(Exception, match="ptr and key_ptr must"):
                ops.attention(x, x, x, 2, ptr=ptr)
