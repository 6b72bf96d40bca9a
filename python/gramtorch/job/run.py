"""Puts a job together: its ranks, engine, plan, store and preconditioner."""

import logging
import tempfile
from collections.abc import Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gramtorch.data.documents import Docs, Document
from gramtorch.files import drafts, space
from gramtorch.files.digests import digest
from gramtorch.files.folder import Folder
from gramtorch.job import identity, planner, streaming, tiling
from gramtorch.job.features import Features, Tile, projected_schema
from gramtorch.job.index import Index
from gramtorch.job.options import JobSettings
from gramtorch.job.planner import KEEPS
from gramtorch.job.shards import Shards
from gramtorch.job.sinks import Shape
from gramtorch.job.store import FORMAT, Store
from gramtorch.job.stored import StoredFeatures
from gramtorch.job.transfers import open_transfers
from gramtorch.models import structure
from gramtorch.passes import available
from gramtorch.passes.budget import Budget
from gramtorch.passes.engine import Engine, Layout, open_engine
from gramtorch.passes.gradients import Gradients, Schema
from gramtorch.preconditioners import fit, needs_of, resolve, sample_of
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.ranks import open_ranks

_LONG_SECONDS = 60


@contextmanager
def open_job(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None,
    settings: JobSettings,
    *,
    whole: bool = False,
    shortlisting: bool = False,
    layout: Layout | None = None,
) -> Iterator["Job"]:
    """Join the other ranks and prepare the model.

    If the `whole` result is to be held and memory cannot hold it, no document is read. A tracing
    index has sketches unasked, so they serve only a job that is `shortlisting`.
    """
    index = docs if isinstance(docs, Index) else None
    if index is not None:
        settings, layout = index.adopt(model, settings), index.layout
        if settings.traces and settings.project and not shortlisting:
            index = index.exactly(range(len(index)))
            settings = replace(settings, project=None, storage=None)
    device = structure.device_of(model)
    source = resolve(model, settings.precond) if index is None else index.precond
    if ((kind := source if isinstance(source, str) else source.kind) == "trace") != settings.traces:
        raise ValueError(
            f"precond: expected one that suits the score {settings.score!r}, got {kind!r}. The "
            "score 'trace' takes the preconditioner 'trace', and the score 'step' any other."
        )
    if settings.traces and not isinstance(source, str):
        layout = Layout(list(source.roots), [])
    if whole and isinstance(docs, Sized) and isinstance(cols := queries or docs, Sized):
        total = available.total_bytes(settings.memory, device, 1)
        if (result := 4 * len(docs) * len(cols)) > total:
            raise MemoryError(
                f"memory: expected over {result:,} bytes for the result alone, got {total:,}. "
                "write_gram, top_k and ridge_scores do not hold it."
            )
    folder = None if settings.store is None else Folder(settings.store, FORMAT)
    with open_ranks(settings.distributed, device, settings.timeout) as ranks, ExitStack() as stack:
        stored = manifest[1] if folder and (manifest := ranks.on_first(folder.manifest)) else {}
        layout = Layout(stored["factored"], stored.get("idle", [])) if stored else layout
        opening = open_engine(model, docs, queries, settings, ranks, layout)
        engine = stack.enter_context(opening)
        job = Job(engine, source, settings, folder, stored.get("keep"), index)
        ranks.check_same(lambda: job.key | {"documents": identity.of_documents(engine.docs)})
        if index is not None:
            ranks.on_first(partial(index.verify, engine))
        if folder and stored:
            folder.compare(stored, job.key)
        with job.resources:
            yield job


class Job:
    """A job's inputs, checked. `tiles` runs it by the result of `plan`."""

    def __init__(
        self,
        engine: Engine,
        source: Preconditioner | str,
        settings: JobSettings,
        folder: Folder | None = None,
        kept: str | None = None,
        index: Index | None = None,
    ) -> None:
        """`folder` is the store, and `kept` is the way in which it has been keeping gradients."""
        self.engine, self.source, self.settings = engine, source, settings
        self._folder, self._kept, self.resources = folder, kept, ExitStack()
        self._fitted: Preconditioner | None = None
        self.ranks, self._index = (
            engine.ranks,
            index if index is not None and index.stored else None,
        )
        #: Whether the features are an index's sketches, whose products are only estimates.
        self.sketched = self._index is not None and bool(settings.project)
        keys = list(dict.fromkeys(map(settings.part_of, engine.schema)))
        like = engine.schema.like.new_empty(0, dtype=engine.schema.dtype)
        self.shape = Shape(len(engine.docs), len(engine.queries or engine.docs), keys, like)

    def run(
        self, result: int, file: Path | None = None, first: Sequence[int] = ()
    ) -> Iterator[Tile]:
        """Return the `tiles` of the `plan` for these arguments."""
        return self.tiles(*self.plan(result, file), first)

    def exact_tiles(self, rows: Sequence[int], result: int) -> Iterator[Tile]:
        """Yield the tiles of some documents of a sketched index, by a pass through the model."""
        engine = self.engine.limited_to([self.engine.docs[row] for row in rows])
        job = Job(engine, self.source, replace(self.settings, project=None, storage=None))
        with job.resources:
            yield from job.run(result)

    def features(
        self,
        budget: Budget,
        held: list[Gradients] | None = None,
        precond: Preconditioner | None = None,
        folder: Folder | None = None,
    ) -> Features:
        """Return the source of the features, under the job's preconditioner unless given one.

        An estimate keeps its unfinished sums in the job's store, or else in `folder`.
        """
        engine = self.engine.within(budget)
        if self._index is not None:
            return StoredFeatures(engine, self._index, self.settings)
        ready = list[Gradients]()

        def keep(batch: Gradients) -> None:
            if sum(own.nbytes for own in (*ready, batch)) <= budget.kept:
                ready.append(batch)

        self._fitted = (
            self._fitted or precond or fit(engine, self.source, held, self._folder or folder, keep)
        )
        return Features(engine, self._fitted, self.settings, ready)

    def fixed(self) -> JobSettings:
        """Return the settings with the preconditioner that has been estimated, for other jobs."""
        return replace(self.settings, precond=self._fitted or self.source)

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
            self._kept,
        )
        ranks.on_first(lambda: self._check_disk(plan.disk * ranks.size, file))
        return plan, budget

    def tiles(
        self, plan: planner.Plan, budget: Budget, first: Sequence[int] = ()
    ) -> Iterator[Tile]:
        """Yield every tile of the result once, on every rank, with the rows in `first` early."""
        engine, settings, keep = self.engine.within(budget), self.settings, KEEPS[plan.keep]
        if engine.ranks.rank == 0:
            level = logging.WARNING if plan.seconds > _LONG_SECONDS else logging.INFO
            logging.getLogger("gramtorch").log(level, "%s", plan)
        store, held = self._open_store(plan), None
        if keep.resident and not settings.project:
            if not keep.shards:
                held = [engine.gather(engine.docs)]
            elif not settings.storage:
                held = engine.hold_share()
        features = self.features(budget, held)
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
                self.key | identity.of_code(engine),
                **engine.layout._asdict(),
                keep=plan.keep,
            )

        engine.ranks.on_first(claim)
        if not all(engine.ranks.all_gather(lambda: folder.manifest() is not None)):
            raise ValueError(f"store: expected a folder that all ranks share, got {folder.path}")
        return Store(folder, engine)

    @cached_property
    def key(self) -> dict[str, Any]:
        """All that the results depend on, except the list of documents, which may grow."""
        engine, source, settings = self.engine, self.source, self.settings
        key = identity.settings(engine) | {"queries": identity.of_documents(engine.queries or [])}
        if isinstance(source, str):
            key["precond"] = source
            key["the preconditioner's documents"] = identity.of_documents(engine.docs)
        else:
            key["precond"] = digest(source.tensors()) if source.roots else "identity"
        key |= {name: getattr(settings, name) for name in ("by", "cosine", "storage", "project")}
        key["the queries' own loss"] = True if settings.query_loss_fn else None
        key["score"] = settings.score if settings.traces else None
        return key | {"seed": settings.seed if settings.project else 0}

    def load(self, result: int) -> planner.Load:
        """Return the job's sizes, with `result` bytes in memory."""
        engine, source, settings = self.engine, self.source, self.settings
        schema = projected_schema(engine.schema, settings)

        def side(docs: Sequence[Document], schema: Schema = schema) -> planner.Side:
            tokens = sum(doc.length for doc in docs)
            return planner.Side(len(docs), tokens, sum(map(schema.nbytes, docs)))

        vectors = 2 * (isinstance(source, str) or bool(source.roots)) + 3 * bool(settings.project)
        sample = sample_of(engine, source) if settings.traces else []
        return planner.Load(
            side(engine.docs),
            side(engine.queries) if engine.queries else None,
            weights=sum(param.numel() for param in engine.model.parameters()),
            estimates=0 if sample else isinstance(source, str) + (source == "ekfac"),
            sample=side(sample, engine.schema) if sample else None,
            ranks=engine.ranks.size,
            shrinkage=2 / schema.dtype.itemsize if settings.storage else 1.0,
            stored=self._folder is not None,
            projected=bool(settings.project),
            result=result,
            tile=min(self.shape.nbytes, tiling.BAND_DOCS**2 * len(self.shape.keys) * 4),
            vectors=0
            if settings.traces
            else vectors * 4 * sum(b.param.numel() for b in engine.schema),
            needs=needs_of(engine, source),
            indexed=self._index is not None,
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
