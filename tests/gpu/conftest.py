import pytest
import torch

from gpu import interpreter

collect_ignore_glob = [] if interpreter.AVAILABLE else ["*.py"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
