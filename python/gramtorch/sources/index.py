"""An index as its readers see it: a corpus, its features, and the options that it has fixed."""

import bisect
import itertools
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from gramtorch.data import archive, documents
from gramtorch.data.documents import Document
from gramtorch.files.digests import digest
from gramtorch.files.folder import Folder
from gramtorch.files.tensorfile import Format
from gramtorch.options import JobSettings
from gramtorch.preconditioners import resolve
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.preparation import identity
from gramtorch.preparation.engine import Engine, Layout
from gramtorch.preparation.model import Findings
from gramtorch.sources.corpus import Corpus
from gramtorch.sources.live import Source
from gramtorch.sources.stored import StoredSource

FORMAT = Format("gramkernels.index", 1)
CONTENTS, PRECONDITIONER = "contents", "frozen"
#: The options that an index's features depend on, besides the preconditioner.
FIXED = "score", "reduction", "beta", "precision", "cosine", "storage", "project", "seed"

# The files of so many bytes stay unpacked. That covers the documents whose batches are mixed.
_CACHED_BYTES, _DOC_BYTES = 96 << 20, 2000


class Index(Corpus):
    """A folder that `build_index` has made. It stands wherever `docs` does.

    A job on it takes the options that it was built with, and refuses other weights. Opening and
    querying it write nothing, so any number of processes may do so at once. `index[i]` is document
    i, with tensors for its numbers. Documents that are added later show once it is opened again.

    Attributes:
        options: those that it was built with, except `precond`.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Folder(folder, FORMAT)
        if (manifest := self.folder.manifest()) is None:
            raise ValueError(f"index: expected a folder from build_index, got {self.folder.path}")
        if not self.folder.file(CONTENTS).exists():
            raise ValueError(
                f"index: {self.folder.path} is only half built. Build it again with the same "
                "arguments, which goes on from where it stopped."
            )
        self.options: dict[str, Any] = {"score": "step"} | manifest[1]["options"]
        self.layout = Layout(manifest[1]["factored"], manifest[1]["idle"])
        contents = archive.from_json(self.folder.get(CONTENTS)[0][CONTENTS])
        self.options["truncate"] |= contents.get("truncate", False)  # An addition may set it.
        self.keys: list[str] = contents["keys"]
        self.files: list[tuple[str, int]] = contents["files"]
        self.sketch_key: str | None = contents["sketch"]
        self.score, self.is_part = self.options["score"], True
        self._changes: dict[str, Any] = {}  # of the options, in a `part`
        self._identity = (
            str(self.folder.path.resolve()),
            digest(manifest[0], [manifest[1], self.files]),
        )
        self._starts = [0, *itertools.accumulate(count for _, count in self.files)]
        self._unpacked: dict[str, tuple[list[dict[str, Any]], int]] = {}  # the latest read last
        super().__init__(self._document, range(len(self.keys)))

    def __repr__(self) -> str:
        return f"Index({str(self.folder.path)!r}, {len(self)} documents)"

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            Index,
            (self.folder.path,),
            {k: vars(self)[k] for k in ("_rows", "_changes")},
        )

    @cached_property
    def precond(self) -> Preconditioner:
        """The preconditioner that it has frozen."""
        return frozen_in(self.folder)

    @property
    def key(self) -> Hashable:  # type: ignore[override]
        """The names of its files are hashes of their documents."""
        rows = self._rows if isinstance(self._rows, range) else tuple(self._rows)
        return tuple(map(tuple, self.files)), rows

    @property
    def documents(self) -> Corpus:
        return Corpus(self._document, self._rows)

    def part(self, rows: Sequence[int], **changes: Any) -> "Index":
        view = object.__new__(Index)
        vars(view).update(vars(self), _rows=[self._rows[row] for row in rows])
        view._changes = self._changes | {"storage": None, "project": None} | changes
        return view

    def settle(self, model: nn.Module, settings: JobSettings) -> JobSettings:
        """Return the settings with the index's own options. Other values of those are refused."""
        if settings.store is not None:
            raise ValueError("store: expected none with an index, which has the gradients already")
        given = {name: own for name in FIXED if (own := getattr(settings, name)) is not None}
        self.folder.compare(self.options, given)
        if settings.precond is not None and settings.precond is not self.precond:
            if isinstance(source := resolve(model, settings.precond), str):
                self.folder.compare({"precond": self.precond.kind}, {"precond": source})
            elif digest(source.tensors()) != digest(self.precond.tensors()):
                raise self.folder.refusal("precond changed")
        options: Any = (
            self.options | self._changes | ({"truncate": True} if settings.truncate else {})
        )
        return replace(settings, **options, precond=self.precond)

    def source(self, live: Source, estimates: bool) -> Source:
        """Sketches that the user has not asked for serve only a caller that takes `estimates`."""
        engine, settings = live.engine, live.settings
        engine.ranks.on_first(partial(self.verify, engine))
        if settings.scoring.index_options and settings.project and not estimates:
            return live.exactly(range(len(self)))
        if self.options | self._changes != self.options:
            return live
        return StoredSource(live, self.folder, self.sketch_key, self._identity)

    def verify(self, engine: Engine) -> None:
        """Refuse other weights, another configuration or another loss."""

        def find(key: str) -> Document:
            doc = self._document(self.keys.index(key))
            return documents.read("docs", [doc], engine.loss.rules("docs"))[0]

        key = key_of(engine)
        check = partial(identity.claim_or_verify, self.folder, engine, key, find)
        findings = Findings() if engine.loss.settings.loss_fn else engine.findings
        findings.recall((self._identity, *key.values()), check)

    def _document(self, row: int) -> Mapping[str, Any]:
        number = bisect.bisect(self._starts, row) - 1
        name, cache = self.files[number][0], self._unpacked
        if (found := cache.pop(name, None)) is None:
            docs = archive.unpack(tensors := self.folder.get(name)[0])
            found = docs, sum(t.nbytes for t in tensors.values()) + _DOC_BYTES * len(docs)
            while cache and found[1] + sum(own for _, own in list(cache.values())) > _CACHED_BYTES:
                cache.pop(next(iter(cache)), None)
        cache[name] = found
        return dict(found[0][row - self._starts[number]])


def key_of(engine: Engine) -> dict[str, Any]:
    """Return what identifies the weights and the loss. β is among the index's options."""
    found = identity.settings(engine) | identity.of_code(engine)
    return {name: value for name, value in found.items() if name != "beta"}


def frozen_in(folder: Folder) -> Preconditioner:
    tensors, facts = folder.get(PRECONDITIONER)
    return Preconditioner.restored({name: own.clone() for name, own in tensors.items()}, facts)
