"""The host's side of the GPU back ends, on CPU tensors. No kernel runs, so results are garbage."""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from gpu import tunings
from gsl_kernels import backends
from gsl_kernels.backends import triton as backend
from gsl_kernels.backends.triton import tuning

_FOLDERS = []


@contextlib.contextmanager
def as_on_hopper(**changes):
    """Inside, `backend="triton"` takes CPU tensors, and makes the choices of an H100."""
    with (
        mock.patch.object(backends, "_is_supported_gpu", lambda _: True),
        mock.patch.object(backend, "runs_on_host", lambda: False),
        tunings.forced(tuning.HOPPER._replace(**changes)),
    ):
        try:
            yield
        finally:
            backends.resolve.cache_clear()


class _TorchLaunches(TorchDispatchMode):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "gsl_kernels":
            with self:  # look inside
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        if not (op.is_view or "empty" in op.name() or "_unsafe_view" in op.name()):
            self.names.append(op.name())
        return op(*args, **(kwargs or {}))


def launches(function, **changes):
    """What `function` would launch on an H100: Triton's kernels, and torch's as "aten::..."."""
    with as_on_hopper(**changes), tunings.recording(run=False) as names, _TorchLaunches(names):
        function()
    return names


class _Launch(ctypes.Structure):
    _fields_ = (("kernel", ctypes.c_void_p), ("x", ctypes.c_uint), ("y", ctypes.c_uint))


@functools.cache
def driver():
    """Gives Triton's real compiler and launcher `emulator/libcuda.cpp`, for the whole process.

    Returns a function that takes the launches since its last call: for each, the kernel's name, a
    number for its compiled version, and the grid. Needs TRITON_INTERPRET=0, and no GPU.
    """
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver

    _FOLDERS.append(tempfile.TemporaryDirectory())
    path, source = Path(_FOLDERS[0].name) / "libcuda.so.1", Path(__file__).with_name("emulator")
    flags = ["-O2", "-shared", "-fPIC", f"-Wl,-soname,{path.name}"]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, *flags, source / "libcuda.cpp", "-o", path], check=True)
    path.with_name("libcuda.so").symlink_to(path)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    triton.knobs.nvidia.libcuda_path = str(path.parent)
    active = CudaDriver()
    active.get_current_device, active.get_current_stream = lambda: 0, lambda _: 0
    active.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(active)
    count = ctypes.c_int64.in_dll(library, "launch_count")
    kept = (_Launch * 256).in_dll(library, "launches")

    def take():
        found, count.value = kept[: count.value], 0
        return [(ctypes.string_at(x.kernel).decode(), x.kernel, (x.x, x.y)) for x in found]

    return take
