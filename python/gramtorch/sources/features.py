"""Gradients made ready to multiply: preconditioned, and normalised or projected on request."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gramtorch.data.documents import Document
from gramtorch.options import JobSettings
from gramtorch.passes.gradients import Gradients, Products, Schema
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.preparation.engine import Engine
from gramtorch.sources.sketches import CountSketch, Sketch, TwoSidedSketch


def _kind_of_sketch(settings: JobSettings) -> type[Sketch]:
    return TwoSidedSketch if settings.scoring.layers else CountSketch


def projected_schema(schema: Schema, settings: JobSettings) -> Schema:
    if settings.project is None:
        return schema
    width = _kind_of_sketch(settings).width(schema, settings.project)
    return Schema({"projection": schema.like.new_empty(width, dtype=schema.dtype)})


class Features:
    def __init__(
        self,
        engine: Engine,
        precond: Preconditioner,
        settings: JobSettings,
        ready: list[Gradients] | None = None,
    ) -> None:
        """`ready` are batches of gradients that need no pass. `stream` empties the list."""
        self.engine, self.precond, self._ready = engine, precond, ready or []
        self._cosine, project, key = settings.cosine, settings.project, settings.part_of
        self.schema = projected_schema(engine.schema, settings)
        with torch.no_grad():
            self.roots = precond.bind(engine.schema)
        self._whole = Products(engine.schema, self.roots.diagonals, key)
        self.products, self.sketch = self._whole, None
        if project is not None:
            kind, self.products = _kind_of_sketch(settings), Products(self.schema, {}, key)
            self.sketch = kind(engine.schema, self.roots.diagonals, project, settings.seed or 0)

    @property
    def sketch_key(self) -> str | None:
        return None if self.sketch is None else self.sketch.key

    def share(self, docs: Sequence[Document]) -> list[Document]:
        """Return this rank's share of the documents."""
        return self.engine.ranks.partition(docs, lambda doc: doc.length)

    def gather(self, docs: Sequence[Document]) -> Gradients:
        if self.sketch is None:
            return self.prepare(self.engine.gather(docs))
        parts = list(self.stream(docs))
        return Gradients.join(parts, torch.cat([part.dense for part in parts]))

    def stream(self, docs: Sequence[Document]) -> Iterator[Gradients]:
        left = dict.fromkeys(docs)
        while self._ready and all(doc in left for doc in self._ready[-1].docs):
            for doc in self._ready[-1].docs:
                del left[doc]
            yield self.prepare(self._ready.pop())
        yield from map(self.prepare, self.engine.stream([*left]))

    def prepare(self, gradients: Gradients) -> Gradients:
        """Apply P's matrices, the cosine's norms and the projection to gradients, in place.

        P's diagonal is left to the Gram kernels, or goes into the projection's signs.
        """
        self.roots.transform(gradients)
        if self._cosine:
            norms = self._whole.squared_norms(gradients).sqrt()
            check_range(norms[:, None], gradients.docs)
            gradients.scale(torch.where(norms > 0, 1 / norms, 0))
        if self.sketch is None:
            return gradients
        sums = self.schema.allocate(len(gradients.docs))
        self.sketch.write(gradients, sums)
        return Gradients(self.schema, gradients.docs, sums, {})


def check_range(block: Tensor, docs: Sequence[Document]) -> None:
    bad = (~block.isfinite()).sum(1)
    if bad.any():
        raise docs[int(bad.argmax())].error(
            f"expected finite products of its gradient, got an overflow of {block.dtype}"
        )
