"""Shards are batches of features that wait to be multiplied: on a device, in RAM or in files."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gramkernels.memory import to_device
from gramtorch.data.documents import Document
from gramtorch.files.digests import digest
from gramtorch.files.folder import Folder
from gramtorch.passes.gradients import Factors, Gradients, Part, Schema
from gramtorch.sources.transfers import Transfers

PREFIX = "features-"


def listed_in(folder: Folder, name: str, *, check: bool) -> list[str]:
    """Return the ids of the documents in a shard's file. `check` reads it for its checksum."""
    return folder.get(name, check=check)[1]["documents"]


def places_in(folder: Folder) -> dict[str, tuple[str, int]]:
    """Return the shard and the row of each document's features, by the document's id."""
    lists = ((name, listed_in(folder, name, check=False)) for name in folder.names(PREFIX))
    return {key: (name, row) for name, keys in lists for row, key in enumerate(keys)}


def gradients_in(shard: Mapping[str, Tensor], schema: Schema, docs: Sequence[Any]) -> Gradients:
    """Return a view of a shard's tensors as the gradients of its `docs`."""
    factored = {}
    for block in schema.factored:
        left, right = shard[block.name].split(list(block.shape), 1)
        factored[block] = Factors(left, right, shard[f"{block.name}/bounds"].tolist())
    return Gradients(schema, docs, shard["dense"], factored)


class Shards:
    """One rank's shards. Each has `dense`, and each factored block's two sides and bounds."""

    def __init__(
        self,
        schema: Schema,
        dtype: torch.dtype,
        home: Folder | torch.device,
        id_of: Callable[[Document], str],
        transfers: Transfers,
    ) -> None:
        self.transfers, self._writing = transfers, transfers.submit(lambda: None)
        self._schema, self._dtype, self._home, self.id_of = schema, dtype, home, id_of
        self._resident: dict[str, dict[str, Tensor]] = {}
        self._buffers: dict[object, Tensor] = {}
        #: Each document's shard, and its row there.
        self.places: dict[Document, tuple[str, int]] = {}

    def put(self, batch: Gradients, *, reused: bool = True) -> None:
        """Start to store a batch, once the one before is stored. A `reused` one is copied first."""
        self.wait()
        stays = self._home == batch.dense.device
        copied = reused and (stays or self.transfers.overlaps)
        tensors = {"dense": batch.dense.to(self._dtype, copy=copied)}
        for block, held in batch.factored.items():
            tensors[block.name] = torch.cat([side.to(self._dtype) for side in held[:2]], 1)
            tensors[f"{block.name}/bounds"] = held.cu_seqlens
        ids = list(map(self.id_of, batch.docs))
        name = PREFIX + digest({}, ids)[:20]
        if stays:
            self._resident[name] = tensors
        else:
            self._writing = self.transfers.submit(partial(self._write, name, tensors, ids))
        self.adopt(name, batch.docs)

    @property
    def on_device(self) -> int:
        """The bytes of the shards that wait on the model's own device."""
        stays = self._home == self._schema.like.device
        return sum(t.nbytes for shard in self._resident.values() for t in shard.values()) * stays

    def wait(self) -> None:
        """Return once all that was put here is stored."""
        self._writing.result()

    def _write(self, name: str, tensors: dict[str, Tensor], ids: list[str]) -> None:
        on_host = {key: self.transfers.download(tensors.pop(key)) for key in list(tensors)}
        if isinstance(self._home, Folder):
            self._home.put(name, on_host, {"documents": ids})
        else:
            self._resident[name] = on_host

    def adopt(self, name: str, docs: Sequence[Document]) -> None:
        """Record that a stored shard holds these documents, in order."""
        self.places.update((doc, (name, row)) for row, doc in enumerate(docs))

    def own(self, docs: Sequence[Document]) -> list[Document]:
        """Return those of `docs` that this rank holds, in the order that reads fastest."""
        return sorted(filter(self.places.__contains__, docs), key=self.places.__getitem__)

    def read(
        self, docs: Sequence[Document], part: Part | None, slot: object
    ) -> tuple[Tensor, Tensor]:
        """Return one part of these documents' features, and how many rows each has in it.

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
                source = shard["dense"][:, part.columns][slice(None) if whole else rows]
                self.transfers.upload(target, source)
                lengths += [1] * len(rows)
            else:
                spans = list(itertools.pairwise(shard[f"{part.block.name}/bounds"].tolist()))
                sides = shard[part.block.name]
                own = torch.cat([sides[slice(*spans[row])] for row in rows])
                pieces.append(own if own.device == like.device else like.new_empty(own.shape))
                if pieces[-1] is not own:
                    self.transfers.upload(pieces[-1], own)
                lengths += (spans[row][1] - spans[row][0] for row in rows)
        counts = to_device(lengths, like.device, torch.int64)[:, None]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces), counts

    def _shard(self, name: str) -> dict[str, Tensor]:
        """Return a shard. A file is mapped anew for each read, since mapped pages take memory."""
        if isinstance(self._home, Folder):
            return self._home.get(name, check=False)[0]
        return self._resident[name]
