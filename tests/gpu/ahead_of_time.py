"""Compiles Triton kernels for a GPU that is not there, by intercepting their launches."""

import contextlib
import dataclasses
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from gsl_kernels.backends.triton.launch import Kernel


@functools.cache
def dump(cubin, option):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(cubin)
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, path], text=True
        )


@dataclasses.dataclass
class Compiled:
    kernel: triton.compiler.CompiledKernel

    @property
    def name(self):
        return self.kernel.name

    @property
    def shared(self):
        return self.kernel.metadata.shared

    @property
    def usage(self):
        """REG, STACK (which holds the spills) and so on, for one thread."""
        found = re.findall(
            r"([A-Z]+):(\d+)", dump(self.kernel.asm["cubin"], "--dump-resource-usage")
        )
        return {name: int(value) for name, value in found}

    @property
    def sass(self):
        return dump(self.kernel.asm["cubin"], "--dump-sass")

    @property
    def ttgir(self):
        return self.kernel.asm["ttgir"]

    @property
    def ptx(self):
        return self.kernel.asm["ptx"]


class _Driver:
    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return self.arch  # Triton keeps a cache of kernels for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


@contextlib.contextmanager
def compiling(arch):
    """Inside, a launch compiles its kernel for `arch` and adds it to the yielded list.

    Nothing runs, so tensors may be on the meta device.
    """
    compiled, run = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        compiled.append(Compiled(run(self, *args, grid=grid, warmup=True, **kwargs)))

    def launch_afresh(self, *args, launch=Kernel.launch):
        with mock.patch.object(self, "_compiled", {}):
            launch(self, *args)

    driver = mock.Mock(active=_Driver(arch))
    with (
        mock.patch("triton.runtime.jit.driver", driver),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(Kernel, "launch", launch_afresh),
    ):
        yield compiled
