"""Puts a job together from its source, its plan and its store."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import nn

from gramtorch.data.documents import Docs, Document
from gramtorch.files import drafts, space
from gramtorch.files.folder import Folder
from gramtorch.job import planner, streaming, tiling
from gramtorch.job.planner import KEEPS
from gramtorch.job.sinks import Shape, Tile
from gramtorch.job.store import FORMAT, Store
from gramtorch.options import JobSettings
from gramtorch.passes import available
from gramtorch.passes.budget import Budget
from gramtorch.passes.gradients import Gradients, Schema
from gramtorch.preconditioners import needs_of, sample_of
from gramtorch.preparation import identity
from gramtorch.sources.features import Features, projected_schema
from gramtorch.sources.live import Source
from gramtorch.sources.opening import open_source
from gramtorch.sources.shards import Shards
from gramtorch.sources.transfers import open_transfers

_LONG_SECONDS = 60


@contextmanager
def open_job(
    model: nn.Module, docs: Docs, queries: Docs | None, settings: JobSettings, **options: bool
) -> Iterator["Job"]:
    """The `options` are those of `open_source`."""
    folder = None if settings.store is None else Folder(settings.store, FORMAT)
    with open_source(model, docs, queries, settings, folder, **options) as source:
        job = Job(source, folder)
        if folder and job.manifest:
            folder.compare(job.manifest, source.key)
        with job.resources:
            yield job


class Job:
    """A job's inputs, checked. `tiles` runs it by the result of `plan`. `folder` is its store."""

    def __init__(self, source: Source, folder: Folder | None = None) -> None:
        self.source, self.engine, self.settings = source, source.engine, source.settings
        self._folder, self.resources, self.ranks = folder, ExitStack(), source.engine.ranks
        found = folder and self.ranks.on_first(folder.manifest)
        self.manifest = found[1] if found else {}
        #: Whether the features are stored sketches, whose products are only estimates.
        self.sketched = source.stored and bool(self.settings.project)
        schema, docs = self.engine.schema, self.engine.docs
        keys = list(dict.fromkeys(map(self.settings.part_of, schema)))
        like = schema.like.new_empty(0, dtype=schema.dtype)
        self.shape = Shape(len(docs), len(self.engine.queries or docs), keys, like)

    def run(
        self, result: int, file: Path | None = None, first: Sequence[int] = ()
    ) -> Iterator[Tile]:
        """Return the `tiles` of the `plan` for these arguments."""
        plan, budget = self.plan(result, file)
        if self.ranks.rank == 0:
            level = logging.WARNING if plan.seconds > _LONG_SECONDS else logging.INFO
            logging.getLogger("gramtorch").log(level, "%s", plan)
        return self.tiles(plan, budget, first)

    def plan(
        self, result: int, file: Path | None = None, *, multiplied: bool = True
    ) -> tuple[planner.Plan, Budget]:
        """Plan for `result` bytes in memory and the Gram in `file`, or refuse what cannot fit."""
        ranks, folder = self.engine.ranks, self._folder
        spill, cpu = Path(tempfile.gettempdir()).resolve(), torch.device("cpu")
        host = 0 if self.shape.like.is_cpu else available.default_bytes(cpu, ranks.local_size)
        disk = space.free_disk(folder.path.resolve() if folder else spill)
        disk = 0 if not folder and space.is_memory(spill) else int(0.9 * disk) // ranks.local_size
        host, disk = map(min, zip(*ranks.all_gather(lambda: (host, disk)), strict=True))
        plan, budget = planner.make_plan(
            self.load(result)._replace(multiplied=multiplied),
            self.engine.budget,
            host,
            disk,
            self.manifest.get("keep"),
        )
        ranks.on_first(lambda: self._check_disk(plan.disk * ranks.size, file))
        return plan, budget

    def tiles(
        self, plan: planner.Plan, budget: Budget, first: Sequence[int] = ()
    ) -> Iterator[Tile]:
        """Yield every tile of the result once, on every rank, with the rows in `first` early."""
        engine, settings, keep = self.engine.within(budget), self.settings, KEEPS[plan.keep]
        store, held = self._open_store(plan), None
        if keep.resident and not settings.project:
            if not keep.shards:
                held = [engine.gather(engine.docs)]
            elif not settings.storage:
                held = engine.hold_share()
        features = self.source.features(budget, held, folder=self._folder)
        if keep.shards:
            shards = self._shards(keep.shards, features, store, held or [])
            yield from tiling.tiled(features, shards, store)
        elif held:
            yield from streaming.in_memory(features, held.pop(), engine.queries)
        else:
            yield from self._streamed(features, store, set(first))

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

    def _shards(
        self, place: str, features: Features, store: Store | None, held: list[Gradients]
    ) -> Shards:
        home: Folder | torch.device = self.shape.like.device
        if place == "host":
            home = torch.device("cpu")
        elif store:
            home = store.folder
        elif place == "disk":
            parent = Path(tempfile.gettempdir())
            drafts.remove_stale(parent, "gramkernels-")
            home = Folder(
                self.resources.enter_context(drafts.scratch(parent, "gramkernels-")), FORMAT
            )
        dtype = torch.bfloat16 if self.settings.storage else features.schema.dtype
        id_of = store.ids.__getitem__ if store else lambda doc: f"{doc.source} {doc.index}"
        transfers = self.resources.enter_context(open_transfers(self.shape.like.device))
        shards = Shards(features.schema, dtype, home, id_of, transfers)
        for shard, docs in (store.shards() if store else {}).items():
            shards.adopt(shard, docs)
        while held:
            shards.put(features.prepare(held.pop()), reused=False)
        return shards

    def _open_store(self, plan: planner.Plan) -> Store | None:
        engine, folder = self.engine, self._folder
        if folder is None:
            return None

        def claim() -> None:
            self.resources.enter_context(folder.writing())
            identity.claim_or_verify(
                folder,
                engine,
                self.source.key | identity.of_code(engine),
                **engine.layout._asdict(),
                keep=plan.keep,
            )

        engine.ranks.on_first(claim)
        if not all(engine.ranks.all_gather(lambda: folder.manifest() is not None)):
            raise ValueError(f"store: expected a folder that all ranks share, got {folder.path}")
        return Store(folder, engine)

    def load(self, result: int) -> planner.Load:
        """Return the job's sizes, with `result` bytes in memory."""
        engine, source, settings = self.engine, self.source.precond, self.settings
        schema = projected_schema(engine.schema, settings)

        def side(docs: Sequence[Document], schema: Schema = schema) -> planner.Side:
            tokens = sum(doc.length for doc in docs)
            return planner.Side(len(docs), tokens, sum(map(schema.nbytes, docs)))

        vectors = 2 * (isinstance(source, str) or bool(source.roots)) + 3 * bool(settings.project)
        sample = sample_of(engine, source) if engine.loss.whole else []
        return planner.Load(
            side(engine.docs),
            side(engine.queries) if engine.queries else None,
            weights=engine.loss.caller.weights,
            estimates=0 if sample else isinstance(source, str) + (source == "ekfac"),
            sample=side(sample, engine.schema) if sample else None,
            ranks=engine.ranks.size,
            shrinkage=2 / schema.dtype.itemsize if settings.storage else 1.0,
            stored=self._folder is not None,
            projected=bool(settings.project),
            result=result,
            tile=min(self.shape.nbytes, tiling.BAND_DOCS**2 * len(self.shape.keys) * 4),
            vectors=0
            if engine.loss.whole
            else vectors * 4 * sum(b.param.numel() for b in engine.schema),
            needs=needs_of(engine, source),
            indexed=self.source.stored,
            narrow=engine.loss.rounding > 1e-5,
            token_flops=2.0 * sum(sum(b.shape) ** 2 for b in engine.schema.factored),
        )

    def _check_disk(self, store: int, file: Path | None) -> None:
        needs = [(file.resolve().parent, self.shape.nbytes)] if file else []
        if self._folder:
            path = self._folder.path.resolve()
            needs.append((path, store - sum(f.stat().st_size for f in path.glob("*.safetensors"))))
        for path, nbytes in needs:
            space.require(path, nbytes)
