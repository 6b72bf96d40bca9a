"""Reads the optimizer's state in a Trainer checkpoint, and matches it with a model's parameters."""

import importlib
import pickle
import re
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from gramtorch.models import peft, structure, weights
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.preconditioners.optimizers import from_states
from gramtorch.preconditioners.states import State


def from_checkpoint(model: nn.Module, path: Path) -> Preconditioner:
    """Return the preconditioner of a checkpoint's folder, or of its `optimizer.pt`."""
    path = path / "optimizer.pt" if path.is_dir() else path
    groups, entries = read_states(model, path)
    params = structure.trainable(model)
    pairs = list(peft.lora_pairs(model)) if _is_riemannion(groups) else []
    if len(pairs) != sum(len(group.get("scales", ())) for group in groups):
        raise ValueError(f"precond: expected Riemannion's state for {len(pairs)} pairs in {path}")
    precond = from_states("checkpoint", params, entries, pairs)
    check_weights(model, path)
    return precond


def read_states(model: nn.Module, path: Path) -> tuple[list[State], dict[str, tuple[State, State]]]:
    """Return the groups in an `optimizer.pt`, and each trainable parameter's group and state."""
    groups, states = _read(path)
    found = {
        _bare(name): (group, states.get(number, {}))
        for group, own in zip(groups, _names(model, groups), strict=True)
        for name, number in zip(own, group["params"], strict=True)
    }
    params = structure.trainable(model)
    if missing := [name for name in params if _bare(name) not in found]:
        raise ValueError(f"precond: expected state for {missing[0]} in {path}, got none")
    return groups, {name: found[_bare(name)] for name in params}


def _read(path: Path) -> tuple[list[State], State]:
    """Return the groups and the state. Only tensors and plain data are read."""
    try:
        with suppress(ValueError, ImportError):
            needed = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            if any(name.startswith("torchao.optim.") for name in needed):
                importlib.import_module("torchao.optim")  # It declares its own tensors safe.
        saved = torch.load(path, map_location="cpu", weights_only=True)
        return saved["param_groups"], saved["state"]
    except (
        OSError,
        EOFError,
        LookupError,
        TypeError,
        RuntimeError,
        pickle.UnpicklingError,
    ) as error:
        raise ValueError(
            f"precond: expected an optimizer's state of tensors and plain data in {path}, "
            f"got {type(error).__name__} on reading it"
        ) from error


def check_weights(model: nn.Module, path: Path) -> None:
    """Refuse state that was saved beside other weights than the model has."""
    files = weights.files_in(path.parent)
    ours, compared = peft.saved_weights(model) if files else {}, False
    remedy = "Load the model from that checkpoint, or estimate the state with precond='adam'."
    for file in files:
        with suppress(SafetensorError), safe_open(file, "pt") as saved:
            for key in ours.keys() & set(saved.keys()):
                own, theirs, compared = ours[key].detach().cpu(), saved.get_tensor(key), True
                dtype = min(own.dtype, theirs.dtype, key=lambda kind: kind.itemsize)
                if not torch.equal(own.to(dtype), theirs.to(dtype)):
                    raise ValueError(
                        f"precond: expected the optimizer's state for these weights, got that for "
                        f"other weights: {key} differs from {file}. {remedy}"
                    )
    pairs = list(peft.lora_pairs(model))
    if not compared and pairs and not any(pair.b.any() for pair in pairs):
        raise ValueError(
            f"precond: expected the weights that {path} belongs to, got a fresh adapter. {remedy}"
        )


def _bare(name: str) -> str:
    """A parameter's name without what DDP, FSDP, checkpointing and torch.compile add to it."""
    return re.sub(
        r"^module\.|_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.", "", name
    )


def _is_riemannion(groups: list[State]) -> bool:
    return all("scales" in group for group in groups)


def _names(model: nn.Module, groups: list[State]) -> list[list[str]]:
    """Return the parameters' names in each group.

    A checkpoint that only numbers them has Trainer's two groups, or one in the model's own order.
    """
    if all("param_names" in group for group in groups):
        return [group["param_names"] for group in groups]
    if all(isinstance(key, str) for group in groups for key in group["params"]):
        return [group["params"] for group in groups]
    from transformers import Trainer

    decayed, params = (
        set(Trainer.get_decay_parameter_names(None, model)),
        structure.trainable(model),
    )
    order = list(params)
    if _is_riemannion(groups):  # Its groups list the factors of their pairs first.
        names = {param: name for name, param in params.items()}
        factors = [names[factor] for pair in peft.lora_pairs(model) for factor in pair[:2]]
        order = list(dict.fromkeys(factors + order))
    trainers = [[name for name in order if (name in decayed) == decays] for decays in (True, False)]
    sizes = [len(group["params"]) for group in groups]
    for layout in trainers, [order], [[name for name, _ in model.named_parameters()]]:
        if sizes == list(map(len, layout)):
            return layout
    raise ValueError(
        f"precond: expected Trainer's two groups of {list(map(len, trainers))} parameters for this "
        f"model, got groups of {sizes}. The state belongs to other weights, or has groups of its "
        "own: load it into its optimizer, and pass that."
    )
