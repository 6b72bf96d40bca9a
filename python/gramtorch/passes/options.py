"""The options of every function that runs a model, and the settings object made from them."""

import difflib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypedDict

from torch import Tensor

from gramtorch.passes.scores import SCORES, Score

LossFn = Callable[[Any, dict[str, Tensor]], Tensor]
Progress = Callable[[int], object]


class PassOptions(TypedDict, total=False):
    """Keyword arguments that say how documents pass through the model.

    Attributes:
        reduction: whether a loss over tokens is their "mean" (the default) or their "sum".
        loss_fn: replaces the model's own loss. `loss_fn(model, batch)` gets a dict of padded
            tensors, and returns one loss per document.
        beta: the β of DPO's loss, for documents that are preference pairs. 0.1 by default.
        memory: the bytes that the job may use beyond the model, or a size such as "4GiB". The
            default is 70% of what is free.
        truncate: cut documents to the model's context. By default a longer one is refused.
        precision: "float32" gives the answer of `model.float()` while frozen weights stay in 16
            bits. By default the model computes in its own types.
        progress: called with the number of documents in each batch that this rank finishes.
    """

    reduction: Literal["mean", "sum"]
    loss_fn: LossFn | None
    beta: float | None
    memory: int | str | None
    truncate: bool
    precision: Literal["float32"] | None
    progress: Progress | None


@dataclass(frozen=True)
class Settings:
    """`PassOptions`, checked. The object is made once per call, and passed down.

    None stands for an option that was not given, which an index may then set.
    """

    score: str | None = None
    reduction: str | None = None
    loss_fn: LossFn | None = None
    query_loss_fn: LossFn | None = None
    beta: float | None = None
    memory: int | str | None = None
    truncate: bool = False
    precision: str | None = None
    progress: Progress | None = None

    @classmethod
    def of(cls, function: str, accepted: type, options: Mapping[str, Any]) -> Self:
        """Check the keyword arguments of a `function` against the TypedDict of those it accepts."""
        known = list(accepted.__annotations__)
        for name in options:
            if name not in known:
                close = difflib.get_close_matches(name, known, 1, 0.75)
                hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
                raise TypeError(f"{function}() has no option {name!r}. {hint}")
        return cls(**options)

    def __post_init__(self) -> None:
        check_choice(
            "reduction", "mean" if self.reduction is None else self.reduction, "mean", "sum"
        )
        check_choice("score", "step" if self.score is None else self.score, *SCORES)
        check_choice("precision", self.precision, "float32", None)
        check_choice("truncate", self.truncate, True, False)
        for name in "loss_fn", "query_loss_fn", "progress":
            if (function := getattr(self, name)) is not None and not callable(function):
                raise TypeError(f"{name}: expected a function, got {function!r:.60}")
        if self.beta is not None and not 0 < self.beta < math.inf:
            raise ValueError(f"beta: expected a positive number, got {self.beta}")

    @property
    def scoring(self) -> Score:
        return SCORES[self.score or "step"]

    @property
    def averages(self) -> bool:
        """Whether a loss over tokens is their mean."""
        return self.reduction != "sum"

    @property
    def dpo_beta(self) -> float:
        return 0.1 if self.beta is None else self.beta


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        listed = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
        raise ValueError(f"{name}: expected {listed}, got {value!r}")
