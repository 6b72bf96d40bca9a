"""Batches of features that wait for their products: on a device, in host memory or in files."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gramtorch.data.documents import Document
from gramtorch.files.digests import digest
from gramtorch.files.folder import Folder
from gramtorch.passes.gradients import Gradients, Part, Schema

PREFIX = "features-"


class Shelf:
    """One rank's shards. Each has `dense`, and each factored block's two sides and bounds."""

    def __init__(
        self,
        schema: Schema,
        dtype: torch.dtype,
        home: Folder | torch.device,
        id_of: Callable[[Document], str],
    ) -> None:
        self._schema, self._dtype, self._home, self.id_of = schema, dtype, home, id_of
        self._resident: dict[str, dict[str, Tensor]] = {}
        self._buffers: dict[object, Tensor] = {}
        #: Each document's shard, and its row there.
        self.places: dict[Document, tuple[str, int]] = {}

    def put(self, batch: Gradients, *, reused: bool = True) -> None:
        """A `reused` buffer is about to be overwritten."""
        tensors = {"dense": batch.dense}
        for block, (left, right, bounds) in batch.factored.items():
            tensors[block.name] = torch.cat([left.to(self._dtype), right.to(self._dtype)], 1)
            tensors[f"{block.name}/bounds"] = torch.tensor(bounds)
        ids = list(map(self.id_of, batch.docs))
        name = PREFIX + digest({}, ids)[:20]
        if isinstance(self._home, Folder):
            tensors["dense"] = batch.dense.to(self._dtype).contiguous()
            self._home.put(name, tensors, {"documents": ids})
        else:
            tensors["dense"] = batch.dense.to(self._home, self._dtype, copy=reused)
            self._resident[name] = {
                key: t.to(self._home) if t.is_floating_point() else t for key, t in tensors.items()
            }
        self.adopt(name, batch.docs)

    def adopt(self, name: str, docs: Sequence[Document]) -> None:
        self.places.update((doc, (name, row)) for row, doc in enumerate(docs))

    def own(self, docs: Sequence[Document]) -> list[Document]:
        """Those of `docs` that are here, in the order that reads fastest."""
        return sorted(filter(self.places.__contains__, docs), key=self.places.__getitem__)

    def read(
        self, docs: Sequence[Document], part: Part | None, slot: object
    ) -> tuple[Tensor, Tensor]:
        """One part of `own(docs)`, and how many rows each document has in it, as a column.

        Dense columns go into the buffer of `slot`, so that its pages are touched only once.
        """
        like = self._schema.like.new_empty(0, 0, dtype=self._dtype)
        rows_of = defaultdict(list)
        for doc in docs if part else ():
            rows_of[self.places[doc][0]].append(self.places[doc][1])
        pieces, lengths = [like.new_empty(0, part.width if part else 0)], list[int]()
        if part and part.block is None:
            size = len(docs) * part.width
            if slot not in self._buffers or len(self._buffers[slot]) < size:
                self._buffers[slot] = like.new_empty(size)
            pieces = [self._buffers[slot][:size].view(len(docs), part.width)]
        for name, rows in rows_of.items():
            assert part
            shard = self._shard(name)
            if part.block is None:
                whole = len(rows) == len(shard["dense"])
                target = pieces[0][len(lengths) : len(lengths) + len(rows)]
                target.copy_(shard["dense"][:, part.columns][slice(None) if whole else rows])
                lengths += [1] * len(rows)
            else:
                spans = list(itertools.pairwise(shard[f"{part.block.name}/bounds"].tolist()))
                sides = shard[part.block.name]
                pieces.append(
                    torch.cat([sides[slice(*spans[row])] for row in rows]).to(like.device)
                )
                lengths += (spans[row][1] - spans[row][0] for row in rows)
        counts = torch.tensor(lengths, dtype=torch.int64, device=like.device)[:, None]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces), counts

    def _shard(self, name: str) -> dict[str, Tensor]:
        """A file is mapped for one part only, because its pages count while it is."""
        if isinstance(self._home, Folder):
            return self._home.get(name, check=False)[0]
        return self._resident[name]
