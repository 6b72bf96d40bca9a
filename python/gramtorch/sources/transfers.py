"""Moves features between a GPU and the host in large pinned pieces, while the GPU computes."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gramkernels.layers import passes_trial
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

    def download(self, matrix: Tensor) -> Tensor:
        """Copy a matrix to the host."""
        pinned = self.overlaps and not matrix.is_cpu and matrix.numel()
        return _download(matrix, _PIECE_BYTES) if pinned else matrix.cpu().contiguous()

    def upload(self, target: Tensor, source: Tensor) -> None:
        """Copy a matrix to a contiguous `target`."""
        if self.overlaps and source.is_cpu and source.numel():
            _upload(target, source, _PIECE_BYTES)
        else:
            target.copy_(source)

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
    # A new thread starts on device 0, where every rank would otherwise open a context.
    with ThreadPoolExecutor(1, "gramkernels-transfers", torch.cuda.set_device, (device,)) as worker:
        transfers = Transfers(device, worker)
        works = passes_trial(
            "The transfer through pinned memory", (device,), partial(_try, transfers, device)
        )
        yield transfers if works else Transfers(device)


def _try(transfers: Transfers, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """A matrix of many pieces goes there and back, and the device changes it between the two."""
    source = torch.arange(1 << 16, dtype=torch.float32, device="cpu").view(64, -1)
    target, piece = torch.empty_like(source, device=device), source.nbytes // 8
    transfers.submit(partial(_upload, target, source, piece)).result()
    return [(transfers.submit(partial(_download, target.add_(1), piece)).result(), source + 1)]


def _download(matrix: Tensor, piece_bytes: int) -> Tensor:
    """Each piece is unpacked while the next one travels."""
    out = empty(matrix.new_empty(0, device="cpu"), matrix.shape, matrix.dtype)
    unpack: Callable[[], Any] | None = None
    for piece in _pieces(matrix, piece_bytes):
        pinned = _pinned(matrix[piece]).copy_(matrix[piece], non_blocking=True)
        arrived = torch.cuda.current_stream(matrix.device).record_event()
        if unpack:
            unpack()
        unpack = partial(_unpack, arrived, out[piece], pinned)
    if unpack:
        unpack()
    return out


def _upload(target: Tensor, source: Tensor, piece_bytes: int) -> None:
    """Each piece travels while the next is packed."""
    sent = None
    for piece in _pieces(source, piece_bytes):
        pinned = _pinned(source[piece]).copy_(source[piece])
        if sent:
            sent.synchronize()  # No more than two pieces are pinned.
        target[piece].copy_(pinned, non_blocking=True)
        sent = torch.cuda.current_stream(target.device).record_event()


def _unpack(arrived: Any, target: Tensor, pinned: Tensor) -> None:
    arrived.synchronize()
    target.copy_(pinned)


def _pieces(matrix: Tensor, nbytes: int) -> Iterator[tuple[slice, slice]]:
    """Split a matrix into runs of whole rows, or of one row's columns."""
    (rows, cols), entries = matrix.shape, nbytes // matrix.itemsize
    height = max(entries // cols, 1)
    for row in range(0, rows, height):
        for col in range(0, cols, entries):
            yield slice(row, row + height), slice(col, col + entries)


def _pinned(like: Tensor) -> Tensor:
    """Return a pinned buffer. torch reuses freed ones once their copies have ended."""
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)
