"""What happens between a public op and a kernel: unit rows, and the way past the dispatcher."""

from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_kernels.primitives.unit_rows import unit_rows, unit_rows_formula
from ops.targets import CPU_TARGETS


@pytest.mark.parametrize("target", CPU_TARGETS, ids=lambda target: target.name)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    shape=st.tuples(st.integers(0, 3), st.integers(0, 9), st.integers(0, 70)),
    size=st.sampled_from([1e-40, 1e-25, 1.0, 1e25]),
    odd=st.sampled_from([0.0, inf, nan]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_unit_rows_equal_the_formula(target, shape, size, odd, dtype):
    x = torch.randn(shape[::-1], dtype=dtype).permute(2, 1, 0) * size
    x[:, :2] = 0
    x[:, 1::3, -1:] = odd
    with target.active():
        got = unit_rows(x)
    assert_close(got, unit_rows_formula(x.double()).to(dtype), equal_nan=True)


def test_unit_rows_have_two_derivatives():
    x = torch.randn(4, 5, dtype=torch.float64, requires_grad=True)
    assert gradcheck(unit_rows, x) and gradgradcheck(unit_rows, x)


def test_tensors_whose_memory_is_not_their_value():
    negated = torch.tensor([[2j]]).conj().imag
    assert gk.topk(negated, torch.ones(1, 1), 1).values.item() == -2

    x = torch.randn(5, 3, requires_grad=True)
    gk.topk_attention(x, x, x, 2).sgn().sum().backward()  # its gradient is a zero with no memory
    assert not x.grad.any()


def test_profilers_and_function_modes_see_the_op():
    seen = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    x = torch.randn(5, 3)
    with Recorder():
        gk.topk(x, x, 2)
    assert torch.ops.gsl_kernels.select.default in seen
    with torch.autograd.profiler.profile() as profile:
        gk.topk(x, x, 2)
    assert "gsl_kernels::select" in {event.name for event in profile.function_events}


def test_vmap_maps_tensors_inside_lists():
    def smooth(x):
        return gk.threshold_graph(x, x, 0.0) @ x

    x = torch.randn(6, 3, 4)
    assert_close(torch.vmap(smooth, 1)(x), torch.stack([smooth(own) for own in x.unbind(1)]))


def test_tensors_inside_lists_reach_the_dispatcher():
    negated = torch.tensor([[2j]]).conj().imag
    graph = gk.threshold_graph(torch.ones(1, 1), torch.ones(1, 1), 0.0, store=False)
    assert (graph @ negated).item() == -2
