"""The conformance suite runs on every back end: a test that takes `ops` runs once for each."""

import pytest
import torch

from kernels.targets import TARGETS


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def ops(request):
    with request.param.active():
        yield request.param
