import gpu.interpreter  # noqa: F401  (it must run before anything imports Triton)

# isort: split

from math import inf

import pytest

from gsl_kernels.backends import cpu
from gsl_kernels.backends.cells import costs


@pytest.fixture
def searches(monkeypatch):
    """Makes small inputs use cells, and lists the kernel's job for each such search."""
    calls, kernel = [], cpu.native.neighbours
    monkeypatch.setattr(cpu.native, "neighbours", lambda *a: (calls.append(a[0]), kernel(*a)))
    monkeypatch.setattr(costs, "FEWEST_ROWS", dict.fromkeys(costs.FEWEST_ROWS, (400, 800)))
    monkeypatch.setattr(costs, "MOST_CONTRAST", dict.fromkeys(costs.MOST_CONTRAST, inf))
    monkeypatch.setattr(costs, "budget", lambda job: 1e12)
    monkeypatch.setattr(costs, "cell_size", lambda job: 40)
    return calls
