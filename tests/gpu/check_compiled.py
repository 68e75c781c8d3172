"""Compiles the GPU kernels for sm_80 and sm_90 and inspects the machine code. Needs no GPU.

    TRITON_INTERPRET=0 pytest tests/gpu/check_compiled.py

To cover a new kernel, add to `CASES` a function that launches it on meta tensors. That also shows
that its launcher reads no value on the host.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import gsl_kernels as gk
from gpu import stand_in, tunings
from gpu.ahead_of_time import compiling, dump
from gpu.programs import NAMES, Programs, bag_of_words
from gsl_kernels.backends import triton as backend
from gsl_kernels.backends.contracts import (
    Edges,
    EdgeSumJob,
    FarthestJob,
    GradientJob,
    Selection,
    SpansJob,
)
from gsl_kernels.backends.triton import tuning

assert not backend.runs_on_host(), "set TRITON_INTERPRET=0"

ROOT = Path(__file__).resolve().parents[2]
TUNINGS = {80: tuning.for_architecture(8), 90: tuning.for_architecture(9)}
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # sm_86 and sm_89 run the same tiles as sm_80
TENSOR_CORES = {80: "HMMA", 90: "HGMMA"}
ON_TENSOR_CORES = {"bins_kernel", "hits_kernel"}

architectures = pytest.mark.parametrize("arch", TUNINGS, ids="sm{}".format)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def select(
    pair, dtype, d, k, n=16_384, m=100_000, spans=False, biases=False, mask=None, sparse=None
):
    small = functools.partial(meta, dtype=torch.promote_types(dtype, torch.float32))
    backend.select(
        Selection(
            *(pair, meta(n, d, dtype=dtype), meta(m, d, dtype=dtype)),
            small(d) if pair == "l1" else None,
            *((small(n), small(m), small(n)) if biases else (None,) * 3),
            None if mask is None else meta(n, m, dtype=mask),
            meta(3, n, dtype=torch.int64) if spans else None,
            *(0.5, 0.2, spans, k, True, sparse),
        )
    )


def attention(dtype=torch.bfloat16, heads=(8, 8), n=4096, d=64, k=16, graphs=0, mask=None):
    """Forward and backward: causal, or on graphs. `mask` is a dtype, and "keys" or "pairs"."""
    x, spans, ptr = meta(*heads, n, d, dtype=dtype), None, None
    if graphs:
        ptr = meta(graphs + 1, dtype=torch.int64)
    else:
        spans = backend.key_spans(SpansJob(x.device, n, n, causal=True))
    mask = mask and meta(heads[0], 1, n if mask[1] == "pairs" else 1, n, dtype=mask[0])
    job = Selection("dot", x, x, mask=mask, spans=spans, k=k, softmax=True, ptr=ptr)
    out, _, indices, weights = backend.attend(job, x, dtype)
    backend.select_gradients(
        GradientJob("dot", x, x, x, ptr, indices, weights, out, None, None, 0.5)
    )


def products(pair, term, dtype, d, n=5000, listed=False):
    x, weight = meta(n, d, dtype=dtype), meta(d) if pair == "l1" else None
    index = meta(n * 16, dtype=torch.int64)
    edges = Edges(index, index) if listed else Edges(None, index.view(n, 16))
    scores = backend.edge_pairs(pair, x, x, weight, edges)
    for deterministic in (False, True):
        with mock.patch("torch.are_deterministic_algorithms_enabled", return_value=deterministic):
            target = None if term == "copy" else x
            backend.edge_sum(EdgeSumJob(term, scores, x, target, edges, True, [n, d]))
    backend.edge_sum(EdgeSumJob(term, scores, x, x, edges, False, [n, d]))


def sweeps(*names, dtype=torch.float32, n=100, m=90, **numbers):
    for name in names:
        programs = Programs(n, m, 64, dtype, "meta")
        programs.run(backend, getattr(programs, name)(**numbers))


def sparse_features():
    for width, k in ((40, 8), (10**9, 128)):
        x = bag_of_words(50, width, device="meta")
        select("none", torch.float32, 0, k, 50, 50, spans=k > 8, sparse=(x, x))
    index = meta(500, dtype=torch.int64)
    for weight in (None, meta(500)):
        backend.sparse_products(x, x, index, index, weight)


def farthest_points():
    ptr, start = meta(33, dtype=torch.int64), meta(32, dtype=torch.int64)
    for dtype in (torch.float32, torch.float64):
        backend.farthest_points(FarthestJob(meta(32_768, 3, dtype=dtype), ptr, ptr, start, start))


def learned_graphs():
    """One pass, and its backward pass, as long as IDGL's: two graphs and all the regularisers."""
    # On the CPU: a registered op would not call a back end for meta tensors.
    z, first, x, scale = (torch.ones(300, *d).requires_grad_() for d in ([64], [128], [16], []))
    with mock.patch("gsl_kernels.formula.sweep.resolve", return_value=backend):
        a, b = (gk.threshold_graph(y, y, 0.1, store=False) for y in (z, first))
        results = gk.evaluate(
            (a + b).dropout(0.5, 1).scale(scale).lazy @ x,
            *(a.lazy.degree(), a.lazy.smoothness(first), a.lazy.squared_distance(b)),
        )
        sum(y.sum() for y in results).backward()


CASES = {
    "nearest neighbours": functools.partial(select, "l2", torch.bfloat16, 128, 16),
    "causal attention": attention,
    "padded attention": functools.partial(attention, mask=(torch.bfloat16, "keys")),
    "masked attention": functools.partial(attention, mask=(torch.float32, "pairs")),
    "small graphs": functools.partial(attention, torch.float32, (), 3840, k=8, graphs=128),
    "large graphs": functools.partial(attention, heads=(), n=50_000, graphs=100),
    "long lists": functools.partial(attention, torch.float32, (2,), 2048, 128, k=128),
    "odd features": functools.partial(attention, torch.float32, (2,), 100, 50, k=100),
    "decoding": functools.partial(select, "dot", torch.bfloat16, 128, 16, n=1),
    "many features": functools.partial(select, "l2", torch.float32, 4096, 16, n=500, m=500),
    "large k": functools.partial(select, "dot", torch.float32, 64, 1000),
    "wide ragged batch": functools.partial(
        select, "dot", torch.float32, 500, 64, spans=True, biases=True
    ),
    "few keys": functools.partial(select, "dot", torch.float16, 20, 8, m=500, spans=True),
    "many rounds": functools.partial(select, "l1", torch.float16, 20, 200, mask=torch.bfloat16),
    "double": functools.partial(select, "dot", torch.float64, 32, 8, n=9, mask=torch.bool),
    "additive": functools.partial(select, "none", torch.float32, 0, 8, spans=True, biases=True),
    "attention's products": functools.partial(products, "dot", "copy", torch.bfloat16, 64),
    "listed products": functools.partial(products, "l1", "sign", torch.float32, 3, listed=True),
    "threshold": functools.partial(sweeps, "thresholded"),
    "every step": functools.partial(sweeps, *NAMES),
    "double threshold": functools.partial(sweeps, "thresholded", dtype=torch.float64),
    "learned graphs": learned_graphs,
    "sparse features": sparse_features,
    "farthest points": farthest_points,
}


def compile_case(case, arch, **changes):
    with compiling(arch) as kernels, tunings.forced(TUNINGS[arch]._replace(**changes)):
        CASES[case]()
    return kernels


def conflicted_operands(ttgir):
    """The right-hand tiles of float32 products that lie in shared memory a key after another.

    Nothing swizzles those, so the lanes of a warp, which take neighbouring keys, share four banks.
    """
    layouts = dict(re.findall(r"^(#\w+) = (.*)$", ttgir, re.MULTILINE))
    load = r"local_load .*memdesc<\w+xf32, (#\w+).*dot_op<\{opIdx = 1, parent = #blocked"
    found = re.findall(load, ttgir)
    assert found or not re.search(r"tt\.dot .*xf32, #ttg.dot_op", ttgir), "the IR has changed"
    return [layouts[name] for name in found if "order = [1, 0]" not in layouts[name]]


def check_kernel(kernel, arch, shared_bytes):
    assert kernel.shared <= shared_bytes, kernel.name
    assert kernel.usage["STACK"] == kernel.usage["LOCAL"] == 0, f"{kernel.name} spills"
    assert "tf32" not in kernel.ptx, kernel.name
    assert not conflicted_operands(kernel.ttgir), kernel.name
    if kernel.name in ON_TENSOR_CORES:
        assert TENSOR_CORES[arch] in kernel.sass and "LDGSTS" in kernel.sass, kernel.name


@architectures
@pytest.mark.parametrize("case", CASES)
def test_kernels_fit(case, arch):
    for kernel in compile_case(case, arch):
        check_kernel(kernel, arch, SHARED_BYTES[arch])


@architectures
@pytest.mark.parametrize("field", tunings.CANDIDATES)
def test_tuning_candidates_fit(field, arch):
    cases = dict.fromkeys(("narrow_hits", "finish", "gradients"), "causal attention")
    cases |= {"sweep": "threshold", "scan_short": "small graphs"}
    case = cases.get(field, "nearest neighbours")
    for value in tunings.CANDIDATES[field]:
        for kernel in compile_case(case, arch, **{field: value}):
            check_kernel(kernel, arch, SHARED_BYTES[90])


@pytest.mark.parametrize("case", ["nearest neighbours", "causal attention"])
def test_the_second_pass_overlaps_its_copies_and_its_comparisons(case):
    """Copies stay in flight through a whole step, and two blocks share a multiprocessor."""
    (hits,) = (x for x in compile_case(case, 90) if x.name == "hits_kernel")
    loop = hits.ttgir.partition("scf.for")[2].partition("scf.yield")[0]
    pending = re.findall(r"ttg.async_wait.*num = (\d+)", loop)
    assert pending and "0" not in pending
    assert 2 * (hits.shared + 1024) <= 228 << 10
    assert 2 * hits.usage["REG"] * 32 * hits.kernel.metadata.num_warps <= 1 << 16


def test_a_padding_mask_runs_the_same_machine_code_on_tensor_cores():
    plain, padded = (
        {x.kernel.hash for x in compile_case(case, 90) if x.name in ON_TENSOR_CORES}
        for case in ("causal attention", "padded attention")
    )
    assert plain == padded and len(plain) == 2


@pytest.mark.parametrize("case", ["small graphs", "large graphs"])
def test_a_ptr_is_checked_on_the_device(case):
    first, *others = compile_case(case, 90)
    assert "__assertfail" in first.ptx and not any("__assertfail" in x.ptx for x in others)


@triton.jit
def _product_of_rows(x, out):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    a, b = tl.load(x + at), tl.load(x + 1024 + at)
    tl.store(out + at, tl.dot(a, tl.trans(b), input_precision="ieee"))


def test_a_conflicted_layout_is_recognised():
    with compiling(90) as kernels:
        _product_of_rows[(1,)](meta(64, 32), meta(32, 32))
    assert conflicted_operands(kernels[0].ttgir)


@pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for the driver")
def test_a_kept_kernel_is_the_one_that_triton_would_choose():
    """Through Triton's real launcher, which also refuses arguments of the wrong type."""
    take, memory = stand_in.driver(), torch.empty(4097)

    def step(x):
        ptr = torch.arange(0, len(x) + 1, 16)
        out = gk.topk_attention(x.requires_grad_(), x, x, 8, ptr=ptr, backend="triton")
        torch.autograd.grad(out, x, out)
        return take()

    aligned, shifted = memory[:-1].view(64, 64), memory[1:].view(64, 64)
    with stand_in.as_on_hopper():
        first = [step(x) for x in (aligned, shifted)]
        with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError):
            assert [step(x) for x in (aligned, shifted)] == first
    assert [name for name, *_ in first[0]] == ["scan_kernel", "gradients_kernel"]
    assert [a == b for a, b in zip(*first, strict=True)] == [False, False]


OTHER_SIZES = {
    "nearest neighbours": [{"n": n, "m": 3 * n + 50_000} for n in (9001, 32_768, 1_000_001)],
    "masked attention": [{"n": n, "heads": (3, 17)} for n in (3001, 4112)],
    "attention's products": [{"n": n} for n in (777, 4096, 1_000_001)],
    "threshold": [{"n": 1, "m": 4096, "eps": 0.0, "p": 0.9}, {"n": 50_001, "m": 1, "eps": -7.0}],
}


@pytest.mark.parametrize("case", OTHER_SIZES)
def test_other_sizes_compile_nothing_new(case):
    before = {kernel.kernel.hash for kernel in compile_case(case, 90)}
    with compiling(90) as kernels, tunings.forced(tuning.HOPPER):
        for sizes in OTHER_SIZES[case]:
            CASES[case](**sizes)
    assert {kernel.kernel.hash for kernel in kernels} <= before


def test_the_cases_launch_every_kernel():
    launched = {kernel.name for case in CASES for kernel in compile_case(case, 90)}
    assert launched == tunings.all_kernels()


@architectures
def test_the_cuda_kernels_fit(tmp_path, arch):
    """Shared memory is a static assertion in the source."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    for source in sorted(ROOT.glob("csrc/cuda/*.cu")):
        cubin = tmp_path / "kernels.cubin"
        flags = ["-std=c++17", "-O3", "--fmad=false", f"-arch=sm_{arch}", "-Werror=all-warnings"]
        subprocess.run(
            ["nvcc", *flags, f"-I{ROOT}/csrc", "-cubin", source, "-o", cubin], check=True
        )
        assert set(
            re.findall(r"STACK:(\d+)", dump(cubin.read_bytes(), "--dump-resource-usage"))
        ) == {"0"}
        if source.stem == "screen":
            functions = dump(cubin.read_bytes(), "--dump-sass").split("Function : ")
            screens = [text for text in functions if "screen_kernel" in text.partition("\n")[0]]
            assert screens and all(
                x in text for x in ("HMMA", "LDSM", "LDGSTS") for text in screens
            )


@pytest.mark.parametrize(
    ("script", "setting", "message"),
    [
        ("exit 1", "", "not a working nvcc"),
        ("echo release 10.2", "", "not a working nvcc"),
        ("echo release 13.0", "0", "GSL_KERNELS_CUDA=0"),
        ('echo release 13.0; test "$1" = --version', "", "going on without"),
    ],
)
def test_no_nvcc_can_fail_the_build(tmp_path, script, setting, message):
    pybind11 = pytest.importorskip("pybind11")
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\n{script}\n")
    nvcc.chmod(0o755)
    environment = os.environ | {"CUDACXX": str(nvcc), "GSL_KERNELS_CUDA": setting}
    options = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    run = functools.partial(subprocess.check_output, env=environment, text=True)
    output = run(["cmake", "-S", ROOT, "-B", tmp_path, "-DCMAKE_BUILD_TYPE=None", *options])
    if "Skipping" not in output:
        output = run(["cmake", "--build", tmp_path, "--target", "_gsl_kernels_cuda"])
    assert message in output and not list(tmp_path.rglob("*.so"))
