"""Buffers that are cheap to touch for the first time, and copies that do not make the host wait."""

import bisect
import ctypes
import functools
import math
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "Arena",
    "empty",
    "empty_like",
    "float64_device",
    "release",
    "small_caches",
    "to_device",
    "to_float64",
]

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_libc = None if _ADVICE is None else ctypes.CDLL(None)
_SMALLEST_LOAN = 128 << 10  # bytes. malloc keeps the pages of smaller blocks by itself.


class Arena:
    """CPU memory on huge pages that short-lived tensors take in turn.

    malloc gives a pass's activations back to the system, so each pass would fault its pages in
    again. An arena's pages are touched once, and last until it and all its tensors are gone.
    """

    def __init__(self, nbytes: int) -> None:
        self._free: list[tuple[int, int]] = []  # runs (start, end), in order and never adjacent
        self._returned: list[tuple[int, int]] = []
        if _ADVICE is not None and nbytes >= 4 * _HUGE_PAGE:
            with suppress(OSError):  # With no room for the mapping, the arena lends nothing.
                self._map = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
                self._free = [(0, nbytes)]
                self._map.madvise(_ADVICE)

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Let `empty` take this thread's large CPU tensors from the arena, while it has room."""
        token = _arena.set(self)
        try:
            yield
        finally:
            _arena.reset(token)

    def take(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        """Return a tensor in the first run that fits, or None if there is none."""
        while self._returned:
            self._join(*self._returned.pop())
        size = -(-math.prod(shape) * dtype.itemsize // 64) * 64
        for i, (start, end) in enumerate(self._free if size >= _SMALLEST_LOAN else ()):
            if start + size <= end:
                self._free[i : i + 1] = [(start + size, end)] if start + size < end else []
                loan = memoryview(self._map)[start : start + size]
                weakref.finalize(loan, self._returned.append, (start, start + size))
                storage = torch.frombuffer(loan, dtype=dtype).untyped_storage()
                return like.new_empty(0, dtype=dtype).set_(storage).resize_(shape)
        return None

    def _join(self, start: int, end: int) -> None:
        i = bisect.bisect(self._free, (start, end))
        if i < len(self._free) and self._free[i][0] == end:
            end = self._free.pop(i)[1]
        if i and self._free[i - 1][1] == start:
            i -= 1
            start = self._free.pop(i)[0]
        self._free.insert(i, (start, end))


_arena: ContextVar[Arena | None] = ContextVar("gramkernels_arena", default=None)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Return an uninitialised tensor on the device of `like`. A large one asks for huge pages.

    Faulting in 4 KiB pages takes longer than most kernels take to fill them.
    """
    arena = _arena.get() if like.is_cpu else None
    if arena and (loan := arena.take(like, shape, dtype)) is not None:
        return loan
    tensor = like.new_empty(shape, dtype=dtype)
    if _libc and tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu:
        skip = -tensor.data_ptr() % _HUGE_PAGE
        start, size = (
            ctypes.c_void_p(tensor.data_ptr() + skip),
            (tensor.nbytes - skip) & -_HUGE_PAGE,
        )
        _libc.madvise(start, ctypes.c_size_t(size), _ADVICE)
    return tensor


def empty_like(x: Tensor) -> Tensor:
    """Return `torch.empty_like(x)`, from `empty` if x is contiguous."""
    return empty(x, x.shape, x.dtype) if x.is_cpu and x.is_contiguous() else torch.empty_like(x)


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
