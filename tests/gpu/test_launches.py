"""What the host launches for the shapes that people train with, at their full sizes."""

from math import inf

import pytest
import torch

import gsl_kernels as gk
from gpu.stand_in import launches

SCREEN = {"bins_kernel", "hits_kernel"}


def step(*shape, dtype=torch.bfloat16, k=16, **options):
    inputs = [torch.empty(shape, dtype=dtype, requires_grad=True) for _ in range(3)]
    grad = torch.empty(shape, dtype=dtype)

    def run():
        torch.autograd.grad(
            gk.topk_attention(*inputs, k, backend="triton", **options), inputs, grad
        )

    return launches(run)


def select(n, m, d, k=16, dtype=torch.float32, heads=(), **options):
    query, key = (torch.empty(*heads, rows, d, dtype=dtype) for rows in (n, m))
    return launches(lambda: gk.topk(query, key, k, backend="triton", **options))


def tritons(names):
    return [name for name in names if not name.startswith("aten::")]


def sizes(count, nodes):
    return torch.arange(count + 1) * nodes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_causal_attention_takes_few_launches(dtype):
    names = step(8, 8, 4096, 64, dtype=dtype, is_causal=True)
    assert len(tritons(names)) <= 10 and len(names) <= 15 and set(names) >= SCREEN


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("count", [128, 4096])
def test_small_graphs_take_few_launches(count, dtype):
    names = step(30 * count, 64, dtype=dtype, k=8, ptr=sizes(count, 30))
    assert tritons(names) == ["scan_kernel", "gradients_kernel"]
    assert len(names) <= 5


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("n", [32, 512, 2048])
def test_a_mask_changes_no_choice_of_kernel(n, is_causal):
    padding = torch.arange(n) < torch.randint(n, (4, 1, 1, 1))
    bias = torch.zeros(padding.shape, dtype=torch.bfloat16).masked_fill(~padding, -inf)
    plain = step(4, 8, n, 16, is_causal=is_causal)
    for mask in (padding, bias, torch.ones(n, n, dtype=torch.bool), torch.zeros(8, n, n)):
        assert step(4, 8, n, 16, is_causal=is_causal, attn_mask=mask) == plain
    assert (set(plain) >= SCREEN) == (n > 32)


def test_a_padded_layer_uses_tensor_cores():
    layer, x = gk.TopKMultiheadAttention(128, 8, k=16, backend="triton"), torch.zeros(1024, 4, 128)
    holes = torch.rand(4, 1024) < 0.2
    plain, padded = (
        tritons(launches(lambda mask=mask: layer(x, x, x, mask, need_weights=False)))
        for mask in (None, holes)
    )
    assert plain == padded and set(plain) >= SCREEN


ROUTES = {
    "many heads of 512 tokens": ((512, 512, 64), {"heads": (8, 8), "is_causal": True}, "hits"),
    "8 heads of 2,048 tokens": ((2048, 2048, 64), {"heads": (8,), "is_causal": True}, "hits"),
    "100 graphs of 500 nodes": ((50_000, 50_000, 64), {"ptr": sizes(100, 500)}, "hits"),
    "a medium graph": ((3000, 3000, 512), {}, "hits"),
    "few rows of many features": ((500, 500, 4096), {}, "sift"),
    "a large k": ((500, 2000, 8), {"k": 500}, "sift"),
    "float64": ((2000, 2000, 128), {"dtype": torch.float64}, "sift"),
    "one small graph": ((300, 300, 64), {}, "scan"),
    "one step of decoding": ((1, 32_768, 128), {"heads": (4, 32)}, "scan"),
}


@pytest.mark.parametrize("case", ROUTES)
def test_total_work_chooses_the_route(case):
    shape, options, kernel = ROUTES[case]
    names = tritons(select(*shape, **options))
    assert names == ["scan_kernel"] if kernel == "scan" else f"{kernel}_kernel" in names
