"""The truth that predictions are scored against: a fine-tune on each subset."""

import math
import os
import warnings
from contextlib import ExitStack
from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor, nn

from gramkernels import Subsets, subset_lists
from gramtorch.data.documents import Docs
from gramtorch.files.digests import digest
from gramtorch.files.folder import Folder
from gramtorch.job import identity
from gramtorch.models import structure
from gramtorch.passes.budget import Needs
from gramtorch.passes.options import PassOptions, Settings
from gramtorch.prediction import runs as stored
from gramtorch.prediction.runs import Runs
from gramtorch.prediction.training import FineTuner, Recipe, check_rate, open_fine_tuner


class NotLearnedWarning(UserWarning):
    """A run did not lower its own subset's loss, so it says little about the others."""


@overload
def retrain(
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    *,
    optimizer: str,
    lr: float,
    steps: int,
    noise: float = ...,
    decay: float = ...,
    seed: int = ...,
    store: str | os.PathLike[str] | None = ...,
    details: Literal[True],
    **options: Unpack[PassOptions],
) -> Runs: ...
@overload
def retrain(
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    *,
    optimizer: str,
    lr: float,
    steps: int,
    noise: float = ...,
    decay: float = ...,
    seed: int = ...,
    store: str | os.PathLike[str] | None = ...,
    details: Literal[False] = ...,
    **options: Unpack[PassOptions],
) -> Tensor: ...
def retrain(
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    *,
    optimizer: str,
    lr: float,
    steps: int,
    noise: float = 0.0,
    decay: float = 0.0,
    seed: int = 0,
    store: str | os.PathLike[str] | None = None,
    details: bool = False,
    **options: Unpack[PassOptions],
) -> Tensor | Runs:
    """Fine-tune on each subset, and return each document's loss after minus before: (K, N).

    A run is `steps` full-batch steps on the subset's mean loss, with the model in eval mode.
    The model comes back unchanged.

    Args:
        optimizer: "sgd", "adam", "muon" or "riemannion", with default settings but no weight decay.
        noise: the standard deviation of Gaussian noise that is added to the weights at each step.
        decay: each step takes the weights lr · decay of the way back to their start.
        seed: of the noise, which also depends on the subset.
        store: a folder that keeps each finished run, so that a later call does not repeat it.
        details: return `Runs`, which also has the losses at each power of two.
    """
    recipe = Recipe(optimizer, lr, steps)
    check_rate("noise", noise)
    check_rate("decay", decay)
    settings = Settings.of("retrain", PassOptions, options)
    with open_fine_tuner(model, docs, recipe, settings) as tuner, ExitStack() as stack:
        engine = tuner.engine
        lists = subset_lists(subsets, len(engine.docs))
        config: dict[str, Any] = {"optimizer": optimizer, "lr": float(lr), "steps": int(steps)}
        config |= {"noise": float(noise), "decay": float(decay), "seed": seed if noise else 0}
        if optimizer == "muon" and any(p.ndim > 2 for p in structure.muon_weights(engine.model)):
            config["the optimizer of convolutions"] = "muon"  # It was Adam in 0.2.0's runs.
        if details or store is not None:
            config |= identity.settings(engine) | {"documents": identity.of_documents(engine.docs)}
            config |= identity.of_code(engine)
        folder, finished = None if store is None else Folder(store, stored.FORMAT), {}
        if folder:
            stack.enter_context(folder.writing())
            identity.claim_or_verify(folder, engine, config)
            earlier = (stored.read_run(folder, name) for name in folder.names("run-"))
            finished = {tuple(run.subsets[0]): run for run in earlier}
        needs = Needs("copies of the weights and their optimizer", 6 * tuner.start.nbytes)
        tuner.restrict(engine.budget.providing(needs))
        # Passes over all documents can cost more than the steps, so only those wanted are made.
        marks = stored.marks(int(steps)) if details or folder else [int(steps)]
        before = tuner.starting_losses()
        for members in lists:
            if tuple(members) not in finished:
                changes = (_train(tuner, members, marks, config) - before).cpu()
                finished[tuple(members)] = run = Runs(config, [members], changes[None])
                if folder:
                    stored.add_run(folder, run)
            if settings.progress:
                settings.progress(1)
    runs = Runs.pool([finished[tuple(members)] for members in lists])
    if steps and (failed := (~runs.learned[:, -1]).nonzero()[:, 0].tolist()):
        warnings.warn(
            f"The runs on subsets {failed} did not learn: they diverged, or did not lower their "
            f"own loss. Check lr={lr:g}.",
            NotLearnedWarning,
            stacklevel=2,
        )
    return runs if details else runs.changes[:, -1].to(before.device)


def _train(tuner: FineTuner, members: list[int], marks: list[int], config: Any) -> Tensor:
    """Make one run, and return all documents' losses after each number of steps in `marks`."""
    start, recipe = tuner.start, tuner.recipe
    tuner.move_to(start)
    optimizers = tuner.optimizers()
    seed = int(digest({}, [config["seed"], sorted(members)])[:15], 16)
    generator = torch.Generator(start.device).manual_seed(seed) if config["noise"] else None
    losses = start.new_full((len(marks), len(tuner.engine.docs)), torch.nan)
    for step in range(recipe.steps + 1):
        if step in marks:
            losses[marks.index(step)] = tuner.losses()
        if step == recipe.steps or not math.isfinite(tuner.backward(members)):
            break
        for optimizer in optimizers:
            optimizer.step()
        if config["noise"] or config["decay"]:
            weights = tuner.weights()
            weights += recipe.lr * config["decay"] * tuner.move(weights, start)
            if generator is not None:
                weights += torch.empty_like(start).normal_(generator=generator) * config["noise"]
            tuner.move_to(weights)
    return losses
