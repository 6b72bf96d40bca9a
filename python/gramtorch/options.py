"""The options of `gram` and its relatives, and the settings object made from them."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from gramtorch.compat import peft
from gramtorch.passes.gradients import Block
from gramtorch.passes.options import LossFn, PassOptions, Settings, check_choice
from gramtorch.preconditioners import PrecondSource

Folders = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[Any, float]


class PrecondOptions(PassOptions, total=False):
    """`PassOptions`, and a preconditioner.

    Attributes:
        precond: "identity" (the default); "adam", "muon", "riemannion" or "ekfac", which are
            estimated from `docs`; a `Preconditioner` or its file; a live optimizer; or the folder
            of a Trainer checkpoint.
    """

    precond: PrecondSource


class CheckpointOptions(PrecondOptions, total=False):
    """`PrecondOptions`, and a sum over checkpoints.

    Attributes:
        checkpoints: folders of Trainer checkpoints, or the folder of a whole run. The result is
            the sum of learning rate times result, each with its own weights and, unless `precond`
            is given, its own optimizer's P. A mapping from folders to rates overrides those saved.
    """

    checkpoints: Folders | None


class ScoreOptions(PrecondOptions, total=False):
    """`PrecondOptions`, and the score.

    Attributes:
        score: "step" (the default) says how far a step on a document lowers a query's loss.
            "trace" says whether the document taught it: see `trace`. Its `precond` is "trace", or
            one that `fit_preconditioner` has made of that.
    """

    score: Literal["step", "trace"]


class GradientOptions(CheckpointOptions, ScoreOptions, total=False):
    """`CheckpointOptions`, `ScoreOptions`, and the queries' loss.

    Attributes:
        query_loss_fn: a `loss_fn` for the queries alone. By default they take the documents'.
    """

    query_loss_fn: LossFn | None


class RankOptions(PassOptions, total=False):
    """`PassOptions`, and how processes share the work.

    Attributes:
        distributed: share the job among all ranks if torch.distributed is initialised, which is
            the default.
        timeout: the seconds after which the ranks give up on one that is silent. 600 by default.
    """

    distributed: bool
    timeout: float


class InfluenceOptions(CheckpointOptions, RankOptions, total=False):
    """`CheckpointOptions` and `RankOptions`."""


class IndexOptions(ScoreOptions, RankOptions, total=False):
    """`ScoreOptions`, `RankOptions`, and what becomes of the gradients.

    Attributes:
        cosine: divide each entry by the norms of the two whole gradients under P. A zero gradient
            gives 0.
        storage: "bfloat16" rounds the gradients that wait in shards, which halves their size.
        project: the dimensions of a random projection of the gradients. The result is then inexact.
        seed: the seed of that projection. 0 by default.
    """

    cosine: bool
    storage: Literal["bfloat16"] | None
    project: int | None
    seed: int


class JobOptions(GradientOptions, IndexOptions, total=False):
    """All of the above, and a store.

    Attributes:
        store: a folder that makes the job resumable, and lets documents be added later.
    """

    store: str | os.PathLike[str] | None


@dataclass(frozen=True)
class JobSettings(Settings):
    """`JobOptions` and `by`, checked."""

    precond: PrecondSource | None = None
    checkpoints: Folders | None = None
    distributed: bool = True
    timeout: float = 600.0
    store: str | os.PathLike[str] | None = None
    cosine: bool | None = None
    storage: str | None = None
    project: int | None = None
    seed: int | None = None
    by: str | None = None

    def settled(self) -> Self:
        """Return these settings with a default for each option that an index could have set."""
        own = self.scoring.precond
        if own and (self.cosine is False or self.checkpoints is not None):
            name = "cosine" if self.checkpoints is None else "checkpoints"
            raise ValueError(
                f"{name}: expected none with the score {self.score!r}, which is a cosine at one "
                "set of weights. Leave it out, or take the score 'step'."
            )
        if self.seed and not self.project:
            raise ValueError("seed: expected `project` for it to act on, got none. Leave it out.")
        return replace(
            self,
            score=self.score or "step",
            reduction=self.reduction or "mean",
            precond=(own or "identity") if self.precond is None else self.precond,
            cosine=bool(own or self.cosine),
            seed=self.seed or 0,
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("by", self.by, "module", "layer", None)
        check_choice("storage", self.storage, "bfloat16", None)
        check_choice("cosine", self.cosine, True, False, None)
        check_choice("distributed", self.distributed, True, False)
        if not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout: expected a positive number of seconds, got {self.timeout}")
        if self.project is not None and not (
            isinstance(self.project, int) and 0 < self.project <= 1 << 30
        ):
            raise ValueError(
                f"project: expected a number of dimensions up to 2^30, got {self.project!r}"
            )
        if self.project and self.by:
            raise ValueError("by: expected None with `project`, which mixes the parameters")

    def part_of(self, block: Block) -> str:
        """Return the key of the result that a parameter adds to. With no `by` there is one, ""."""
        if self.by is None:
            return ""
        numbered = re.match(r"(.*?\.)??\d+(?=\.)", block.name) if self.by == "layer" else None
        return numbered.group() if numbered else peft.owner_name(block.name)
