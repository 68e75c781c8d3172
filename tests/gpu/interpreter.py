"""Switches on Triton's interpreter where there is no GPU. Import it before Triton."""

import contextlib
import dataclasses
import importlib.util
import os
import sys
from unittest import mock

import numpy as np
import torch

GPU = torch.cuda.is_available()
AVAILABLE = importlib.util.find_spec("triton") is not None

if AVAILABLE and not GPU and "TRITON_INTERPRET" not in os.environ:
    if "triton" in sys.modules:
        raise RuntimeError("Triton was imported before the tests could set TRITON_INTERPRET")
    os.environ["TRITON_INTERPRET"] = "1"


@contextlib.contextmanager
def interpreting():
    """Makes the interpreter quiet and quicker, and mends Triton 3.6's under NumPy 2.4."""
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
    patched = set()

    def with_scalar_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_for_launch(function):
        patched.clear()
        return patch_language(function)

    def call(self, *args, **kwargs):
        # The interpreter's own patches the whole language again on every call of a helper.
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            patch_language(self.fn)
        return self.rewrite()(*args, **kwargs)

    with (
        np.errstate(all="ignore"),
        mock.patch.object(interpreter, "_patch_lang_tensor", with_scalar_index),
        mock.patch.object(interpreter, "_patch_lang", patch_for_launch),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call),
        # This doubles each integer operation for an assertion that only debug mode makes.
        mock.patch.object(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None),
    ):
        yield


def asserting():
    """Makes the interpreter check `tl.device_assert`, as a kernel compiled to do so would."""
    from triton.runtime.interpreter import interpreter_builder as builder

    return mock.patch.object(builder, "options", dataclasses.replace(builder.options, debug=True))
