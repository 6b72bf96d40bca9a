"""Large CPU buffers that are cheap to touch for the first time, and freed ones given back."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_libc = None if _ADVICE is None else ctypes.CDLL(None)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """An uninitialised tensor on the device of `like`. On Linux a large one asks for huge pages.

    Faulting in 4 KiB pages takes longer than most kernels take to fill them.
    """
    tensor = like.new_empty(shape, dtype=dtype)
    if _libc and tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu:
        skip = -tensor.data_ptr() % _HUGE_PAGE
        start, size = (
            ctypes.c_void_p(tensor.data_ptr() + skip),
            (tensor.nbytes - skip) & -_HUGE_PAGE,
        )
        _libc.madvise(start, ctypes.c_size_t(size), _ADVICE)
    return tensor


def release() -> None:
    """Give the system the freed memory that glibc would keep."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)  # type: ignore[union-attr]
