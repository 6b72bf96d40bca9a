"""The options of `gram` and its relatives, and the settings object made from them."""

import math
import os
import re
from dataclasses import dataclass
from typing import Literal

from gramtorch.models import peft
from gramtorch.passes.gradients import Block
from gramtorch.passes.options import LossFn, PassOptions, Settings, check_choice
from gramtorch.preconditioners import PrecondSource


class GradientOptions(PassOptions, total=False):
    """`PassOptions`, a preconditioner, and the queries' loss.

    Attributes:
        precond: "identity" (the default); "adam", "muon", "riemannion" or "ekfac", which are
            estimated from `docs`; a `Preconditioner` or its file; a live optimizer; or the folder
            of a Trainer checkpoint.
        query_loss_fn: a `loss_fn` for the queries alone. By default they take the documents'.
    """

    precond: PrecondSource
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


class JobOptions(GradientOptions, RankOptions, total=False):
    """All of the above, and what becomes of the gradients.

    Attributes:
        store: a folder that makes the job resumable, and lets documents be added later.
        cosine: divide each entry by the norms of the two whole gradients under P. A zero gradient
            gives 0.
        storage: "bfloat16" rounds the gradients that wait in shards, which halves their size.
        project: the dimensions of a random projection of the gradients. The result is then inexact.
        seed: the seed of that projection. 0 by default.
    """

    store: str | os.PathLike[str] | None
    cosine: bool
    storage: Literal["bfloat16"] | None
    project: int | None
    seed: int


@dataclass(frozen=True)
class JobSettings(Settings):
    """`JobOptions` and `by`, checked and with their defaults."""

    precond: PrecondSource = "identity"
    distributed: bool = True
    timeout: float = 600.0
    store: str | os.PathLike[str] | None = None
    cosine: bool = False
    storage: str | None = None
    project: int | None = None
    seed: int = 0
    by: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("by", self.by, "module", "layer", None)
        check_choice("storage", self.storage, "bfloat16", None)
        check_choice("cosine", self.cosine, True, False)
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
