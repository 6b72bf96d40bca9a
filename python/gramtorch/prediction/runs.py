"""Retraining runs of one configuration, and the folder that keeps them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gramtorch.files.folder import Folder
from gramtorch.files.tensorfile import Format
from gramtorch.preparation.fingerprints import is_versioned

FORMAT = Format("gramkernels.runs", 1)
#: Stands for the steps of a Trainer's run, whose number depends on the subset.
END = -1


def marks(steps: int) -> list[int]:
    """Return the powers of two below `steps`, and `steps` itself."""
    return [*(1 << i for i in range(max(steps - 1, 0).bit_length())), steps]


@dataclass(frozen=True, eq=False)
class Runs:
    """K runs on N documents.

    Attributes:
        config: all that the runs depend on but their subsets.
        subsets: K lists of indices.
        changes: (K, len(steps), N), loss after minus loss before. NaN once a run has diverged.
    """

    config: dict[str, Any]
    subsets: list[list[int]]
    changes: Tensor

    @property
    def steps(self) -> list[int]:
        """After how many steps the losses were taken. With `args` it is [-1], for the end alone."""
        return marks(self.config["steps"])

    def at(self, steps: int) -> Tensor:
        """Return the (K, N) loss changes after so many steps."""
        if steps not in self.steps:
            raise ValueError(f"steps: expected one of {self.steps}, got {steps}")
        return self.changes[:, self.steps.index(steps)]

    @property
    def learned(self) -> Tensor:
        """(K, len(steps)): whether the run had lowered its own subset's mean loss.

        With `queries` or `leave_out` that is not known, and any run that stayed finite counts.
        """
        if self.config.get("queries") or self.config.get("leave_out"):
            return self.changes.isfinite().all(2)
        pairs = zip(self.changes, self.subsets, strict=True)
        lowered = torch.stack([run[:, members].mean(1) < 0 for run, members in pairs])
        return lowered & self.changes.isfinite().all(2)

    @classmethod
    def pool(cls, parts: Sequence["Runs"]) -> "Runs":
        """Join runs into one `Runs`. Runs of different configurations are refused."""
        if not parts:
            raise ValueError("expected at least one finished run, got none")
        config: dict[str, Any] = {}
        for part in parts:
            for key in (config | part.config) if config else ():
                ours, theirs = config.get(key), part.config.get(key)
                if ours != theirs and not (is_versioned(key) and None in (ours, theirs)):
                    raise ValueError(
                        f"expected runs of one configuration, got {key} {ours!r} and {theirs!r}"
                    )
            config |= part.config
        subsets = [members for part in parts for members in part.subsets]
        return cls(config, subsets, torch.cat([part.changes for part in parts]))

    @classmethod
    def load(cls, store: str | os.PathLike[str]) -> "Runs":
        """Read every finished run in a `store` of `retrain`, in the order they were made."""
        folder = Folder(store, FORMAT)
        return cls.pool([read_run(folder, name) for name in folder.names("run-")])


def read_run(folder: Folder, name: str) -> Runs:
    tensors, facts = folder.get(name)
    return Runs(facts["config"], [facts["subset"]], tensors["changes"][None].clone())


def add_run(folder: Folder, run: Runs) -> None:
    number = max((int(name[4:]) + 1 for name in folder.names("run-")), default=0)
    facts = {"config": run.config, "subset": run.subsets[0]}
    folder.put(f"run-{number:06}", {"changes": run.changes[0]}, facts)
