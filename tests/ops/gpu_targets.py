"""The GPU back ends for the conformance suite: on a GPU, or else interpreted and emulated."""

import contextlib
import functools
import importlib.util

import torch

from gpu import emulation, interpreter
from ops.targets import Target

DEVICE = "cuda" if interpreter.GPU else "cpu"


@contextlib.contextmanager
def running(backend, eager=False, **changes):
    """Runs a back end on `DEVICE`. With `eager`, small inputs take the paths of large ones."""
    from gpu import tunings
    from gsl_kernels.backends.triton import tuning

    if eager:
        changes = {"large_keys": 0, "large_reuse": 0, "large_work": 0, "sample_cost": 4} | changes
        changes = {"small_keys": 16} | changes
        changes = {"split_keys": 128 if interpreter.GPU else 200, "processors": 2} | changes
    stand_in = emulation.emulating if backend == "cuda" else interpreter.interpreting
    tuned = tuning.tuning_for(torch.device(DEVICE))._replace(**changes)
    with contextlib.nullcontext() if interpreter.GPU else stand_in(), tunings.forced(tuned):
        yield


def _target(name, backend, eager):
    active = functools.partial(running, backend, eager)
    # On a GPU, too, examples are dear: each new combination of options compiles a kernel.
    return Target(name, backend, DEVICE, active, slow=True)


TARGETS = []
if interpreter.AVAILABLE:
    TARGETS += [_target("triton", "triton", False), _target("screen", "triton", True)]
    if not interpreter.GPU or importlib.util.find_spec(emulation.NAME):
        TARGETS.append(_target("cuda", "cuda", True))
