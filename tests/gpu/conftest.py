import pytest
import torch

from gpu import interpreter

collect_ignore_glob = [] if interpreter.AVAILABLE else ["*.py"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def launched(monkeypatch):
    """The names of the Triton kernels, as they run."""
    from gsl_kernels.backends.triton.launch import Kernel

    names, launch = [], Kernel.launch

    def record(kernel, *args):
        names.append(kernel.name)
        launch(kernel, *args)

    monkeypatch.setattr(Kernel, "launch", record)
    return names
