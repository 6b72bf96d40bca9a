"""A job's documents, whose gradients come from passes through the model.

A stored source is a subclass of `Corpus`, whose `source` reads them from elsewhere.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from gramtorch.data.documents import Docs, Picked, listed
from gramtorch.options import JobSettings
from gramtorch.preparation.engine import Layout
from gramtorch.sources.live import Source


class Corpus(Picked):
    #: How its gradients are laid out, and the score that they are for, if those are fixed.
    layout: Layout | None = None
    score: str | None = None

    @property
    def documents(self) -> "Corpus":
        """Its documents alone, for a job with other weights or options."""
        return self

    def part(self, rows: Sequence[int], **changes: Any) -> "Corpus":
        """Return some of the documents.

        Stored gradients serve if they are exact, and if they suit these `changes` of their options.
        """
        part = Corpus(self.__getitem__, rows)
        part.is_part = True
        return part

    def settle(self, model: nn.Module, settings: JobSettings) -> JobSettings:
        """Return the settings of a job on it, with a value for every option."""
        return settings.settled()

    def source(self, live: Source, estimates: bool) -> Source:
        """Return the source of its gradients. With `estimates`, the caller can use inexact ones."""
        return live


def corpus_of(docs: Docs) -> Corpus:
    if isinstance(docs, Corpus):
        return docs
    items = listed("docs", docs)
    return Corpus(items.__getitem__, range(len(items)))
