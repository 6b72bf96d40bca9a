"""Buffers that are cheap to touch for the first time, and copies that do not make the host wait."""

import ctypes
import functools
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

__all__ = ["empty", "float64_device", "release", "small_caches", "to_device", "to_float64"]

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_libc = None if _ADVICE is None else ctypes.CDLL(None)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Return an uninitialised tensor on the device of `like`. A large one asks for huge pages.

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


@contextmanager
def small_caches() -> Iterator[None]:
    """Limit the caches of oneDNN's matmuls, if their first use in this process comes inside.

    oneDNN and torch would keep 0.6 MB for each of the last 1,024 shapes, and every batch has its
    own number of tokens. They read their limits from the environment once.
    """
    unset = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"} - os.environ.keys()
    try:
        os.environ.update(dict.fromkeys(unset, "64"))
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def to_device(data: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy a small tensor or nested list to `device`, without waiting for the work queued there."""
    if isinstance(data, Tensor) and not data.is_cpu:
        return data.to(device, dtype)
    tensor = torch.as_tensor(data, dtype=dtype, device="cpu")
    if device.type == "cuda" and not (tensor.requires_grad and torch.is_grad_enabled()):
        # A copy of our own, which the caller cannot change while the device reads it.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        tensor = pinned.copy_(tensor)
    return tensor.to(device, non_blocking=True)


def to_float64(tensor: Tensor) -> Tensor:
    """Return the tensor in float64, on the CPU if its device has no such type, as Apple's."""
    return tensor.to(float64_device(tensor.device)).double()


@functools.cache
def float64_device(device: torch.device) -> torch.device:
    """Return `device` if it has float64, and otherwise the CPU."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.device("cpu")
    return device
