"""Builds csrc/cuda for the host, against emulator/, as a stand-in for `_gsl_kernels_cuda`."""

import contextlib
import ctypes
import functools
import importlib.machinery
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import types
from pathlib import Path
from unittest import mock

import pytest

from gpu.interpreter import interpreting
from gsl_kernels import backends

HERE = Path(__file__).resolve().parent
CSRC = HERE.parents[1] / "csrc"
NAME = "_gsl_kernels_cuda"


def _caller(function):
    function.argtypes, function.restype = (ctypes.py_object,), ctypes.c_char_p

    def call(job):
        if message := function(job):
            raise RuntimeError(message.decode())

    return call


@functools.cache
def _build():
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None or sys.platform != "linux":
        pytest.skip("the CUDA emulator needs Linux and a C++ compiler")
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
    # A misaligned packet, which a CPU would load, traps. Fortified longjmp cannot switch stacks.
    flags += ["-fsanitize=alignment,bounds", "-fno-sanitize-recover", "-U_FORTIFY_SOURCE"]
    sources = ["-x", "c++", *sorted(CSRC.glob("cuda/*.cu")), HERE / "emulator/runtime.cpp"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "emulator.so"
        includes = [f"-I{HERE / 'emulator'}", f"-I{CSRC}", f"-I{sysconfig.get_path('include')}"]
        subprocess.run([compiler, *flags, *includes, *sources, "-o", path], check=True)
        library = ctypes.PyDLL(str(path))
    module = types.ModuleType(NAME)
    module.__spec__ = importlib.machinery.ModuleSpec(NAME, None)
    for name in ("screen", "attend", "gradients"):
        setattr(module, name, _caller(getattr(library, f"gsl_{name}")))
    module.architectures, module.emulated = "the emulator", True
    return module


@contextlib.contextmanager
def emulating():
    """Inside, `backend="cuda"` takes CPU tensors."""
    module, real = _build(), None
    if importlib.util.find_spec(NAME) is not None:
        importlib.import_module("gsl_kernels.backends.cuda")  # so that it keeps the real module
        real = importlib.import_module(NAME)
    sys.modules[NAME] = module
    try:
        with mock.patch("gsl_kernels.backends.cuda.native", module), interpreting():
            yield
    finally:
        del sys.modules[NAME]
        if real is not None:
            sys.modules[NAME] = real
        backends.resolve.cache_clear()
