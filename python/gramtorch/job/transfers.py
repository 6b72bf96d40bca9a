"""Moves features between a GPU and the host in large pinned pieces, while the GPU computes."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gramkernels.memory import empty

_PIECE_BYTES = 128 << 20


class Transfers:
    """Runs tasks one at a time: for a CUDA device on a thread and stream of their own."""

    def __init__(self, device: torch.device, worker: ThreadPoolExecutor | None = None) -> None:
        self._device, self._worker = device, worker
        self._stream = torch.cuda.Stream(device) if worker else None
        #: Whether tasks run beside the caller, which must then leave their tensors alone.
        self.overlaps = worker is not None

    def submit[T](self, task: Callable[[], T]) -> Future[T]:
        """Start a task after the device's work so far. Its own work is done when its result is."""
        if self._worker is None:
            done = Future[T]()
            done.set_result(task())
            return done
        return self._worker.submit(
            self._run, task, torch.cuda.current_stream(self._device).record_event()
        )

    def ahead[T](self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        """Yield each task's result. The next task runs while the caller works on this one."""
        if not self.overlaps:
            yield from (task() for task in tasks)
            return
        running = None
        for task in tasks:
            running, before = self.submit(task), running
            if before:
                yield before.result()
        if running:
            yield running.result()

    def _run[T](self, task: Callable[[], T], ready: Any) -> T:
        assert self._stream
        with torch.cuda.stream(self._stream):
            self._stream.wait_event(ready)
            result = task()
            self._stream.synchronize()
        return result


def has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def open_transfers(device: torch.device) -> Iterator[Transfers]:
    if not has_streams(device):
        yield Transfers(device)
        return
    with ThreadPoolExecutor(1, "gramkernels-transfers") as worker:
        yield Transfers(device, worker)


def download(matrix: Tensor) -> Tensor:
    """Copy a matrix to the host. Each piece is unpacked while the next one travels."""
    if not has_streams(matrix.device) or not matrix.numel():
        return matrix.cpu().contiguous()
    out = empty(matrix.new_empty(0, device="cpu"), matrix.shape, matrix.dtype)
    unpack: Callable[[], Any] | None = None
    for piece in _pieces(matrix):
        pinned = _pinned(matrix[piece]).copy_(matrix[piece], non_blocking=True)
        arrived = torch.cuda.current_stream(matrix.device).record_event()
        if unpack:
            unpack()
        unpack = partial(_unpack, arrived, out[piece], pinned)
    if unpack:
        unpack()
    return out


def upload(target: Tensor, source: Tensor) -> None:
    """Copy a matrix to a contiguous `target`. Each piece travels while the next is packed."""
    if not (has_streams(target.device) and source.is_cpu and source.numel()):
        target.copy_(source)
        return
    sent = None
    for piece in _pieces(source):
        pinned = _pinned(source[piece]).copy_(source[piece])
        if sent:
            sent.synchronize()  # No more than two pieces are pinned.
        target[piece].copy_(pinned, non_blocking=True)
        sent = torch.cuda.current_stream(target.device).record_event()


def _unpack(arrived: Any, target: Tensor, pinned: Tensor) -> None:
    arrived.synchronize()
    target.copy_(pinned)


def _pieces(matrix: Tensor) -> Iterator[tuple[slice, slice]]:
    """Split a matrix into runs of whole rows, or of one row's columns."""
    (rows, cols), entries = matrix.shape, _PIECE_BYTES // matrix.itemsize
    height = max(entries // cols, 1)
    for row in range(0, rows, height):
        for col in range(0, cols, entries):
            yield slice(row, row + height), slice(col, col + entries)


def _pinned(like: Tensor) -> Tensor:
    """Return a pinned buffer. torch reuses freed ones once their copies have ended."""
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)
