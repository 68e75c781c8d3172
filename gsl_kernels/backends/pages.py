"""Large CPU tensors on huge pages: faulting one in 4 KB at a time can cost more than filling it."""

import ctypes
import sys

import torch
from torch import Tensor

_PAGE, _MADV_HUGEPAGE = 2**21, 14
_madvise = getattr(ctypes.CDLL(None), "madvise", None) if sys.platform == "linux" else None


def on_huge_pages(x: Tensor) -> Tensor:
    """`x`, which is contiguous and not yet written, after asking Linux for huge pages for it."""
    if _madvise is None or torch.compiler.is_compiling() or type(x) is not Tensor:
        return x
    if x.nbytes >= 4 * _PAGE and x.is_cpu and torch.func.debug_unwrap(x) is x:
        start, stop = -(-x.data_ptr() // _PAGE) * _PAGE, (x.data_ptr() + x.nbytes) // _PAGE * _PAGE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), _MADV_HUGEPAGE)
    return x
