"""The conformance suite runs on every back end: a test that takes `ops` runs once for each."""

import pytest
import torch

from ops import gpu_targets
from ops.targets import CPU_TARGETS, TARGETS

TARGETS = [*TARGETS, *gpu_targets.TARGETS]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def ops(request):
    with request.param.active():
        yield request.param


@pytest.fixture(params=CPU_TARGETS, ids=lambda target: target.name)
def cpu_ops(request):
    with request.param.active():
        yield request.param


@pytest.fixture(
    params=[target for target in TARGETS if target.name not in ("screen", "cuda")],
    ids=lambda target: target.name,
)
def tile_ops(request):
    """For threshold tiles and sparse features, which all the GPU targets leave to one kernel."""
    with request.param.active():
        yield request.param
