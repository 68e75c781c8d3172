"""Triton's sweep and CSR products beside the chunked back end, step by step."""

from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

from gpu.programs import NAMES, Programs, bag_of_words
from gsl_kernels.backends import chunked, triton
from gsl_kernels.backends.opcodes import OPCODES
from gsl_kernels.backends.triton import csr, tuning
from gsl_kernels.backends.triton.launch import Kernel
from gsl_kernels.formula import nodes as f
from gsl_kernels.formula.program import flatten
from ops import test_threshold
from ops.gpu_targets import DEVICE, TARGETS, running


def check(programs, outputs, reach=None, **changes):
    with running("triton", **changes):
        got = programs.run(triton, outputs, reach)
    assert_close(got, programs.run(chunked, outputs, reach), equal_nan=True)
    return got


@pytest.mark.parametrize("name", NAMES)
def test_every_step_on_the_tiles_that_a_gpu_uses(name):
    programs = Programs(35, 40, 3 if name == "distances" else 35, device=DEVICE)
    gpu = {name: x for name, x in tuning.AMPERE._asdict().items() if name.startswith("sweep")}
    assert all(x.any() for x in check(programs, getattr(programs, name)(), **gpu))


def test_the_programs_hold_every_step():
    programs = Programs(4, 4, 1)
    outputs = [output for name in NAMES for output in getattr(programs, name)()]
    assert {step.op for step in flatten(outputs).program} >= set(OPCODES)


@pytest.mark.parametrize("deterministic", [False, True])
def test_few_rows_share_out_their_columns_unless_sums_must_repeat(monkeypatch, deterministic):
    grids, launch = [], Kernel.launch
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    monkeypatch.setattr(Kernel, "launch", lambda *args: (grids.append(args[1]), launch(*args)))
    programs = Programs(5, 600, 6, device=DEVICE)
    check(programs, programs.thresholded())
    assert [splits == 1 for _, splits in grids] == [deterministic]


def test_a_band_of_a_batch_starts_at_its_own_columns():
    programs = Programs(140, 300, 6, device=DEVICE)
    graph = torch.arange(140, device=DEVICE) // 50
    first, width = 70 + 80 * graph, 70 * (graph != 1)
    keep = f.within(torch.arange(300, device=DEVICE), first, width)
    outputs = [x._replace(args=(f.mul(keep, x.args[0]), *x.args[1:])) for x in programs.words()]
    check(programs, outputs, torch.stack((first, first + width)))


def test_a_dropped_entry_hides_what_is_not_finite():
    programs = Programs(20, 20, 6, device=DEVICE)
    outputs = programs.thresholded()[:1]
    outputs[0].data[0][[3, 7], [0, 1]] = torch.tensor([inf, nan], device=DEVICE)
    (got,) = check(programs, outputs)
    assert got.isnan().any() and got.isinf().any() and got.isfinite().all(1).any()


def test_a_sparse_row_that_is_not_finite_scores_nan():
    programs = Programs(20, 20, 0, device=DEVICE)
    query, key = (bag_of_words(20, 40, device=DEVICE) for _ in range(2))
    query.values[0], key.values[-1] = inf, -inf
    keep = f.within(*(torch.tensor(x, device=DEVICE) for x in (range(20), [0] * 20, [19, 20] * 10)))
    (got,) = check(programs, [f.row_sums(f.mul(keep, f.sparse_dot(query, key)))])
    assert got[0].isnan() and got[1::2].isnan().all() and got[2::2].isfinite().all()


def test_a_panel_grows_with_the_entries_and_not_with_the_width():
    key = bag_of_words(100, 2**31 - 1, device=DEVICE)
    assert len(csr.panel_of(key, 32).lines) == 32 * len(key.col)


@pytest.mark.parametrize("weighted", [False, True])
def test_products_on_edges(weighted):
    query, key = bag_of_words(9, 1000, device=DEVICE), bag_of_words(30, 1000, device=DEVICE)
    row, col = (torch.randint(-1, high, (100,), device=DEVICE) for high in (9, 30))
    weight = torch.randn(100, device=DEVICE).masked_fill((row < 0) | (col < 0), nan)
    args = (query, key, row, col, weight if weighted else None)
    with running("triton", csr=tuning.AMPERE.csr):
        assert_close(triton.sparse_products(*args), chunked.sparse_products(*args))


@pytest.mark.parametrize("name", test_threshold.METHODS)
def test_each_method_of_a_graph_with_implicit_and_stored_parts(name):
    with running("triton"):
        test_threshold.test_each_method(TARGETS[0], name, "mixed")
