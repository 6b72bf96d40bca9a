"""Sums a result over a run's checkpoints, each with its own weights, preconditioner and rate."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gramtorch.models import adapters, folders, structure, weights
from gramtorch.models.patching import reserved
from gramtorch.options import Folders, JobSettings
from gramtorch.preconditioners.checkpoints import read_states, state_file
from gramtorch.preconditioners.optimizers import relative_rates


def summed[T](model: nn.Module, settings: JobSettings, compute: Callable[[JobSettings], T]) -> T:
    """Return Σ rate · compute(settings), or with no checkpoints just `compute(settings)`.

    The result is a tensor, or a list or dict of tensors. The model's weights are put back.
    """
    if settings.checkpoints is None:
        return compute(settings)
    settings.settled()  # It refuses a score that has no sum.
    model, total = structure.unwrap(model), None
    with reserved(model):
        rates = _rates(model, settings.checkpoints, own_state=settings.precond is None)
        with weights.restoring(adapters.saved_weights(model).values()):
            for number, (folder, rate) in enumerate(rates.items()):
                own = replace(settings, checkpoints=None)
                if settings.precond is None:
                    own = replace(own, precond=folder)
                if settings.store is not None:
                    own = replace(own, store=Path(settings.store, f"{number}-{folder.name}"))
                if rate:
                    weights.load(model, folder)
                    total = _add(total, compute(own), rate)
    return total  # type: ignore[return-value]


def _add(total: Any, term: Any, rate: float) -> Any:
    if isinstance(term, Tensor):
        return term.mul_(rate) if total is None else total.add_(term, alpha=rate)
    if isinstance(term, dict):
        return {key: _add(total and total[key], own, rate) for key, own in term.items()}
    return [_add(total and total[i], own, rate) for i, own in enumerate(term)]


def _rates(model: nn.Module, given: Folders, *, own_state: bool) -> dict[Path, float]:
    """Check every checkpoint before any work, and return each one's learning rate."""
    names: Any = [given] if isinstance(given, str | os.PathLike) else given
    rates = {}
    for name in names:
        inside = [] if isinstance(given, Mapping) else folders.checkpoints_in(Path(name))
        for folder in inside or [Path(name)]:
            weights.check(model, folder)
            if folder in rates:
                raise ValueError(f"checkpoints: expected each once, got {folder} twice")
            saved = (
                _saved_rate(model, folder, own_state)
                if own_state or not isinstance(given, Mapping)
                else 0
            )
            rates[folder] = float(given[name]) if isinstance(given, Mapping) else saved
            if not 0 <= rates[folder] < math.inf:
                raise ValueError(f"checkpoints: expected a rate >= 0, got {rates[folder]}")
    remedy = "Give the rates yourself, as a mapping from folders or as --checkpoints FOLDER=RATE."
    if not any(rates.values()):
        raise ValueError(f"checkpoints: expected a learning rate above 0, got none. {remedy}")
    for folder in (folder for folder, rate in rates.items() if not rate):
        logging.getLogger("gramtorch").warning(
            "%s adds nothing, as its rate is 0. %s", folder, remedy
        )
    return rates


def _saved_rate(model: nn.Module, folder: Path, own_state: bool) -> float:
    if not (file := state_file(folder)).exists():
        raise ValueError(
            f"checkpoints: expected optimizer.pt in {folder}, got none. Without it, give "
            "`precond`, and the rates as a mapping from folders or as --checkpoints FOLDER=RATE."
        )
    groups = {name: group for name, (group, _) in read_states(model, file)[1].items()}
    if any(group["lr"] is None for group in groups.values()):
        raise ValueError(f"checkpoints: expected a learning rate in {file}, got none")
    # The optimizer's own preconditioner has the other groups' rates, relative to this one.
    rates = relative_rates(groups)
    if not own_state and len({*rates.values()}) > 1:
        raise ValueError(
            f"checkpoints: expected one learning rate in {file} beside precond, got several"
        )
    return next(float(groups[name]["lr"]) for name, rate in rates.items() if rate == 1)
