"""With k at least the length, attention equals torch's own, for all its arguments."""

from math import inf

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import gsl_kernels as gk
from gsl_models.memory import peak_extra_mb

pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias")
BIASES = {"upper left": causal_upper_left, "lower right": causal_lower_right}
MASKS = [None, "causal", "bool", "float", "learned", "lowest", *BIASES]


def make_mask(kind, shape):
    hidden, values = torch.rand(shape) < 0.4, torch.randn(shape, dtype=torch.float64)
    if kind == "bool":
        return ~hidden
    values = values.masked_fill(hidden, torch.finfo(values.dtype).min if kind == "lowest" else -inf)
    return torch.nn.Parameter(values) if kind == "learned" else values


@st.composite
def calls(draw):
    """Tensors, other keywords, and the maker of a causal bias or None."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    n, m, d, d_value = (draw(st.integers(1, 7)) for _ in range(4))
    lead = draw(st.sampled_from([(), (4,), (2, 4), (2, 1, 4)]))
    grouped = bool(lead) and draw(st.booleans())
    key_lead = tuple(draw(st.sampled_from([size, 1])) for size in lead)
    key_lead = (*lead[:-1], draw(st.sampled_from([1, 2, 4]))) if grouped else key_lead
    shapes = (*lead, n, d), (*key_lead, m, d), (*key_lead, m, d_value)
    tensors = [torch.randn(shape[::-1], dtype=torch.float64) for shape in shapes]
    tensors = [x.permute(*reversed(range(x.dim()))).requires_grad_() for x in tensors]
    kind = draw(st.sampled_from(MASKS))
    if kind in ("bool", "float", "learned", "lowest"):
        full = (*lead, n, m)[draw(st.integers(0, len(lead))) :]
        tensors.append(make_mask(kind, [draw(st.sampled_from([size, 1])) for size in full]))
    options = {
        "is_causal": kind == "causal",
        "scale": draw(st.sampled_from([None, 0.01, 1, 3.5])),
        "dropout_p": draw(st.sampled_from([0.0, 0.0, 0.0, 1.0])),
        "enable_gqa": grouped,
    }
    if kind in BIASES:
        options["attn_mask"] = BIASES[kind](n, m)
    return tensors, options


class Attention(torch.nn.Module):
    def __init__(self, options):
        super().__init__()
        self.attention, self.options = gk.SparseTopKAttention(7), options

    def forward(self, *tensors):
        return self.attention(*tensors, **self.options)


def check(attend, tensors, options):
    want, got = scaled_dot_product_attention(*tensors, **options), attend(*tensors)
    assert_close(got, want)
    inputs, grad = [x for x in tensors if x.requires_grad], torch.randn_like(want)
    assert_close(*(torch.autograd.grad(out, inputs, grad) for out in (got, want)))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(calls())
def test_eager(call):
    check(Attention(call[1]), *call)


@settings(max_examples=20, derandomize=True, deadline=None, phases=[Phase.generate])
@given(calls())
def test_compiled(call):
    torch.compiler.reset()
    check(torch.compile(Attention(call[1]), fullgraph=True, backend="aot_eager"), *call)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(calls())
def test_exported(call):
    check(torch.export.export(Attention(call[1]), tuple(call[0])).module(), *call)


@pytest.mark.parametrize("bias", BIASES)
@pytest.mark.parametrize(("n", "m"), [(3, 11), (11, 3), (5, 5), (1, 9)])
def test_a_causal_bias_is_its_boolean_mask(ops, bias, n, m):
    query, key = torch.randn(2, n, 4), torch.randn(2, m, 4)
    mask = torch.ones(n, m, dtype=torch.bool).tril((m - n) * (bias == "lower right"))
    for options in ({}, {"is_causal": True}, {"rows": torch.tensor([n - 1])}):
        got = gk.topk(
            *map(ops.to, (query, key)), 3, attn_mask=BIASES[bias](n, m), backend=ops.backend,
            **{name: ops.to(x) for name, x in options.items()},
        )  # fmt: skip
        want = gk.topk(query, key, 3, attn_mask=mask, **options)
        assert_close([x.cpu() for x in got], list(want))


def test_a_causal_bias_builds_no_mask():
    query, key = torch.randn(10_000, 4), torch.randn(12_000, 4)  # a mask would take 120 MB
    bias = causal_lower_right(10_000, 12_000)
    assert (peak_extra_mb(lambda: gk.topk_attention(query, key, key, 4, bias)) or 0) < 40


class Placeholder(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        return super().__torch_function__(*args, **kwargs)


class Tagged(torch.Tensor):
    pass


def test_a_mask_whose_values_may_mean_nothing_is_refused():
    query, key, mask = torch.randn(3, 4), torch.randn(11, 4), torch.randn(3, 11)
    for bad in (
        causal_lower_right(4, 11),
        causal_lower_right(3, 11)[0],
        mask.as_subclass(Placeholder),
    ):
        with pytest.raises((TypeError, ValueError), match="attn_mask"):
            gk.topk_attention(query, key, key, 11, bad)
    got = gk.topk_attention(query, key, key, 11, mask.as_subclass(Tagged))
    assert_close(got, scaled_dot_product_attention(query, key, key, mask))
