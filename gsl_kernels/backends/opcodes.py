"""The tile language's opcodes: the contract between `formula` and every back end's `sweep`.

A program describes n×m matrices that are never stored, and outputs that sum along their rows. In
the table, (i, j) is an entry, `a`, `b` and `c` are a step's `args`, and the other names are its
`data`. Float tensors all have one dtype, float32 or float64.

Two rules make thresholds safe. `mul` gives 0 if either factor is 0, even beside NaN or infinity,
and the outputs likewise ignore their other factor where `a` is 0, so an entry that is not kept
leaves no trace. And a pair has the same bits in every sweep and in the transpose, so the backward
pass keeps the same entries as the forward pass.

The C++ kernels take opcodes by name, and tests/native/test_bindings.py checks that they know these.
"""

from typing import NamedTuple


class Opcode(NamedTuple):
    kind: str
    data: str
    """The names of its tensors."""
    meaning: str


OPCODES = {
    # Values that are constant along each row, or along each column. Ids are int32.
    "number": Opcode("row", "", "the step's number"),
    "row": Opcode("row", "v", "v[i]"),
    "row_id": Opcode("row", "v", "v[i], for `kept` and `within`"),
    "col": Opcode("col", "v", "v[j]"),
    "col_id": Opcode("col", "v", "v[j], for `kept` and `within`"),
    # Scores. A sparse side is its CSR values, ptr and col, and the step's number is its width.
    "dot": Opcode("pair", "q k", "q[i]·k[j]"),
    "l2": Opcode("pair", "q k", "-‖q[i] - k[j]‖²"),
    "l1": Opcode("pair", "q k weight", "Σ weight·|q[i] - k[j]|"),
    "sparse_dot": Opcode("pair", "q q_ptr q_col k k_ptr k_col", "q[i]·k[j]"),
    # Entries read from memory. Edges come sorted by row, and again (t_) by column.
    "edges": Opcode("lookup", "weight ptr col order t_ptr t_col t_order", "the weights at (i, j)"),
    "matrix": Opcode("lookup", "flat rows cols", "flat[rows[i] + cols[j]], or 0 out of range"),
    # Entry by entry. A mask is 0 or 1, and passes no gradient.
    "add": Opcode("arithmetic", "", "a + number·b"),
    "mul": Opcode("arithmetic", "", "a·b"),
    "exp": Opcode("arithmetic", "", "eᵃ, for a <= 0"),
    "above": Opcode("mask", "", "not a <= b"),
    "kept": Opcode("mask", "", "mix(a + b) >= number: entry dropout"),
    "within": Opcode("mask", "", "(a - b) mod 2³² < c mod 2³²: a range of columns"),
    # Outputs. A product is [n, d].
    "sum": Opcode("output", "", "[n]: Σ_j a·b"),
    "copy": Opcode("product", "x", "Σ_j a·x[j]"),
    "difference": Opcode("product", "x own", "Σ_j a·(own[i] - x[j])"),
    "sign": Opcode("product", "x own", "Σ_j a·sign(own[i] - x[j])"),
    "distance": Opcode("product", "x own", "Σ_j a·|own[i] - x[j]|"),
    "sparse_copy": Opcode("output", "q q_ptr q_col k k_ptr k_col", "Σ_j a·k[j] at q's entries"),
    "sample": Opcode("output", "weight ptr col order t_ptr t_col t_order", "a at each edge"),
    "count": Opcode("output", "", "[n], int64: the entries of a that are not 0"),
    "columns": Opcode("output", "like ptr", "int64: their columns, row i's from ptr[i] on"),
    "values": Opcode("output", "like ptr", "b at those entries, listed in the same way"),
}


def of_kind(*kinds: str) -> tuple[str, ...]:
    return tuple(name for name, opcode in OPCODES.items() if opcode.kind in kinds)


PAIRS, MASKS, PRODUCTS = of_kind("pair"), of_kind("mask"), of_kind("product")
OUTPUTS = of_kind("output", "product")

MAX_ARRAYS = 256
"""The most inputs and outputs, together, that one sweep takes."""


class Step(NamedTuple):
    """One opcode, applied. `args` are numbers of earlier steps, and `data` numbers of tensors."""

    op: str
    args: tuple[int, ...]
    data: tuple[int, ...]
    number: float


Program = tuple[Step, ...]
