"""Features that are read from an index's shards, so that only queries pass through the model."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gramtorch.data.documents import Document
from gramtorch.files.folder import Folder
from gramtorch.options import JobSettings
from gramtorch.passes.budget import Budget
from gramtorch.passes.gradients import Factors, Gradients
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.preparation.engine import Engine
from gramtorch.sources import shards
from gramtorch.sources.features import Features
from gramtorch.sources.live import Source


class StoredSource(Source):
    """The features in a folder's shards. `contents` stands for the documents that it has."""

    stored = True

    def __init__(
        self, live: Source, folder: Folder, sketch: str | None, contents: Hashable
    ) -> None:
        super().__init__(live.engine, live.precond, live.settings)
        self._folder, self._sketch, self._contents = folder, sketch, contents

    def features(self, budget: Budget, *_: Any, **__: Any) -> Features:
        engine, folder = self.engine.within(budget), self._folder
        assert not isinstance(self.precond, str)
        # A repair of the index changes its shards, and leaves its contents as they are.
        find = partial(shards.places_in, folder)
        places = engine.ranks.on_first(
            lambda: engine.findings.recall((self._contents, *folder.names(shards.PREFIX)), find)
        )
        found = StoredFeatures(engine, self.precond, self.settings, folder, places)
        folder.compare({"the projection": self._sketch}, {"the projection": found.sketch_key})
        return found


class StoredFeatures(Features):
    def __init__(
        self,
        engine: Engine,
        precond: Preconditioner,
        settings: JobSettings,
        folder: Folder,
        places: Mapping[str, tuple[str, int]],
    ) -> None:
        super().__init__(engine, precond, settings)
        self._folder, self._places = folder, places
        if lost := [doc for doc in engine.docs if doc.key not in self._places]:
            raise ValueError(
                f"index: {folder.path} is damaged: the gradients of {len(lost)} documents are "
                "missing. Add to the index again, which computes them."
            )

    def share(self, docs: Sequence[Document]) -> list[Document]:
        """Each shard goes whole to one rank."""
        groups = list(self._by_shard(docs).values())
        return [doc for group in self.engine.ranks.partition(groups, len) for doc in group]

    def gather(self, docs: Sequence[Document]) -> Gradients:
        if docs[0].source == "queries":
            return super().gather(docs)
        dense, parts, done = self.schema.allocate(len(docs)), [], 0
        for part in self.stream(docs):
            rows = dense[done : (done := done + len(part.docs))]
            parts.append(replace(part, dense=rows.copy_(part.dense)))
        return Gradients.join(parts, dense)

    def stream(self, docs: Sequence[Document]) -> Iterator[Gradients]:
        if docs and docs[0].source == "queries":
            yield from super().stream(docs)
            return
        like, step = self.schema.like.new_empty(0, dtype=self.schema.dtype), self._step
        for name, own in self._by_shard(docs).items():
            stamp = (found := self._folder.file(name).stat()).st_ino, found.st_ctime_ns
            self.engine.findings.recall(
                (name, stamp), partial(shards.listed_in, self._folder, name, check=True)
            )
            tensors, facts = self._folder.get(name, check=False)
            shard = shards.gradients_in(tensors, self.schema, facts["documents"])
            for start in range(0, len(own), step):
                rows = [self._places[doc.key][1] for doc in own[start : start + step]]
                span = range(rows[0], rows[-1] + 1)
                part = shard.select(span if rows == list(span) else rows)
                factored = {
                    block: Factors(left.to(like), right.to(like), bounds)
                    for block, (left, right, bounds) in part.factored.items()
                }
                yield Gradients(
                    self.schema, own[start : start + step], part.dense.to(like), factored
                )
            if progress := self.engine.loss.settings.progress:
                progress(len(own))

    @property
    def _step(self) -> int:
        """How many documents' features take the room of a batch's gradients."""
        budget, docs = self.engine.budget, self.engine.docs
        largest = self.schema.nbytes(max(docs, key=lambda doc: doc.length))
        return max(budget.batch_docs * budget.corpus.largest // largest, 1)

    def _by_shard(self, docs: Sequence[Document]) -> dict[str, list[Document]]:
        groups = defaultdict(list)
        for doc in sorted(docs, key=lambda doc: self._places[doc.key]):
            groups[self._places[doc.key][0]].append(doc)
        return groups
