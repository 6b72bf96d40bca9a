"""A job's store: its features, its finished tiles and its estimated preconditioner.

Documents are known by their contents, so new ones may come anywhere in the list.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from gramtorch.data.documents import Document
from gramtorch.files.digests import digest
from gramtorch.files.folder import Folder
from gramtorch.files.tensorfile import Format
from gramtorch.job.sinks import Tile
from gramtorch.preparation.engine import Engine
from gramtorch.sources import shards

FORMAT = Format("gramkernels.store", 1)
_TILE = "tile-"


class Store:
    def __init__(self, folder: Folder, engine: Engine) -> None:
        self.folder, self._engine = folder, engine
        self.ids, seen = dict[Document, str](), Counter[str]()
        for doc in engine.docs + (engine.queries or []):
            name = f"{doc.source[0]}{doc.key}"
            self.ids[doc] = f"{name}-{seen[name]}"
            seen[name] += 1
        self._docs = {name: doc for doc, name in self.ids.items()}

    def documents(self, ids: Sequence[str]) -> list[Document]:
        if not all(name in self._docs for name in ids):
            raise self.folder.refusal("some of its documents are missing or changed")
        return [self._docs[name] for name in ids]

    def shards(self) -> dict[str, list[Document]]:
        """Return this rank's share of the stored shards, each tested against its checksum."""
        ranks, found = self._engine.ranks, {}
        names = ranks.on_first(lambda: self.folder.names(shards.PREFIX))

        def read(name: str) -> None:
            found[name] = self.documents(shards.listed_in(self.folder, name, check=True))

        ranks.for_each(names[ranks.rank :: ranks.size], read)
        return found

    def tiles(self) -> Iterator[Tile]:
        for name in self._engine.ranks.on_first(lambda: self.folder.names(_TILE)):
            tensors, facts = self.folder.get(name)
            rows, cols = ([doc.index for doc in self.documents(facts[k])] for k in ("rows", "cols"))
            parts = {key.removeprefix("gram/"): part.clone() for key, part in tensors.items()}
            yield Tile(rows, cols, parts, facts["mirrored"])

    def add(self, tile: Tile) -> None:
        docs, others = self._engine.docs, self._engine.queries or self._engine.docs
        facts: dict[str, Any] = {
            "rows": [self.ids[docs[i]] for i in tile.rows],
            "cols": [self.ids[others[i]] for i in tile.cols],
            "mirrored": tile.mirrored,
        }
        tensors = {f"gram/{key}": part for key, part in tile.parts.items()}
        self.folder.put(_TILE + digest({}, facts)[:20], tensors, facts)
