"""The weights that `TopKMultiheadAttention` returns act as the dense tensor that they stand for."""

import copy
import pickle
import weakref
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

import gsl_kernels as gk


@pytest.fixture
def attention():
    return gk.TopKMultiheadAttention(8, 2, batch_first=True, k=2, dtype=torch.float64)


@pytest.fixture
def x():
    return torch.randn(2, 40, 8, dtype=torch.float64, requires_grad=True)


def unread(attention, x):
    weights = attention(x[:, :30], x, x)[1]
    assert type(weights) is not torch.Tensor
    return weights


def dense(attention, x):
    """The same weights, in plain torch."""
    query, key, _ = nn.functional.linear(x, attention.in_proj_weight).view(2, 40, 3, 2, 4).unbind(2)
    scores = torch.einsum("bnhd,bmhd->bhnm", query[:, :30], key) / 2
    return scores.masked_fill(scores < scores.topk(2)[0][..., 1:], -torch.inf).softmax(-1).mean(1)


def after(edit):
    """The tensor itself, once `edit` has run on it."""

    def use(weights):
        edit(weights)
        return weights

    return use


def assigned_to_data(weights):
    other = torch.zeros(1, dtype=weights.dtype)
    other.data = weights
    return other


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


USES = {
    "from_dlpack": torch.from_dlpack,
    "share_memory_": after(lambda w: w.share_memory_()),
    "data =": after(lambda w: setattr(w, "data", torch.ones(3, dtype=w.dtype))),
    "transpose_": after(lambda w: w.transpose_(1, 2)),
    "unsqueeze_": after(lambda w: w.unsqueeze_(0)),
    "resize_": after(lambda w: w.resize_(7)),
    "setitem": after(lambda w: w.__setitem__(0, 1)),
    "edit through numpy": after(lambda w: w.numpy().fill(2)),
    "out=": after(lambda w: torch.ones(w.shape, dtype=w.dtype, out=w)),
    "Parameter": nn.Parameter,
    "data": lambda w: w.data,
    "storage": lambda w: torch.empty(0, dtype=w.dtype).set_(w.untyped_storage()),
    "set_": lambda w: torch.empty(0, dtype=w.dtype).set_(w),
    "tensor": torch.tensor,
    "as_tensor": lambda w: torch.as_tensor(w, dtype=torch.float32),
    "asarray": torch.asarray,
    "numpy": lambda w: torch.from_numpy(w.cpu().numpy()),
    "tolist": lambda w: torch.tensor(w.tolist()),
    "layout": lambda w: torch.tensor([w.is_sparse, w.layout == torch.strided, *w.stride()]),
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "deepcopy": lambda w: copy.deepcopy([w, w])[1],
    "copy": copy.copy,
    "to": lambda w: w.to("cpu").to(torch.float32),
    "to_sparse": lambda w: w.to_sparse().to_dense(),
    "edit, to_sparse": lambda w: w.mul_(2).to_sparse().to_dense(),
    "stack": lambda w: torch.stack([w, w]),
    "weak reference": lambda w: (weakref.ref(w), w.transpose_(0, 1), w)[-1],
    "vmap": torch.vmap(torch.sin),
    "compile": lambda w: torch.compile(lambda w: w.sin() + 1, backend="aot_eager")(w),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_any_use_gives_torchs_result(use, mode, attention, x):
    with mode():
        assert_close(USES[use](unread(attention, x)), USES[use](dense(attention, x)))


@pytest.mark.parametrize("use", [assigned_to_data, lambda w: torch.from_dlpack(to_dlpack(w))])
@torch.no_grad()
def test_taking_the_memory_of_unread_weights_raises_or_is_right(use, attention, x):
    weights = unread(attention, x)
    with suppress(RuntimeError, BufferError):
        assert_close(use(weights), dense(attention, x))
    weights.sum()
    assert_close(use(weights), dense(attention, x))


def test_attention_inside_a_vmap_over_something_else(attention, x):
    scaled = torch.vmap(lambda scale: scale * attention(x[:, :30], x, x)[1])(torch.ones(3))
    assert_close(scaled[2], dense(attention, x))


def read_without_gradient_first(weights):
    with torch.inference_mode():
        weights.sum()
    return weights


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w,
        Square.apply,
        after(lambda w: w.mul_(3)),
        read_without_gradient_first,
        lambda w: checkpoint(torch.sin, w, use_reentrant=True),
        lambda w: checkpoint(torch.sin, w, use_reentrant=False),
    ],
)
@pytest.mark.parametrize("route", ["plain", "backward hook", "checkpoint"])
def test_gradients_pass_through_the_weights(use, route, attention, x):
    direction = torch.randn(2, 30, 40, dtype=torch.float64)
    use(dense(attention, x)).backward(direction)
    wanted, x.grad = x.grad, None
    if route == "backward hook":
        attention.register_full_backward_hook(lambda *_: None)
        weights = attention(x[:, :30], x, x)[1].clone()
    elif route == "checkpoint":
        weights = checkpoint(unread, attention, x, use_reentrant=True)
    else:
        weights = unread(attention, x)
    use(weights).backward(direction)
    assert_close(x.grad, wanted)
