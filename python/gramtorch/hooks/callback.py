"""Each training batch's Gram, under transformers' Trainer."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor
from transformers import TrainerCallback

from gramtorch.hooks.capture import Capture, capture
from gramtorch.preconditioners import PrecondSource


class BatchGram(NamedTuple):
    step: int  # the optimizer steps before it
    gram: Tensor  # (B, B), on the CPU
    input_ids: Tensor | None


class GramCallback(TrainerCallback):  # type: ignore[misc]
    """Captures every batch of every `every`-th step, on each rank, and leaves training as it was.

    Each `BatchGram` goes to `report`, or else into the list `records`.
    """

    def __init__(
        self,
        report: Callable[[BatchGram], object] | None = None,
        *,
        every: int = 1,
        precond: PrecondSource = "identity",
    ) -> None:
        if every < 1:
            raise ValueError(f"every: expected at least 1, got {every}")
        self.records: list[BatchGram] = []
        self._report, self._every, self._precond = report or self.records.append, every, precond
        self._stack = ExitStack()
        self._capture: Capture | None = None

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._stack.close()  # A run that was interrupted has left its hooks on.
        if state.global_step % self._every == 0:
            self._capture = self._stack.enter_context(
                capture(given["model"], precond=self._precond)
            )

    def on_substep_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.on_pre_optimizer_step(args, state, control, **given)
        self.on_step_begin(args, state, control, **given)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        found, self._capture = self._capture, None
        self._stack.close()
        if found is not None:
            scaler = getattr(given["optimizer"], "scaler", None)
            gram = found.gram.cpu() / (scaler.get_scale() if scaler else 1) ** 2
            ids = found.inputs[1].get("input_ids") if found.inputs else None
            self._report(BatchGram(state.global_step, gram, None if ids is None else ids.cpu()))

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._stack.close()
