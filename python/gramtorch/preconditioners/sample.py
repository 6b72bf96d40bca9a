"""Sums over the documents that a preconditioner is estimated from, across ranks and restarts."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gramkernels.memory import float64_device
from gramtorch.files.folder import Folder
from gramtorch.passes.gradients import Block, Factors, Gradients
from gramtorch.preparation.engine import Engine

#: A sum over a few documents' gradients of one block.
Statistic = Callable[[Tensor | Factors], Tensor]
Sums = dict[str, Tensor]

_DONE = "/documents"
# Sums are saved after every batch, unless that would take more than this share of the time.
_SAVING_SHARE = 0.2


@dataclass
class Sample:
    """The documents of an estimate.

    `held` has this rank's gradients if they are in memory. `folder` keeps unfinished sums, so that
    a killed job can resume. `keep` gets each batch of gradients that a pass is done with.
    """

    engine: Engine
    held: list[Gradients] | None = None
    folder: Folder | None = None
    keep: Callable[[Gradients], None] = lambda gradients: None

    def means(self, statistics: Mapping[Block, Statistic]) -> dict[Block, Tensor]:
        """Return the mean of each block's statistic. It takes a pass unless gradients are held."""
        if not statistics:
            return {}

        def add(sums: Sums, gradients: Gradients) -> None:
            for block, statistic in statistics.items():
                for chunk in gradients.chunks(block):
                    add_term(sums, block.name, statistic(chunk))

        sums = self.sums("means", add)
        return {block: sums[block.name].div_(len(self.engine.docs)) for block in statistics}

    def sums(self, stage: str, add: Callable[[Sums, Gradients], None]) -> Sums:
        """Return what `add` makes of all ranks' gradients, which it gets a batch at a time."""
        if self.held is None:
            return self.accumulate(stage, add)
        sums: Sums = {}
        wanted, step = set(self.engine.docs), self.engine.budget.batch_docs
        for gradients in self.held:
            rows = [row for row, doc in enumerate(gradients.docs) if doc in wanted]
            parts = (gradients.select(rows[i : i + step]) for i in range(0, len(rows), step))
            for part in [gradients] if len(rows) == len(gradients.docs) else parts:
                add(sums, part)
        self.engine.ranks.all_reduce(sums, self.engine.schema.like.device)
        return sums

    def accumulate(self, stage: str, add: Callable[[Sums, Gradients], None]) -> Sums:
        """Make one pass that calls `add` after each batch, and return the sums of all ranks."""
        engine, ranks, folder = self.engine, self.engine.ranks, self.folder
        device, name = engine.schema.like.device, f"sums-{stage}-{ranks.rank}"
        # Each rank goes on with its own file. Those of ranks that are gone are dealt out.
        names = ranks.on_first(lambda: folder.names(f"sums-{stage}-")) if folder else []
        found = {
            n: {key: _placed(t, device) for key, t in folder.get(n)[0].items()}
            for n in names
            if folder and int(n.rpartition("-")[2]) % ranks.size == ranks.rank
        }
        indices = {n: own.pop(_DONE).tolist() for n, own in found.items()}
        done = {
            i for part in ranks.all_gather(lambda: indices) for own in part.values() for i in own
        }
        sums, mine = found.pop(name, {}), indices.get(name, [])

        due, saved = 0.0, len(mine)

        def save() -> None:
            nonlocal saved
            if folder and len(mine) > saved:
                folder.put(name, sums | {_DONE: torch.tensor(mine, device="cpu")}, {})
                saved = len(mine)

        def take(gradients: Gradients) -> None:
            nonlocal due
            add(sums, gradients)
            self.keep(gradients)
            mine.extend(doc.index for doc in gradients.docs)
            if (start := time.monotonic()) >= due:
                save()
                due = start + (time.monotonic() - start) / _SAVING_SHARE

        left = ranks.partition(
            [doc for doc in engine.docs if doc.index not in done], lambda d: d.length
        )
        ranks.for_each(engine.stream(left), take)
        ranks.all_gather(save)
        for others in found.values():
            for key, term in others.items():
                add_term(sums, key, term)
        ranks.all_reduce(sums, device)
        return sums

    def fixed(self, name: str, make: Callable[[], Sums]) -> Sums:
        """Return what rank 0 makes, on all ranks and after restarts.

        They must all use the same tensors, since the signs of eigenvectors are arbitrary.
        """
        ranks, folder, device = self.engine.ranks, self.folder, self.engine.schema.like.device
        if folder and ranks.on_first(folder.file(name).exists):
            return {key: t.to(device, copy=True) for key, t in folder.get(name)[0].items()}
        tensors = make()
        if ranks.rank:
            tensors = {}
        if folder:
            ranks.on_first(lambda: folder.put(name, tensors, {}))
            for spent in () if ranks.rank else folder.names("sums-"):
                folder.file(spent).unlink()
            ranks.barrier()
        ranks.all_reduce(tensors, device)
        return tensors


def _placed(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a stored sum to the device on which new terms of its type are made."""
    return tensor.to(float64_device(device) if tensor.dtype == torch.float64 else device, copy=True)


def add_term(sums: Sums, name: str, term: Tensor) -> None:
    sums[name] = sums[name].add_(term) if name in sums else term
