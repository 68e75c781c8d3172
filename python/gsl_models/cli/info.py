"""Print versions, back ends and models."""

import argparse
import platform
from importlib.metadata import PackageNotFoundError, version

import torch

import gsl_kernels as gk

from ..models import MODELS


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def run(args: argparse.Namespace) -> None:
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    lines = {
        "gsl-kernels": gk.__version__,
        "python": f"{platform.python_version()} ({platform.system()}, {platform.machine()})",
        "torch": torch.__version__,
        "triton": _version("triton"),
        "torch-geometric": _version("torch-geometric"),
        "back ends": ", ".join(gk.available_backends()),
        "cpu threads": torch.get_num_threads(),
        "gpus": ", ".join(gpus) or "none",
        "models": ", ".join(sorted(MODELS)),
    }
    for name, value in lines.items():
        print(f"{name:<16} {value}")
