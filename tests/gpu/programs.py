"""Programs for a sweep, written as formulas so that they reach every step."""

import torch

from gsl_kernels.backends.contracts import SweepJob
from gsl_kernels.backends.csr import CSR, offsets
from gsl_kernels.formula import nodes as f
from gsl_kernels.formula.nodes import Node
from gsl_kernels.formula.program import flatten, zero_outputs
from gsl_kernels.graph import dropout
from gsl_kernels.primitives.sparse import as_sparse


def bag_of_words(rows, width, dtype=torch.float32, device="cpu"):
    """About six small integers a row, from 40 columns spread over `width`. Row 1 is empty."""
    dense = torch.randint(1, 4, (rows, 40)) * (torch.rand(rows, 40) < 0.15)
    x = as_sparse("x", dense.index_fill(0, torch.tensor([1]), 0).to(dtype).to_sparse())
    return CSR(*(part.to(device) for part in (x.values, x.ptr, x.col * (width // 40))), width)


class Programs:
    """Each method gives the outputs of one program. Small integers make most results exact."""

    def __init__(self, n, m, d, dtype=torch.float32, device="cpu"):
        self.n, self.m, self.d, self.dtype, self.device = n, m, d, dtype, device

    def integers(self, high, *shape):
        return torch.randint(high, shape).to(self.device)

    def floats(self, *shape):
        return (self.integers(7, *shape) - 3).to(self.dtype)

    def sides(self):
        return self.floats(self.n, self.d), self.floats(self.m, self.d)

    def thresholded(self, eps=1.5, p=0.25):
        scores = f.pair("dot", *self.sides())
        kept, _ = dropout.formula(p, 3, (self.n, self.m), torch.device(self.device))
        a = f.mul(f.mul(f.above(scores, f.number(eps)), kept), scores)
        return [f.product(a, self.floats(self.m, self.d)), f.row_sums(a), Node("sum", (a, a))]

    def distances(self):
        query, key = self.sides()
        near = f.above(f.pair("l2", query, key), f.number(-8 * self.d))
        a = f.mul(near, f.pair("l1", query, key, self.floats(self.d)))
        return [Node(op, (a,), (key, query)) for op in ("difference", "sign", "distance")]

    def masked(self):
        n, m, position = self.n, self.m, torch.arange(self.m, device=self.device)
        rows = torch.arange(n, device=self.device) * m - 5  # some entries are out of range
        flags = f.leaf("matrix", self.floats(n * m - 9) > -2, rows, position)
        keep = f.mul(flags, f.within(position, self.integers(m, n), self.integers(m, n) - 3))
        z = f.add(f.leaf("matrix", self.floats(n * m), rows, position), f.number(3), -1)
        z = f.add(
            z, f.mul(f.leaf("row", self.floats(n).abs()), f.leaf("col", -self.floats(m).abs()))
        )
        room = offsets(torch.full((n,), m // 4, device=self.device))  # some rows need more
        lists = torch.empty(n * (m // 4), device=self.device), room
        outputs = [Node("columns", (keep,), lists), Node("values", (keep, z), lists)]
        return [*outputs, Node("count", (keep,)), Node("sum", (keep, Node("exp", (z,))))]

    def listed(self):
        def edges():
            count, shape = 3 * self.n, (self.n, self.m)
            ends = self.integers(self.n // 2, count), self.integers(self.m, count)
            return f.edges(*ends, self.floats(count), shape)

        a = f.add(edges(), f.leaf("col", self.floats(self.m)), 0.5)
        return [Node("sample", (a,), edges().data), Node("sum", (a, a))]

    def words(self, width=40):
        sides = (bag_of_words(rows, width, self.dtype, self.device) for rows in (self.n, self.m))
        scores = f.sparse_dot(*sides)
        a = f.mul(f.above(scores, f.number(2)), scores)
        return [f.row_sums(a), Node("sparse_copy", (a,), scores.data, scores.number)]

    def hashed_words(self):
        return self.words(2**31 - 1)

    def run(self, backend, outputs, reach=None):
        flat = flatten(outputs)
        program, tensors = (
            flat.program,
            [x.clone(memory_format=torch.contiguous_format) for x in flat.data],
        )
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        results = zero_outputs(program, tensors, self.n, like)
        backend.sweep(SweepJob(program, tensors, results, self.dtype, (self.n, self.m), reach))
        return results


NAMES = ("thresholded", "distances", "masked", "listed", "words", "hashed_words")
