"""The options of `retrain` and `predict`, and the settings object made from them."""

from dataclasses import dataclass
from typing import Any

from gramtorch.data.documents import Docs
from gramtorch.passes.options import LossFn, PassOptions, Settings, check_choice
from gramtorch.prediction.arguments import Arguments
from gramtorch.prediction.training import Recipe


class RunOptions(PassOptions, total=False):
    """`PassOptions`, and the run that `retrain` makes and `predict` predicts.

    Give either `args`, or all of `optimizer`, `lr` and `steps`.

    Attributes:
        args: transformers' `TrainingArguments`, or a mapping of them. The run is then Trainer's,
            with each subset as its data set. A setting that is not modelled is refused.
        optimizer: "sgd", "adam", "muon" or "riemannion", with default settings but no weight decay.
        lr: its constant learning rate.
        steps: how many full-batch steps it takes on the subset's mean loss.
        queries: the documents whose losses are wanted, in place of `docs`.
        query_loss_fn: a `loss_fn` for the queries alone.
        leave_out: each subset is left out of a run on all `docs`, whose other documents keep
            their batches. The result is the loss after that run minus that after the whole run.
    """

    args: Any
    optimizer: str | None
    lr: float | None
    steps: int | None
    queries: Docs | None
    query_loss_fn: LossFn | None
    leave_out: bool


@dataclass(frozen=True)
class RunSettings(Settings):
    """`RunOptions`, checked and with their defaults."""

    args: Any = None
    optimizer: str | None = None
    lr: float | None = None
    steps: int | None = None
    queries: Docs | None = None
    leave_out: bool = False

    def recipe(self) -> Recipe | Arguments:
        """Return the run, whichever way it was described."""
        check_choice("leave_out", self.leave_out, True, False)
        if self.args is not None:
            if given := [
                name for name in ("optimizer", "lr", "steps") if getattr(self, name) is not None
            ]:
                raise TypeError(
                    f"{given[0]}: expected none beside args, which describe the whole run"
                )
            return Arguments.of(self.args)
        if self.optimizer is None or self.lr is None or self.steps is None:
            raise TypeError("expected args, or else all of optimizer, lr and steps")
        if self.leave_out:
            raise TypeError("leave_out: expected args beside it, got a full-batch run")
        return Recipe(self.optimizer, self.lr, self.steps)
