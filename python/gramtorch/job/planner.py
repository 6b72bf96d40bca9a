"""Chooses where features wait, from a job's sizes alone, and estimates what that will cost."""

import math
import shutil
from pathlib import Path
from typing import NamedTuple

import psutil
from rich.filesize import decimal

from gramtorch.job.tiling import BAND_DOCS


class Speeds(NamedTuple):
    """Of one rank. Round figures, for choosing between plans whose costs differ severalfold."""

    flops: float  # in the model's passes
    product_flops: float  # in the Gram, which is float32
    token_seconds: float  # the least that a token takes, in however small a model
    disk_bytes: float  # a second


SPEEDS = {"cpu": Speeds(2e11, 2e11, 2e-5, 2e9), "cuda": Speeds(3e14, 4e13, 1e-6, 2e9)}


class Side(NamedTuple):
    size: int
    tokens: int
    nbytes: int  # of their features


class Load(NamedTuple):
    docs: Side
    queries: Side | None
    weights: int  # the model's parameters
    estimates: int = 0  # passes that the preconditioner takes
    ranks: int = 1
    shelved: float = 1.0  # the share of their size that features keep on a shelf
    stored: bool = False  # whether there is a store
    whole: bool = True  # whether features are the gradients, neither rounded nor projected


class Room(NamedTuple):
    """Bytes that one rank may use for features."""

    device: int
    host: int  # beside a GPU's
    disk: int


class Plan(NamedTuple):
    """How a job will run. Sizes are in bytes for each rank.

    Attributes:
        keep: where features wait: "memory" (all, in one process), "queries" (those alone),
            "device", "host" or "disk" (in shards), or "recompute" (a group at a time).
        passes: forward and backward passes a document.
        seconds: from nominal speeds. It shows the order of magnitude.
    """

    keep: str
    passes: float
    memory: int
    host: int
    disk: int
    seconds: float

    def __str__(self) -> str:
        host = f", {decimal(self.host)} of host memory" if self.host else ""
        return (
            f"Plan: {_WORDS[self.keep]}. About {decimal(self.memory)} of memory{host}, "
            f"{decimal(self.disk)} of disk, and {self.passes:.2g} × a pass over the documents."
        )


_WORDS = {
    "memory": "hold all gradients in memory",
    "queries": "hold the queries, and stream the documents",
    "device": "share the gradients among the ranks' memory",
    "host": "keep the gradients in host memory",
    "disk": "keep the gradients on disk",
    "recompute": "hold a group of gradients at a time, and compute the others again",
}


def choose(load: Load, room: Room, speeds: Speeds, keep: str | None = None) -> Plan:
    """The quickest plan that fits. `keep` is what a store has been using."""
    docs, queries, ranks = load.docs, load.queries, load.ranks
    cols, both = queries or docs, docs.nbytes + (queries.nbytes if queries else 0)
    shelved = math.ceil(both * load.shelved / ranks)
    entries = docs.size * cols.size * (1 if queries else 0.5)
    products = entries * docs.nbytes / docs.size / 2 / speeds.product_flops / ranks
    one_pass = docs.tokens * max(4 * load.weights / speeds.flops, speeds.token_seconds) / ranks

    def plan(
        name: str, passes: float, memory: int = 0, host: int = 0, disk: int = 0, reads: float = 0
    ) -> Plan:
        # Gradients that are held serve the estimate too.
        passes += max(load.estimates - (name in ("memory", "device") and load.whole), 0)
        seconds = passes * one_pass + products + disk * (1 + reads) / speeds.disk_bytes
        return Plan(name, passes, memory, host, disk, seconds)

    results = math.ceil(4 * entries / ranks) * load.stored
    bands = [math.ceil(side.size / BAND_DOCS) for side in (docs, cols)]
    on_disk = plan("disk", 1, disk=shelved + results, reads=2 / (1 / bands[0] + 1 / bands[1]))
    streaming = plan("queries", 1, cols.nbytes, disk=results)
    streams = queries is not None and queries.nbytes <= room.device
    if load.stored:
        if keep == "queries" and not streams:
            raise MemoryError(
                f"memory: expected room for the queries' {cols.nbytes:,} bytes, as when this store "
                f"was made, got {room.device:,}"
            )
        return streaming if streams and keep != "disk" else on_disk
    if ranks == 1 and docs.nbytes <= room.device and (load.estimates or not streams):
        return plan("memory", 1, docs.nbytes)
    if streams:
        return streaming
    if shelved <= room.device:
        return plan("device", 1, shelved)
    if shelved <= room.host:
        return plan("host", 1, host=shelved)
    groups = math.ceil(cols.nbytes / max(room.device, cols.nbytes / cols.size))
    again = plan("recompute", groups if queries else (groups - 1) / 2 + ranks, room.device)
    return on_disk if on_disk.disk <= room.disk and on_disk.seconds < again.seconds else again


def free_disk(path: Path) -> int:
    """Under `path`, which need not exist yet."""
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def is_memory(path: Path) -> bool:
    """Whether files there take RAM, as they do in many a /tmp."""
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    deepest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return deepest is not None and deepest.fstype in ("tmpfs", "ramfs")
