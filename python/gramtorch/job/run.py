"""Puts a job together: the team, the engine, the plan, the store and the preconditioner."""

import logging
import tempfile
from collections.abc import Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gramtorch.data.documents import Docs, Document
from gramtorch.files import drafts
from gramtorch.files.digests import digest
from gramtorch.files.folder import Folder
from gramtorch.job import identity, planner, streaming, tiling
from gramtorch.job.features import Features, Tile, projected_schema
from gramtorch.job.options import Options
from gramtorch.job.shards import Shelf
from gramtorch.job.sinks import Shape
from gramtorch.job.store import FORMAT, Store
from gramtorch.job.transfers import open_transfers
from gramtorch.models import structure
from gramtorch.passes import budget
from gramtorch.passes.engine import Engine, open_engine
from gramtorch.passes.gradients import Gradients
from gramtorch.preconditioners import fit, make_room, resolve
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.ranks import open_team

_LONG_SECONDS = 60
_TORCH_BYTES = 80 << 20  # code and caches that a first pass brings in


@contextmanager
def open_job(
    model: nn.Module, docs: Docs, queries: Docs | None, options: Options, *, whole: bool = False
) -> Iterator["Job"]:
    """A `whole` result that memory cannot hold is refused before any document is read."""
    source = resolve(model, options.precond)
    device = next(iter(structure.trainable(structure.unwrap(model)).values())).device
    if whole and isinstance(docs, Sized) and isinstance(cols := queries or docs, Sized):
        total = budget.total_bytes(options.memory, device, 1)
        if (result := 4 * len(docs) * len(cols)) > total:
            raise MemoryError(
                f"memory: expected over {result:,} bytes for the result alone, got {total:,}. "
                "write_gram, top_k and ridge_scores do not hold it."
            )
    names = "reduction", "loss_fn", "memory", "truncate", "precision", "progress"
    settings: Any = {name: getattr(options, name) for name in names}
    with (
        open_team(options.distributed, device, options.timeout) as team,
        open_engine(model, docs, queries, team=team, **settings) as engine,
        ExitStack() as stack,
    ):
        yield Job(engine, source, options, stack)


class Job:
    """Made by `open_job`. Call `plan`, then `tiles` or `preconditioner`."""

    def __init__(
        self, engine: Engine, source: Preconditioner | str, options: Options, stack: ExitStack
    ) -> None:
        self.engine, self._source, self._options, self._stack = engine, source, options, stack
        keys = list(dict.fromkeys(map(options.key, engine.schema)))
        like = engine.schema.like.new_empty(0, dtype=engine.schema.dtype)
        self.shape = Shape(len(engine.docs), len(engine.queries or engine.docs), keys, like)
        self._folder = None if options.store is None else Folder(options.store, FORMAT)
        engine.team.agree(lambda: self._key | {"documents": identity.of_documents(engine.docs)})

    def plan(self, result: int, file: Path | None = None) -> planner.Plan:
        """Refuse a job that cannot fit, with `result` bytes in memory and its Gram in `file`."""
        engine, folder, team = self.engine, self._folder, self.engine.team
        manifest = team.first(folder.manifest) if folder else None
        stored = manifest[1] if manifest else {}
        if folder and stored:
            folder.compare(stored, self._key)
            engine.lay_out(stored["factored"])
        engine.budget.reserve(result, "the result")
        make_room(engine, self._source)
        engine.budget.favour_gradients()
        # A tile is formed before it is put in place, and a preconditioner has a few vectors.
        tile = min(self.shape.nbytes, tiling.BAND_DOCS**2 * len(self.shape.keys) * 4)
        plain = not isinstance(self._source, str) and not self._source.roots
        vectors = 2 * (not plain) + 3 * bool(self._options.project)
        extra = 3 * tile + vectors * 4 * sum(block.param.numel() for block in engine.schema)
        extra += min(_TORCH_BYTES, engine.budget.total // 4)
        extra += max(engine.budget.least - engine.budget.activations, 0)
        engine.budget.room -= min(extra, engine.budget.room - 2 * engine.budget.largest)

        device, spill = engine.schema.like.device, Path(tempfile.gettempdir()).resolve()
        host = (
            0
            if device.type == "cpu"
            else budget.default_bytes(torch.device("cpu"), team.neighbours)
        )
        disk = planner.free_disk(folder.path.resolve() if folder else spill)
        disk = 0 if not folder and planner.is_memory(spill) else int(0.9 * disk) // team.neighbours
        rooms = team.each(lambda: (host, disk))
        room = planner.Room(engine.budget.group_room, *map(min, zip(*rooms, strict=True)))
        speeds = planner.SPEEDS.get(device.type, planner.SPEEDS["cpu"])
        plan = planner.choose(self._load(), room, speeds, stored.get("keep"))
        team.first(lambda: self._check_disk(plan.disk * team.size, file))
        working = engine.budget.total - engine.budget.group_room
        if plan.keep in ("disk", "host", "queries"):
            # A batch's gradients have a second copy while they are stored or normalised.
            streams = plan.keep == "queries" and device.type != "cpu"
            engine.budget.favour_batches(plan.memory, 1 if streams else 2)
            working = engine.budget.total - engine.budget.group_room
        elif plan.keep in ("memory", "device") and device.type != "cpu":
            in_place = plan.keep == "memory" and not (engine.queries or self._options.project)
            engine.budget.favour_batches(plan.memory, 0 if in_place else 2)
            working = engine.budget.total - engine.budget.room
        self._plan = plan._replace(memory=min(plan.memory + working, engine.budget.total))
        return self._plan

    def tiles(self, first: Sequence[int] = ()) -> Iterator[Tile]:
        """Every tile of the result, once, on every rank. Rows in `first` come early if they can."""
        engine, options, keep = self.engine, self._options, self._plan.keep
        if engine.team.rank == 0:
            level = logging.WARNING if self._plan.seconds > _LONG_SECONDS else logging.INFO
            logging.getLogger("gramtorch").log(level, "%s", self._plan)
        store, held = self._open_store(), None
        if keep == "memory" and not options.project:
            held = [engine.gather(engine.docs)]
        elif keep == "device" and self._load().whole:
            held = engine.hold_share()
        choices: Any = {"cosine": options.cosine, "project": options.project, "seed": options.seed}
        features = Features(engine, self.preconditioner(held), options.key, **choices)
        if keep == "memory" and held:
            yield from streaming.in_memory(features, held.pop(), engine.queries)
        elif keep in ("memory", "queries", "recompute"):
            yield from self._streamed(features, store, set(first))
        else:
            yield from tiling.tiled(features, self._shelf(features, store, held or []), store)

    def preconditioner(self, held: list[Gradients] | None = None) -> Preconditioner:
        if not isinstance(self._source, str):
            return self._source
        return fit(self.engine, self._source, held, self._folder)

    def _streamed(self, features: Features, store: Store | None, first: set[int]) -> Iterator[Tile]:
        done = set[int]()
        for tile in store.tiles() if store else ():
            done.update(tile.rows)
            yield tile
        left = [doc for doc in self.engine.docs if doc.index not in done]
        runs = [[doc for doc in left if (doc.index in first) == early] for early in (True, False)]
        keep = [store.add] if store else []
        yield from streaming.streamed(
            features, runs if first else [left], self.engine.queries, *keep
        )

    def _shelf(self, features: Features, store: Store | None, held: list[Gradients]) -> Shelf:
        home: Folder | torch.device = self.shape.like.device
        if self._plan.keep == "host":
            home = torch.device("cpu")
        elif store:
            home = store.folder
        elif self._plan.keep == "disk":
            parent = Path(tempfile.gettempdir())
            drafts.sweep(parent, "gramkernels-")
            home = Folder(self._stack.enter_context(drafts.scratch(parent, "gramkernels-")), FORMAT)
        dtype = torch.bfloat16 if self._options.storage else features.schema.dtype
        id_of = store.ids.__getitem__ if store else lambda doc: f"{doc.source} {doc.index}"
        transfers = self._stack.enter_context(open_transfers(self.shape.like.device))
        shelf = Shelf(features.schema, dtype, home, id_of, transfers)
        for shard, docs in (store.shards() if store else {}).items():
            shelf.adopt(shard, docs)
        while held:
            shelf.put(features.prepare(held.pop()), reused=False)
        return shelf

    def _open_store(self) -> Store | None:
        engine, folder = self.engine, self._folder
        if folder is None:
            return None
        factored = [block.name for block in engine.schema if block.columns is None]

        def admit() -> None:
            self._stack.enter_context(folder.writing())
            identity.admit(
                folder,
                engine,
                self._key | identity.of_code(engine),
                factored=factored,
                keep=self._plan.keep,
            )

        engine.team.first(admit)
        if not all(engine.team.each(lambda: folder.manifest() is not None)):
            raise ValueError(f"store: expected a folder that all ranks share, got {folder.path}")
        return Store(folder, engine)

    @cached_property
    def _key(self) -> dict[str, Any]:
        """What the results depend on, but for the list of documents, which may grow."""
        engine, source, options = self.engine, self._source, self._options
        key = identity.settings(engine) | {"queries": identity.of_documents(engine.queries or [])}
        if isinstance(source, str):
            key["precond"] = source
            key["the preconditioner's documents"] = identity.of_documents(engine.docs)
        else:
            key["precond"] = digest(source.tensors()) if source.roots else "identity"
        key |= {name: getattr(options, name) for name in ("by", "cosine", "storage", "project")}
        return key | {"seed": options.seed if options.project else 0}

    def _load(self) -> planner.Load:
        engine, source = self.engine, self._source
        schema = projected_schema(engine.schema, self._options.project)

        def side(docs: Sequence[Document]) -> planner.Side:
            tokens = sum(doc.length for doc in docs)
            return planner.Side(len(docs), tokens, sum(map(schema.nbytes, docs)))

        return planner.Load(
            side(engine.docs),
            side(engine.queries) if engine.queries else None,
            sum(param.numel() for param in engine.model.parameters()),
            isinstance(source, str) + (source == "ekfac"),
            engine.team.size,
            2 / schema.dtype.itemsize if self._options.storage else 1.0,
            self._folder is not None,
            not (self._options.storage or self._options.project),
        )

    def _check_disk(self, store: int, file: Path | None) -> None:
        needs = [(file.resolve().parent, self.shape.nbytes)] if file else []
        if self._folder:
            path = self._folder.path.resolve()
            needs.append((path, store - sum(f.stat().st_size for f in path.glob("*.safetensors"))))
        for path, nbytes in needs:
            if nbytes > (free := planner.free_disk(path)):
                raise OSError(
                    f"expected {nbytes:,} bytes of free disk space in {path}, got {free:,}"
                )
