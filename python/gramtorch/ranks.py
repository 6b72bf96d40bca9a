"""The processes that share a job through torch.distributed, and their collective operations."""

import heapq
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gramkernels.memory import empty

# Ranks meet this often. Each meeting leaves a rank idle for up to one batch.
_ROUND_SECONDS = 30.0
_PATIENCE_SECONDS = 5.0
_ALONE = "For a job on this rank alone, pass distributed=False."


class Ranks:
    """The ranks of one job. In a single process, every method simply does the work itself."""

    def __init__(self, objects: Any = None, tensors: Any = None, timeout: float = 0.0) -> None:
        """`objects` is a gloo group for Python objects, and `tensors` one for the device."""
        self._objects, self._tensors, self._round = (
            objects,
            tensors,
            min(_ROUND_SECONDS, timeout / 4),
        )
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if objects else (0, 1)
        hosts = self.all_gather(socket.gethostname)
        #: How many ranks share this machine's memory and disk.
        self.local_size = hosts.count(hosts[self.rank])

    def all_gather[T](self, function: Callable[[], T]) -> list[T]:
        """Call the function on every rank, and return all the results.

        An error on one rank is raised on all.
        """
        if self.size == 1:
            return [function()]
        outcomes: list[Any] = [None] * self.size
        try:
            value = function()
        except Exception as error:
            known = isinstance(error, ValueError | OSError | MemoryError)
            told = error if known else RuntimeError(f"rank {self.rank} failed: {error!r}")
            self._call(dist.all_gather_object, outcomes, (None, told), group=self._objects)
            raise
        self._call(dist.all_gather_object, outcomes, (value, None), group=self._objects)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [value for value, _ in outcomes]

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        self.all_gather(lambda: None)

    def on_first[T](self, function: Callable[[], T]) -> T:
        """Call the function on rank 0 alone, and return its result on every rank."""
        results: list[Any] = self.all_gather(lambda: None if self.rank else function())
        return results[0]

    def check_same(self, facts: Callable[[], Mapping[str, Any]]) -> None:
        """Raise an error that names the first fact on which the ranks differ."""
        if self.size > 1:
            first, *others = self.all_gather(facts)
            for rank, own in enumerate(others, 1):
                if odd := [name for name in first if own.get(name) != first[name]]:
                    raise ValueError(
                        f"expected the same {odd[0]} on every rank, got others on rank {rank}. "
                        "Pass distributed=False for a job of one rank's own."
                    )

    def partition[T](self, items: Sequence[T], size: Callable[[T], int]) -> list[T]:
        """Return this rank's share of the items, so that all shares have about the same size."""
        if self.size == 1:
            return list(items)
        loads, own = [(0, rank) for rank in range(self.size)], []
        for item in sorted(items, key=size, reverse=True):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + size(item), rank))
            if rank == self.rank:
                own.append(item)
        return own

    def gather_stream[T](self, work: Iterable[T]) -> Iterator[T]:
        """Yield what every rank's `work` yields.

        The ranks exchange results every few seconds, so one that has died is soon noticed.
        """
        if self.size == 1:
            yield from work
            return
        rest = iter(work)

        def turn() -> tuple[list[T], bool]:
            items, deadline = [], time.monotonic() + self._round
            for item in rest:
                items.append(item)
                if time.monotonic() > deadline:
                    return items, True
            return items, False

        busy = True
        while busy:
            turns = self.all_gather(turn)
            busy = any(more for _, more in turns)
            yield from (item for items, _ in turns for item in items)

    def for_each[T](self, items: Iterable[T], action: Callable[[T], object]) -> None:
        """Call `action` on this rank's own items, keeping in step as `gather_stream` does."""

        def work() -> Iterator[None]:
            for item in items:
                action(item)
                yield None

        deque(self.gather_stream(work()), maxlen=0)

    def all_reduce(self, sums: dict[str, Tensor], device: torch.device) -> None:
        """Sum each tensor over the ranks, in place. A rank that lacks a name gives zeros."""
        if self.size > 1:
            kinds = self.all_gather(lambda: {name: (t.shape, t.dtype) for name, t in sums.items()})
            for name, (shape, dtype) in sorted(
                {k: v for own in kinds for k, v in own.items()}.items()
            ):
                own = sums[name] if name in sums else torch.zeros(shape, dtype=dtype, device=device)
                sums[name] = own.contiguous()
                self._call(dist.all_reduce, sums[name], group=self._tensors)

    def all_to_all(self, pieces: Sequence[Tensor]) -> Tensor:
        """Send matrix j to rank j, and return the matrices that arrive, stacked by rank."""
        if self.size == 1:
            return pieces[0]
        like, rows = pieces[self.rank], torch.tensor([len(piece) for piece in pieces], device="cpu")
        coming = torch.empty_like(rows)
        self._call(dist.all_to_all_single, coming, rows, group=self._objects)
        out = empty(like, (int(coming.sum()), like.shape[1]), like.dtype)
        joined = empty(like, [sum(piece.numel() for piece in pieces)], like.dtype)
        sent = torch.cat([piece.flatten() for piece in pieces], out=joined).view(torch.uint8)
        splits = (coming * like.shape[1] * like.itemsize).tolist(), [p.nbytes for p in pieces]
        received = out.view(-1).view(torch.uint8)
        self._call(dist.all_to_all_single, received, sent, *splits, group=self._tensors)
        return out

    def _call(self, collective: Callable[..., Any], *args: Any, group: Any) -> None:
        try:
            collective(*args, group=group)
        except RuntimeError as error:
            raise ConnectionError(
                f"rank {self.rank} lost another rank, which died or timed out. With a store, the "
                f"same call resumes the job. The cause: {error!s:.200}"
            ) from error


@contextmanager
def open_ranks(distributed: bool, device: torch.device, timeout: float) -> Iterator[Ranks]:
    """Yield all the ranks if there is a process group, and otherwise this process alone.

    The job gets process groups of its own, which carry its timeout.
    """
    if not (distributed and dist.is_available() and dist.is_initialized()):
        yield Ranks()
        return
    with ExitStack() as stack:
        groups = []
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        notice = threading.Timer(_PATIENCE_SECONDS, _say_waiting, [dist.get_rank(), timeout])
        notice.start()
        try:
            for backend in ["gloo", "nccl"][: 1 + (device.type == "cuda")]:
                groups.append(dist.new_group(backend=backend, timeout=timedelta(seconds=timeout)))
                stack.callback(dist.destroy_process_group, groups[-1])
            ranks = Ranks(groups[0], groups[-1], timeout)
        except RuntimeError as error:
            raise ConnectionError(f"the other ranks did not join the job. {_ALONE}") from error
        finally:
            notice.cancel()
        yield ranks


def _say_waiting(rank: int, timeout: float) -> None:
    message = "Rank %d is waiting up to %g s for the others to make the same call. %s"
    logging.getLogger("gramtorch").warning(message, rank, timeout, _ALONE)
