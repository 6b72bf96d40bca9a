"""The truth that predictions are scored against: a fine-tune on each subset."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor, nn

from gramkernels import Subsets, subset_lists
from gramtorch.data.documents import Docs
from gramtorch.files.digests import digest
from gramtorch.files.folder import Folder
from gramtorch.models import structure
from gramtorch.passes.budget import Needs
from gramtorch.prediction import runs as stored
from gramtorch.prediction.options import RunOptions, RunSettings
from gramtorch.prediction.runs import Runs
from gramtorch.prediction.trainer import Step
from gramtorch.prediction.training import FineTuner, Recipe, check_rate, open_fine_tuner
from gramtorch.preparation import identity


class NotLearnedWarning(UserWarning):
    """A run did not lower its own subset's loss, so it says little about the others."""


@overload
def retrain(
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    *,
    noise: float = ...,
    decay: float = ...,
    seed: int = ...,
    store: str | os.PathLike[str] | None = ...,
    details: Literal[True],
    **options: Unpack[RunOptions],
) -> Runs: ...
@overload
def retrain(
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    *,
    noise: float = ...,
    decay: float = ...,
    seed: int = ...,
    store: str | os.PathLike[str] | None = ...,
    details: Literal[False] = ...,
    **options: Unpack[RunOptions],
) -> Tensor: ...
def retrain(
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    *,
    noise: float = 0.0,
    decay: float = 0.0,
    seed: int = 0,
    store: str | os.PathLike[str] | None = None,
    details: bool = False,
    **options: Unpack[RunOptions],
) -> Tensor | Runs:
    """Fine-tune on each subset, and return each document's loss after minus before: (K, N).

    The model is in eval mode, and comes back unchanged. With `queries`, the result is (K, Q).

    Args:
        noise: the standard deviation of Gaussian noise that is added to the weights at each step.
        decay: each step takes the weights lr · decay of the way back to their start.
        seed: of the noise, which also depends on the subset.
        store: a folder that keeps each finished run, so that a later call does not repeat it.
        details: return `Runs`, which for a full-batch run has the losses at each power of two.
    """
    settings = RunSettings.of("retrain", RunOptions, options)
    recipe, leave_out = settings.recipe(), settings.leave_out
    check_rate("noise", noise)
    check_rate("decay", decay)
    if seed and not noise:
        raise ValueError("seed: expected `noise` for it to act on, got none. Leave it out.")
    if isinstance(recipe, Recipe):
        config: dict[str, Any] = {
            "optimizer": recipe.optimizer,
            "lr": float(recipe.lr),
            "steps": int(recipe.steps),
        }
    elif noise or decay:
        raise TypeError(
            "noise and decay: expected neither beside args, which describe the whole run"
        )
    else:
        config = {"args": recipe.facts(), "steps": stored.END, "leave_out": leave_out}
    config |= {"noise": float(noise), "decay": float(decay), "seed": seed}
    opening = open_fine_tuner(model, docs, recipe, settings, settings.queries)
    with opening as tuner, ExitStack() as stack:
        engine = tuner.engine
        lists = subset_lists(subsets, len(engine.docs))
        if recipe.optimizer == "muon" and any(
            p.ndim > 2 for p in structure.muon_weights(engine.model)
        ):
            config["the optimizer of convolutions"] = "muon"  # It was Adam in 0.2.0's runs.
        if engine.queries:
            config["queries"] = identity.of_documents(engine.queries)
        if details or store is not None:
            config |= identity.settings(engine) | {"documents": identity.of_documents(engine.docs)}
            config |= identity.of_code(engine)
            if tuner.trainer and tuner.trainer.args.checkpoint:
                start = tuner.trainer.optimizer()
                config["the optimizer's state"] = digest({"m": start.mean, "v": start.squares})
        folder, finished = None if store is None else Folder(store, stored.FORMAT), {}
        if folder:
            stack.enter_context(folder.writing())
            identity.claim_or_verify(folder, engine, {"queries": None} | config)
            earlier = (stored.read_run(folder, name) for name in folder.names("run-"))
            finished = {tuple(run.subsets[0]): run for run in earlier}
        needs = Needs("copies of the weights and their optimizer", 6 * tuner.start.nbytes)
        tuner.restrict(engine.budget.providing(needs))
        # Passes over all documents can cost more than the steps, so only those wanted are made.
        marks = stored.marks(config["steps"]) if details or folder else [config["steps"]]
        before = tuner.starting_losses(tuner.targets)
        if leave_out and any(tuple(members) not in finished for members in lists):
            before = train(tuner, tuner.steps([], leave_out))[0]
        for members in lists:
            if tuple(members) not in finished:
                after_step = _disturbance(tuner, members, config)
                losses = train(tuner, tuner.steps(members, leave_out), marks, after_step)
                changes = (losses - before).cpu()
                finished[tuple(members)] = run = Runs(config, [members], changes[None])
                if folder:
                    stored.add_run(folder, run)
            if settings.progress:
                settings.progress(1)
    runs = Runs.pool([finished[tuple(members)] for members in lists])
    if config["steps"] and (failed := (~runs.learned[:, -1]).nonzero()[:, 0].tolist()):
        warnings.warn(
            f"The runs on subsets {failed} did not learn: they diverged, or did not lower their "
            f"own loss. Check lr={tuner.recipe.lr:g}.",
            NotLearnedWarning,
            stacklevel=2,
        )
    return runs if details else runs.changes[:, -1].to(before.device)


def train(
    tuner: FineTuner,
    steps: Iterable[Step],
    marks: Sequence[int] = (stored.END,),
    after_step: Callable[[], None] = lambda: None,
) -> Tensor:
    """Make one run, and return the targets' losses after each number of steps in `marks`.

    The last mark stands for the run's end. Losses are NaN once the run has diverged.
    """
    take, losses = (
        tuner.stepper(),
        tuner.start.new_full((len(marks), len(tuner.targets)), torch.nan),
    )
    for done, step in enumerate(steps):
        if done in marks[:-1]:
            losses[marks.index(done)] = tuner.losses(tuner.targets)
        if not math.isfinite(tuner.backward(step)):
            return losses
        take(step)
        after_step()
    losses[-1] = tuner.losses(tuner.targets)
    return losses


def _disturbance(tuner: FineTuner, members: list[int], config: Any) -> Callable[[], None]:
    """Return a function that applies a step's `decay` and `noise`."""
    start, seed = tuner.start, int(digest({}, [config["seed"], sorted(members)])[:15], 16)
    generator = torch.Generator(start.device).manual_seed(seed) if config["noise"] else None

    def disturb() -> None:
        if config["noise"] or config["decay"]:
            weights = tuner.weights()
            weights += tuner.recipe.lr * config["decay"] * tuner.move(weights, start)
            if generator is not None:
                weights += torch.empty_like(start).normal_(generator=generator) * config["noise"]
            tuner.move_to(weights)

    return disturb
