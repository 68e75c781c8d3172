import pytest
import torch

from gpu import interpreter

collect_ignore_glob = [] if interpreter.AVAILABLE else ["*.py"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def launched():
    """The names of the Triton kernels, as they run."""
    from gpu import tunings

    with tunings.recording() as names:
        yield names
