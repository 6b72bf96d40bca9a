"""Reads the optimizer's state in a Trainer checkpoint, and matches it with a model's parameters."""

import importlib
import pickle
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from gramtorch.compat import peft
from gramtorch.models import adapters, folders, structure, weights
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.preconditioners.optimizers import from_states
from gramtorch.preconditioners.states import State


def from_checkpoint(model: nn.Module, path: Path) -> Preconditioner:
    """Return the preconditioner of a checkpoint's folder, or of its `optimizer.pt`."""
    named, path = not path.is_dir(), state_file(path) if path.is_dir() else path
    groups, entries = read_states(model, path)
    params = structure.trainable(model)
    pairs = list(peft.lora_pairs(model)) if _is_riemannion(groups) else []
    if len(pairs) != sum(len(group.get("scales", ())) for group in groups):
        raise ValueError(f"precond: expected Riemannion's state for {len(pairs)} pairs in {path}")
    precond = from_states("checkpoint", params, entries, pairs)
    check_weights(model, path, optional=named)
    return precond


def state_file(folder: Path) -> Path:
    """Return the optimizer's file in a checkpoint, or in a run's last one. It may not exist."""
    homes = folder, folders.last_checkpoint(folder)
    files = [own / name for own in homes for name in ("optimizer.pt", "optimizer.bin")]
    return next((file for file in files if file.exists()), files[0])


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


def check_weights(model: nn.Module, path: Path, *, optional: bool = False) -> None:
    """Refuse state that was saved beside other weights than the model has.

    A Trainer's checkpoint that has lost its weights is refused too, unless those are `optional`.
    """
    folder = path.parent
    files = weights.files_in(model, folder) or sorted(folder.glob("*_model*.bin"))
    remedy = "Load the model from that checkpoint, or estimate the state with precond='adam'."
    if not files and (optional or not (folder / "trainer_state.json").exists()):
        pairs = list(peft.lora_pairs(model))  # With no weights beside it, only so much shows.
        if pairs and not any(pair.b.any() for pair in pairs):
            raise ValueError(
                f"precond: expected the weights that {path} belongs to, got a fresh adapter. "
                + remedy
            )
        return
    ours, problem = adapters.saved_weights(model), None
    for name, theirs in weights.saved_in(files, ours.copy()):
        own = ours.pop(name, theirs).detach().cpu()
        dtype = min(own.dtype, theirs.dtype, key=lambda kind: kind.itemsize)
        if not torch.equal(own.to(dtype), theirs.to(dtype)):
            problem = f"{name} differs from that in {folder}"
            break
    else:
        # transformers saves some weights of a whole model under older names, or split up.
        adapted = adapters.active_adapter(model) is not None
        if ours and (adapted or len(ours) == len(adapters.saved_weights(model))):
            problem = f"{folder} has no {min(ours)}"
            remedy += "" if files else f" To take the state unchecked, name the file {path.name}."
    if problem:
        raise ValueError(
            "precond: expected the optimizer's state for these weights, got that for other "
            f"weights: {problem}. {remedy}"
        )


def _bare(name: str) -> str:
    """A parameter's name without what DDP, FSDP, checkpointing and torch.compile add to it."""
    return re.sub(
        r"^module\.|_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.", "", name
    )


def _loraplus(order: list[str], params: Mapping[str, Tensor], decayed: set[str]) -> list[list[str]]:
    """Return the four groups of PEFT's LoRA+: a, embeddings, and b with and without decay."""
    groups: list[list[str]] = [[], [], [], []]
    for name in order:
        faster = "lora_B" in name or params[name].ndim == 1
        groups[
            1 if "lora_embedding_" in name else 2 + (name not in decayed) if faster else 0
        ].append(name)
    return groups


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
    for layout in (
        trainers,
        _loraplus(order, params, decayed),
        [order],
        [[name for name, _ in model.named_parameters()]],
    ):
        if sizes == list(map(len, layout)):
            return layout
    raise ValueError(
        f"precond: expected Trainer's two groups of {list(map(len, trainers))} parameters for this "
        f"model, got groups of {sizes}. The state belongs to other weights, or has groups of its "
        "own: load it into its optimizer and pass that, or take precond='adam'."
    )
