"""A pytest plugin that sends the CPU back end's jobs to another process. See relay.cpp.

`pytest -p native.relay --relay "qemu-aarch64 build/relay"`
"""

import ctypes
import re
import shlex
import struct
import subprocess
from functools import partial
from pathlib import Path

import torch

from gsl_kernels.backends import cpu

API = Path(__file__).parents[2] / "csrc/cpu/api.h"

# On import, because the suite lists its targets before plugins are configured.
cpu.instruction_sets = lambda: ["relayed"]
cpu.use_instruction_set = lambda name: None


class Pointer:
    def __init__(self, tensor):
        self.storage = tensor.untyped_storage()
        self.offset = tensor.storage_offset() * tensor.element_size()


def words(*values):
    return struct.pack(f"{len(values)}q", *values)


def tensors_in(field):
    if isinstance(field, dict):
        field = list(field.values())
    if isinstance(field, list):
        return [x for part in field for x in tensors_in(part)]
    return [field] if torch.is_tensor(field) and field.numel() else []


def call(process, number, pack, fields, threads):
    # The extension lays the job out. The words that hold a tensor's address are its pointers.
    job = memoryview(pack(fields)).cast("q")
    tensors = {x.data_ptr(): x for x in tensors_in(fields)}
    pointers = {i: Pointer(tensors[word]) for i, word in enumerate(job) if word in tensors}
    # One buffer for each storage, so that a query that is the key stays so.
    sizes = {x.storage.data_ptr(): x.storage.nbytes() for x in pointers.values()}
    request = [words(number, threads, len(job), *job)]
    request += [words(len(sizes))]
    request += [words(size) + ctypes.string_at(start, size) for start, size in sizes.items()]
    request += [words(len(pointers))]
    for i, x in pointers.items():
        request += [words(i, list(sizes).index(x.storage.data_ptr()), x.offset)]
    process.stdin.write(b"".join(request))
    process.stdin.flush()
    for start, size in sizes.items():
        reply = process.stdout.read(size)
        assert len(reply) == size, "the relay died"
        ctypes.memmove(start, reply, size)


def pytest_addoption(parser):
    parser.addoption("--relay", required=True)


def pytest_configure(config):
    command = shlex.split(config.getoption("--relay"))
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    config.add_cleanup(process.communicate)
    table = API.read_text().split("struct Kernels")[1]
    for number, name in enumerate(re.findall(r"void \(\*(\w+)\)", table)):
        pack = getattr(cpu.native, f"pack_{name}")
        setattr(cpu.native, name, partial(call, process, number, pack))
