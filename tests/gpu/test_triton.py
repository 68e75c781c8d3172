"""Paths of the Triton back end that the conformance suite's small inputs do not reach."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import gsl_kernels as gk
from gpu import tunings
from gsl_kernels.backends import chunked, triton
from gsl_kernels.backends.contracts import Edges, EdgeSumJob
from gsl_kernels.backends.triton import tuning
from ops.gpu_targets import DEVICE, TARGETS, running
from ops.oracle import check_attention, check_same_as_reference, check_topk, make_score

ops = TARGETS[0]


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_small_ragged_graphs_take_one_scan(launched):
    x, batch = torch.randn(200, 8), torch.arange(200) // 23
    with running("triton"):
        check_topk(ops.topk(x, x, 4, "l2", batch=batch), x, x, 4, "l2", batch=batch)
    assert launched == ["spans_kernel", "scan_kernel"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_few_queries_share_out_the_keys(launched, dtype):
    query, key = torch.randint(-3, 4, (5, 3)).to(dtype), torch.randint(-3, 4, (2000, 3)).to(dtype)
    with running("triton", processors=8, split_keys=600):
        check_same_as_reference(ops, query, key, 6, score="l2", attn_mask=torch.rand(2000) < 0.5)
    assert launched == ["scan_kernel"]


@pytest.mark.parametrize(("ops", "panel_bytes"), [(ops, 0), (TARGETS[-1], 1 << 20)])
def test_sparse_features_take_one_scan(launched, ops, panel_bytes):
    x = (torch.randint(1, 4, (100, 90)) * (torch.rand(100, 90) < 0.05)).float()
    options = {
        "batch": torch.arange(100) // 45,
        "exclude_self": True,
        "rows": torch.arange(40, 99, 3),
    }
    with running(ops.backend, scan_csr=tuning.AMPERE.scan_csr, panel_bytes=panel_bytes):
        got = ops.topk(x.to_sparse(), x.to_sparse(), 3, **options)
    want = gk.topk(x, x, 3, **options)
    assert torch.equal(got.indices, want.indices) and torch.equal(got.values, want.values)
    assert launched == ["spans_kernel", "scan_kernel"]


@pytest.mark.parametrize("score", ["dot", "l2"])
def test_the_tiles_that_a_gpu_uses(score):
    x = torch.randint(-3, 4, (40, 16)).float()
    options = {"score": score, "batch": torch.arange(40) // 25}
    value = torch.randn(40, 70, requires_grad=True)
    with running("triton"), tunings.forced(tuning.HOPPER):
        check_attention(ops, x.requires_grad_(), x, value, 3, tolerance=1e-4, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch": torch.repeat_interleave(torch.tensor([1, 0, 4, 150, 5]))},
        {"rows": torch.tensor([150, 3, 77, 4]), "batch": torch.arange(160) // 70},
        {"is_causal": True, "scale": torch.tensor(0.5)},
    ],
    ids=["all", "batch", "rows", "causal"],
)
def test_additive_followers_copy_their_leader(options):
    x, score = torch.randn(2, 160, 4), make_score("Additive", 4)
    options = {"exclude_self": True, **options}
    with running("triton", eager=True):
        check_topk(ops.topk(x, x, 5, score, **options), x, x, 5, score, **options)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("term", ["copy", "difference"])
@pytest.mark.parametrize("layout", ["lists", "pairs", "pairs transposed"])
def test_sums_without_atomics(monkeypatch, layout, term):
    monkeypatch.setattr(triton.edges, "scatter_kernel", None)
    query, key = torch.randn(2, 2, 30, 5), torch.randn(2, 1, 9, 5)
    edges = Edges(None, torch.randint(-1, 8, (2, 2, 30, 4), device=DEVICE))
    if layout != "lists":
        query, key = query[0, 0], key[0, 0]
        edges = Edges(torch.randint(30, (480,), device=DEVICE), edges.col.flatten())
    transpose = layout != "pairs"
    own, other = (x.to(DEVICE) for x in ((key, query) if transpose else (query, key)))
    weight = torch.randn(edges.col.shape, device=DEVICE).masked_fill(edges.col < 0, torch.nan)
    target = None if term == "copy" else own
    sums = EdgeSumJob(term, weight, other, target, edges, transpose, list(own.shape))
    with running("triton"):
        assert_close(triton.edge_sum(sums), chunked.edge_sum(sums), rtol=1e-5, atol=1e-5)


def test_triton_is_imported_on_demand_and_refuses_the_cpu():
    program = """
import sys, pytest, torch, gsl_kernels as gk
x = torch.randn(5, 3)
gk.topk(x, x, 2)
assert "triton" not in sys.modules
for name in ("triton", "cuda"):
    with pytest.raises(ValueError, match=f"backend '{name}' needs"):
        gk.topk(x, x, 2, backend=name)
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.mark.parametrize("d", [5, 19, 100])
def test_a_key_scores_the_same_at_every_place_in_a_tile(d):
    query, key = torch.randn(30, d), torch.randn(1, d).repeat(100, 1)
    with running("triton"):
        assert (ops.topk(query, key, 2).indices == torch.arange(2)).all()
