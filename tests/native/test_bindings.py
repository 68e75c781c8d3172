"""Python and the extension agree on every name, and a job that does not fit is an error."""

import _gsl_kernels as native
import pytest
import torch

from gsl_kernels.backends.opcodes import MAX_ARRAYS, OPCODES

STEP = {"op": "add", "args": (0, 1), "data": (), "number": 0.5}
STEP |= {"out": 0, "width": 0, "boolean": False, "tile": -1}


def unit_rows_job():
    x = torch.tensor([[3.0, 4.0]])
    return {"dtype": x.dtype, "rows": 1, "dim": 2, "x": x, "out": x * 0, "length": torch.zeros(1)}


def edge_pairs_job(row):
    x = torch.ones(1, 1)
    edges = {"row": row, "col": torch.tensor([0]), "count": 1, "rows": 1, "cols": 1, "key_heads": 1}
    arrays = {"query": x, "key": x, "weight": None, "out": torch.zeros(1)}
    return {"dtype": x.dtype, "pair": "dot", "edges": edges, "dim": 1, **arrays}


def test_the_extension_has_the_same_opcodes():
    assert native.opcodes == list(OPCODES)


def test_fields_are_read_by_name():
    job = dict(reversed(unit_rows_job().items()))
    native.unit_rows(job, 1)
    torch.testing.assert_close(job["out"], torch.tensor([[0.6, 0.8]]))
    assert job["length"].item() == 5


@pytest.mark.parametrize("name", unit_rows_job())
def test_a_missing_or_renamed_field_is_refused(name):
    job = unit_rows_job()
    value = job.pop(name)
    for changed in (job, job | {"other": value}):
        with pytest.raises(ValueError, match=f"field: {name}$"):
            native.unit_rows(changed, 1)


@pytest.mark.parametrize(
    "change",
    [
        {"rows": 1.0},
        {"rows": None},
        {"rows": torch.tensor(1)},
        {"rows": 2**63},
        {"x": 0},
        {"dtype": 0},
        {"dtype": torch.int32},
        {"unknown": 0},
    ],
    ids=str,
)
def test_a_mistyped_or_unknown_field_is_refused(change):
    with pytest.raises(ValueError, match="bad job field"):
        native.unit_rows(unit_rows_job() | change, 1)


def test_indices_of_another_width_are_refused():
    native.edge_pairs(edge_pairs_job(torch.tensor([0])), 1)
    with pytest.raises(ValueError, match=r"field: row$"):
        native.edge_pairs(edge_pairs_job(torch.tensor([0], dtype=torch.int32)), 1)


@pytest.mark.parametrize("change", [{"op": "log"}, {"args": (0,) * 4}, {"number": "1"}], ids=str)
def test_a_step_that_does_not_fit_is_refused(change):
    assert native.pack_step(STEP)
    with pytest.raises(ValueError, match=f"field: {next(iter(change))}$"):
        native.pack_step(STEP | change)


def test_a_step_has_room_for_each_opcode_s_tensors():
    for op, opcode in OPCODES.items():
        assert native.pack_step(STEP | {"op": op, "data": [0] * len(opcode.data.split())})


def test_a_sweep_has_room_for_exactly_max_arrays():
    job = {"dtype": torch.float32, "reach": None, "steps": None, "sizes": []}
    job |= dict.fromkeys(("rows", "cols", "count", "tiles"), 0)
    assert native.pack_sweep(job | {"arrays": [None] * MAX_ARRAYS})
    with pytest.raises(ValueError, match=r"field: arrays$"):
        native.pack_sweep(job | {"arrays": [None] * (MAX_ARRAYS + 1)})
