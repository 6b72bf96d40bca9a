"""Features that are read from an index's shards, so that only queries pass through the model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gramtorch.data.documents import Document
from gramtorch.files.folder import Folder
from gramtorch.job import shards
from gramtorch.job.features import Features
from gramtorch.job.index import Index
from gramtorch.job.options import JobSettings
from gramtorch.passes.engine import Engine
from gramtorch.passes.gradients import Factors, Gradients


def places_in(folder: Folder) -> dict[str, tuple[str, int]]:
    """Return the shard and the row of each document's features, by the document's key."""
    return {
        key: (name, row)
        for name in folder.names(shards.PREFIX)
        for row, key in enumerate(folder.get(name, check=False)[1]["documents"])
    }


class StoredFeatures(Features):
    def __init__(self, engine: Engine, index: Index, settings: JobSettings) -> None:
        super().__init__(engine, index.precond, settings)
        self._folder = folder = index.folder
        folder.compare({"the projection": index.sketch_key}, {"the projection": self.sketch_key})
        self._places = engine.ranks.on_first(lambda: places_in(folder))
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
            tensors, facts = self._folder.get(name)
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
