"""Gradients made ready to multiply: preconditioned, and normalised or projected on request."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gramtorch.data.documents import Document
from gramtorch.files.digests import digest
from gramtorch.job.options import JobSettings
from gramtorch.passes.engine import Engine
from gramtorch.passes.gradients import Block, Factors, Gradients, Products, Schema, formed
from gramtorch.preconditioners.frozen import Preconditioner


class Tile(NamedTuple):
    """A block of the result for each key of `by`. A `mirrored` one stands for its transpose too."""

    rows: list[int]
    cols: list[int]
    parts: dict[str, Tensor]
    mirrored: bool = False

    @classmethod
    def checked(
        cls,
        rows: Sequence[Document],
        cols: Sequence[Document],
        parts: dict[str, Tensor],
        mirrored: bool,
    ) -> "Tile":
        for part in parts.values():
            _check_range(part, rows)
        return cls([doc.index for doc in rows], [doc.index for doc in cols], parts, mirrored)

    def on_cpu(self) -> "Tile":
        return self._replace(parts={name: part.cpu() for name, part in self.parts.items()})


def projected_schema(schema: Schema, width: int | None) -> Schema:
    if width is None:
        return schema
    return Schema({"projection": schema.like.new_empty(width, dtype=schema.dtype)})


class Features:
    def __init__(self, engine: Engine, precond: Preconditioner, settings: JobSettings) -> None:
        self.engine, self._cosine, self._seed = engine, settings.cosine, settings.seed
        project, key = settings.project, settings.part_of
        self.schema = projected_schema(engine.schema, project)
        with torch.no_grad():
            self._roots = precond.bind(engine.schema)
        self._whole = Products(engine.schema, self._roots.diagonals, key)
        self.products = self._whole if project is None else Products(self.schema, {}, key)
        self._sketch = None if project is None else dict(self._draw(project))

    @property
    def sketch_key(self) -> str | None:
        """A hash of the projection's draws, which torch's generator must repeat for an index."""
        return digest({"": next(iter(self._sketch.values()))[0]}) if self._sketch else None

    def share(self, docs: Sequence[Document]) -> list[Document]:
        """Return this rank's share of the documents."""
        return self.engine.ranks.partition(docs, lambda doc: doc.length)

    def gather(self, docs: Sequence[Document]) -> Gradients:
        if self._sketch is None:
            return self.prepare(self.engine.gather(docs))
        parts = list(self.stream(docs))
        return Gradients.join(parts, torch.cat([part.dense for part in parts]))

    def stream(self, docs: Sequence[Document]) -> Iterator[Gradients]:
        return map(self.prepare, self.engine.stream(docs))

    def prepare(self, gradients: Gradients) -> Gradients:
        """Apply P's matrices, the cosine's norms and the projection to gradients, in place.

        P's diagonal is left to the Gram kernels, or goes into the projection's signs.
        """
        self._roots.transform(gradients)
        if self._cosine:
            norms = self._whole.squared_norms(gradients).sqrt()
            _check_range(norms[:, None], gradients.docs)
            gradients.scale(torch.where(norms > 0, 1 / norms, 0))
        if self._sketch is None:
            return gradients
        sums = self.schema.allocate(len(gradients.docs)).zero_()
        for block, (buckets, signs) in self._sketch.items():
            chunks: Iterator[Tensor | Factors] = gradients.chunks(block)
            for rows, chunk in zip(sums.split(block.chunk), chunks, strict=True):
                terms = (formed(chunk) * signs).flatten(1)
                if rows.is_cpu:
                    rows.scatter_add_(1, buckets.expand_as(terms), terms)
                else:  # With no atomics, so that each run gives the same sums.
                    rows.T.index_put_((buckets,), terms.T, accumulate=True)
        return Gradients(self.schema, gradients.docs, sums, {})

    def _draw(self, width: int) -> Iterator[tuple[Block, tuple[Tensor, Tensor]]]:
        """Draw a count sketch: each coordinate goes to one random bucket with a random sign."""
        generator, like = torch.Generator().manual_seed(self._seed), self.schema.like
        for block in self.engine.schema:
            draws = torch.randint(2 * width, block.shape, generator=generator, device="cpu")
            draws = draws.to(like.device)
            signs = (draws % 2 * 2 - 1).to(like.dtype)
            if (diagonal := self._roots.diagonals.get(block)) is not None:
                signs *= diagonal.sqrt()
            if block.param not in self.engine.schema.idle:
                yield block, (draws.flatten() // 2, signs)


def _check_range(block: Tensor, docs: Sequence[Document]) -> None:
    bad = (~block.isfinite()).sum(1)
    if bad.any():
        raise docs[int(bad.argmax())].error(
            f"expected finite products of its gradient, got an overflow of {block.dtype}"
        )
