"""The truth that predictions are scored against: a fine-tune on each subset."""

import math
import os
import warnings
from contextlib import ExitStack
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from gramkernels.ops.ridge import Subsets
from gramtorch.data.documents import Docs
from gramtorch.files.digests import digest
from gramtorch.files.folder import Folder
from gramtorch.job import identity
from gramtorch.passes.engine import Progress
from gramtorch.passes.losses import LossFn
from gramtorch.prediction import runs as stored
from gramtorch.prediction.runs import Runs
from gramtorch.prediction.training import Recipe, Trainee, check_rate, open_trainee
from gramtorch.scores.subsets import as_lists


class NotLearnedWarning(UserWarning):
    """A run did not lower its own subset's loss, so it says little about the others."""


@overload
def retrain(
    model: nn.Module, docs: Docs, subsets: Subsets, *, details: Literal[True], **options: Any
) -> Runs: ...
@overload
def retrain(model: nn.Module, docs: Docs, subsets: Subsets, **options: Any) -> Tensor: ...
def retrain(  # type: ignore[misc]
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
    reduction: str = "mean",
    loss_fn: LossFn | None = None,
    memory: int | str | None = None,
    truncate: bool = False,
    precision: str | None = None,
    progress: Progress | None = None,
) -> Tensor | Runs:
    """Each document's loss after a fine-tune on each subset, minus its loss before: (K, N).

    A run is `steps` full-batch steps on the subset's mean loss, with the model in eval mode.
    The model comes back unchanged. The options from `reduction` on are those of `gram`.

    Args:
        optimizer: "sgd", "adam", "muon" or "riemannion", with default settings but no weight decay.
        noise: the standard deviation of Gaussian noise that is added to the weights at each step.
        decay: each step takes the weights lr · decay of the way back to their start.
        seed: of the noise, which also depends on the subset.
        store: a folder that keeps each finished run, so that a later call does not repeat it.
        details: return `Runs`, which also has the losses at each power of two.
        progress: called with 1 after each run.
    """
    recipe = Recipe(optimizer, lr, steps)
    check_rate("noise", noise)
    check_rate("decay", decay)
    options = {"reduction": reduction, "loss_fn": loss_fn, "memory": memory, "truncate": truncate}
    with (
        open_trainee(model, docs, recipe, precision=precision, **options) as trainee,
        ExitStack() as stack,
    ):
        engine = trainee.engine
        lists = as_lists(subsets, len(engine.docs))
        config: dict[str, Any] = {"optimizer": optimizer, "lr": float(lr), "steps": int(steps)}
        config |= {"noise": float(noise), "decay": float(decay), "seed": seed if noise else 0}
        if details or store is not None:
            config |= identity.settings(engine) | {"documents": identity.of_documents(engine.docs)}
            config |= identity.of_code(engine)
        folder, finished = None if store is None else Folder(store, stored.FORMAT), {}
        if folder:
            stack.enter_context(folder.writing())
            identity.admit(folder, engine, config)
            earlier = (stored.read_run(folder, name) for name in folder.names("run-"))
            finished = {tuple(run.subsets[0]): run for run in earlier}
        engine.budget.set_aside(
            6 * trainee.start.nbytes, "copies of the weights and their optimizer"
        )
        # Passes over all documents can cost more than the steps, so only those wanted are made.
        marks = stored.marks(int(steps)) if details or folder else [int(steps)]
        before = trainee.starting_losses()
        for members in lists:
            if tuple(members) not in finished:
                changes = (_train(trainee, members, marks, config) - before).cpu()
                finished[tuple(members)] = run = Runs(config, [members], changes[None])
                if folder:
                    stored.add_run(folder, run)
            if progress:
                progress(1)
    runs = Runs.pool([finished[tuple(members)] for members in lists])
    if steps and (failed := (~runs.learned[:, -1]).nonzero()[:, 0].tolist()):
        warnings.warn(
            f"The runs on subsets {failed} did not learn: they diverged, or did not lower their "
            f"own loss. Check lr={lr:g}.",
            NotLearnedWarning,
            stacklevel=2,
        )
    return runs if details else runs.changes[:, -1].to(before.device)


def _train(trainee: Trainee, members: list[int], marks: list[int], config: Any) -> Tensor:
    """The losses at each of `marks`."""
    start, recipe = trainee.start, trainee.recipe
    trainee.move_to(start)
    optimizers = trainee.optimizers()
    seed = int(digest({}, [config["seed"], sorted(members)])[:15], 16)
    generator = torch.Generator(start.device).manual_seed(seed) if config["noise"] else None
    losses = start.new_full((len(marks), len(trainee.engine.docs)), torch.nan)
    for step in range(recipe.steps + 1):
        if step in marks:
            losses[marks.index(step)] = trainee.losses()
        if step == recipe.steps or not math.isfinite(trainee.backward(members)):
            break
        for optimizer in optimizers:
            optimizer.step()
        if config["noise"] or config["decay"]:
            weights = trainee.weights()
            weights += recipe.lr * config["decay"] * trainee.move(weights, start)
            if generator is not None:
                weights += torch.empty_like(start).normal_(generator=generator) * config["noise"]
            trainee.move_to(weights)
    return losses
