"""Plans a job from its sizes alone: where gradients wait, how large batches are, and the cost."""

import math
from dataclasses import replace
from typing import NamedTuple

from rich.filesize import decimal

from gramtorch.job.tiling import BAND_DOCS
from gramtorch.passes.budget import Budget, Needs


class Speeds(NamedTuple):
    """Round speeds of one rank, for choosing between plans whose costs differ severalfold."""

    flops: float  # in the passes of a 16-bit model
    float32_flops: float  # in those of any other
    product_flops: float  # in the Gram, which is float32
    token_seconds: float  # the least that a token takes, in however small a model
    disk_bytes: float  # a second


SPEEDS = {"cpu": Speeds(2e11, 2e11, 2e11, 2e-5, 2e9), "cuda": Speeds(3e14, 1.5e14, 4e13, 1e-6, 2e9)}


class Side(NamedTuple):
    """The documents or the queries: their number, their tokens and their features' bytes."""

    size: int
    tokens: int
    nbytes: int  # of their features


class Load(NamedTuple):
    """The sizes of a job."""

    docs: Side
    queries: Side | None
    weights: int  # the model's parameters
    estimates: int = 0  # passes that the preconditioner takes
    ranks: int = 1
    shrinkage: float = 1.0  # the share of their size that features keep in a shard
    stored: bool = False  # whether there is a store
    projected: bool = False
    result: int = 0  # the bytes of the result that stay in memory
    tile: int = 0  # the bytes of its largest tile
    vectors: int = 0  # the bytes of a preconditioner's diagonal and of a projection's tables
    needs: Needs = Needs()  # what estimating the preconditioner takes
    indexed: bool = False  # whether the documents' features come from an index
    sample: Side | None = None  # the few documents that the preconditioner is estimated from
    multiplied: bool = True  # whether gradients meet each other, or only pass by
    narrow: bool = True  # whether the model computes in 16 bits
    token_flops: float = 0  # for each token, to whiten and multiply gradients that are factored

    @property
    def whole(self) -> bool:
        """Whether features are the gradients themselves, neither rounded nor projected."""
        return self.shrinkage == 1 and not self.projected


class Keep(NamedTuple):
    """A way of keeping gradients until they are multiplied."""

    description: str
    shards: str | None  # where shards wait, if there are any: "device", "host" or "disk"
    resident: bool  # whether all gradients are on the device at once


KEEPS = {
    "memory": Keep("hold all gradients in memory", None, True),
    "queries": Keep("hold the queries, and stream the documents", None, False),
    "device": Keep("share the gradients among the ranks' memory", "device", True),
    "host": Keep("keep the gradients in host memory", "host", False),
    "disk": Keep("keep the gradients on disk", "disk", False),
    "recompute": Keep(
        "hold a group of gradients at a time, and compute the others again", None, False
    ),
    "index": Keep("read the documents' gradients from their index", None, False),
    "nothing": Keep("take the documents a batch at a time", None, False),
}


class Room(NamedTuple):
    """Bytes that one rank may use for features."""

    device: int
    host: int  # beside a GPU's
    disk: int


class Plan(NamedTuple):
    """How a job will run. Sizes are in bytes per rank.

    Attributes:
        keep: where features wait: "memory" (all, in one process), "queries" (those alone),
            "device", "host" or "disk" (in shards), "recompute" (a group at a time) or "index".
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
            f"Plan: {KEEPS[self.keep].description}. About {decimal(self.memory)} of memory{host}, "
            f"{decimal(self.disk)} of disk, and {self.passes:.2g} × a pass over the documents."
        )


def for_features(load: Load, budget: Budget) -> Budget:
    """Return the budget less all that every way takes. Its `group_room` is for features."""
    budget = budget.reserving(load.result, "the result").providing(load.needs)
    # A tile has up to three copies while it is formed and put in place.
    return budget.favouring_gradients().with_overhead(3 * load.tile + load.vectors)


def make_plan(
    load: Load, budget: Budget, host: int, disk: int, keep: str | None = None
) -> tuple[Plan, Budget]:
    """Return a job's plan and the budget to run it in, or raise MemoryError. It changes nothing.

    Args:
        host, disk: the bytes that one rank may use there.
        keep: the way that the job's store has been using, if any.
    """
    on_cpu, budget = budget.corpus.on_cpu, for_features(load, budget)
    room = Room(budget.group_room, host, disk)
    plan = choose(load, room, SPEEDS["cpu" if on_cpu else "cuda"], keep)
    resident = KEEPS[plan.keep].resident
    if load.sample and not (resident and load.whole):
        streams = plan.keep in ("queries", "nothing") and load.ranks == 1
        kept = max(min(load.sample.nbytes, room.device - plan.memory), 0) * streams
        again = (1 - kept / load.sample.nbytes) * load.sample.tokens / load.docs.tokens
        plan = plan._replace(passes=plan.passes + again, memory=plan.memory + kept)
        budget = replace(budget, kept=kept)
    grouped = plan.keep == "recompute" or (plan.keep == "index" and plan.memory == room.device)
    if not grouped and not (resident and on_cpu):
        # A batch's gradients have a second copy while they are stored or normalised.
        copies = 1 if plan.keep == "queries" and not on_cpu else 2
        in_place = plan.keep == "memory" and not (load.queries or load.projected)
        budget = budget.favouring_batches(plan.memory, 0 if in_place else copies)
    elif plan.keep == "memory":
        budget = budget.doubling_batches(plan.memory, load.docs.tokens)
    working = budget.total - (budget.room if resident and not on_cpu else budget.group_room)
    return plan._replace(memory=min(plan.memory + working, budget.total)), budget


def choose(load: Load, room: Room, speeds: Speeds, keep: str | None = None) -> Plan:
    """Return the quickest plan that fits. `keep` is the way that a store has been using."""
    every = ways(load, room, speeds)
    if len(every) == 1:
        return next(iter(every.values()))
    streams = "queries" in every and fits(every["queries"], room)
    if load.stored:
        if keep == "queries" and not streams:
            raise MemoryError(
                f"memory: expected room for the queries' {every['queries'].memory:,} bytes, as "
                f"when this store was made, got {room.device:,}"
            )
        return every["queries" if streams and keep != "disk" else "disk"]
    order = ["queries"] * (streams and not load.estimates) + ["memory", "queries", "device", "host"]
    if name := next((name for name in order if name in every and fits(every[name], room)), None):
        return every[name]
    on_disk, again = every["disk"], every["recompute"]
    return on_disk if fits(on_disk, room) and on_disk.seconds < again.seconds else again


def fits(way: Plan, room: Room) -> bool:
    """Whether one of the `ways` fits. A store's tiles are counted when it is opened."""
    on_disk = way.disk if way.keep == "disk" else 0
    return way.memory <= max(room.device, 0) and way.host <= room.host and on_disk <= room.disk


def ways(load: Load, room: Room, speeds: Speeds) -> dict[str, Plan]:
    """Return each way that suits the job, whether it fits or not. `memory` counts features only."""
    docs, queries, ranks = load.docs, load.queries, load.ranks
    cols, both = queries or docs, docs.nbytes + (queries.nbytes if queries else 0)
    sharded = math.ceil(both * load.shrinkage / ranks)
    entries = docs.size * cols.size * (1 if queries else 0.5)
    products = entries * docs.nbytes / docs.size / 2 + docs.tokens * load.token_flops
    products /= speeds.product_flops * ranks
    flops = speeds.flops if load.narrow else speeds.float32_flops
    one_pass = docs.tokens * max(4 * load.weights / flops, speeds.token_seconds) / ranks

    def plan(
        name: str, passes: float, memory: int = 0, host: int = 0, disk: int = 0, reads: float = 0
    ) -> Plan:
        # Gradients that are held serve the estimate too.
        passes += max(load.estimates - (KEEPS[name].resident and load.whole), 0)
        seconds = passes * one_pass + products + disk * (1 + reads) / speeds.disk_bytes
        return Plan(name, passes, memory, host, disk, seconds)

    if not load.multiplied:
        return {"nothing": plan("nothing", 1)._replace(seconds=(1 + load.estimates) * one_pass)}
    if load.indexed:
        held = min(cols.nbytes, room.device)
        return {"index": Plan("index", 0, held, 0, 0, products + sharded / speeds.disk_bytes)}
    results = math.ceil(4 * entries / ranks) * load.stored
    bands = [math.ceil(side.size / BAND_DOCS) for side in (docs, cols)]
    found = [plan("queries", 1, cols.nbytes, disk=results)] if queries else []
    if not load.stored:
        groups = math.ceil(cols.nbytes / max(room.device, cols.nbytes / cols.size))
        found += [plan("memory", 1, docs.nbytes)] if ranks == 1 else []
        found += plan("device", 1, sharded), plan("host", 1, host=sharded)
        found += [plan("recompute", groups if queries else (groups - 1) / 2 + ranks, room.device)]
    found += [plan("disk", 1, disk=sharded + results, reads=2 / (1 / bands[0] + 1 / bands[1]))]
    return {way.keep: way for way in found}
