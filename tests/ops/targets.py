"""The back ends under test, each behind the public ops with CPU tensors in and out."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import torch

import gsl_kernels as gk
from gsl_kernels.backends import cpu


@dataclasses.dataclass
class Target:
    name: str
    backend: str
    device: str = "cpu"
    active: Callable = contextlib.nullcontext
    slow: bool = False
    """Interpreted or emulated: tests then draw fewer and smaller examples."""

    def to(self, x):
        return x.to(self.device) if isinstance(x, (torch.Tensor, torch.nn.Module)) else x

    def _call(self, function, args, options):
        options = {name: self.to(x) for name, x in options.items()}
        return function(*map(self.to, args), backend=self.backend, **options)

    def topk(self, *args, **options):
        top = self._call(gk.topk, args, options)
        rows = None if top.rows is None else top.rows.cpu()
        return gk.TopK(top.values.cpu(), top.indices.cpu(), rows, top.size)

    def attention(self, *args, **options):
        return self._call(gk.topk_attention, args, options).cpu()

    def edge_scores(self, *args, **options):
        return self._call(gk.edge_scores, args, options).cpu()

    def graph(self, *args):
        """A graph on the target's device."""
        return self._call(gk.Graph.from_edge_index, args, {})


@contextlib.contextmanager
def instruction_set(name):
    before = cpu.native.instruction_set()
    cpu.use_instruction_set(name)
    try:
        yield
    finally:
        cpu.use_instruction_set(before)


CPU_TARGETS = [
    Target(name, "cpu", active=functools.partial(instruction_set, name))
    for name in cpu.instruction_sets()
]
TARGETS = [*CPU_TARGETS, Target("chunked", "chunked")]
