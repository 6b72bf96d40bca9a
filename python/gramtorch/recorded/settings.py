"""Reads a run's settings from a checkpoint, a recipe or an object. No code of a file is run."""

import dataclasses
import json
import os
import pickle
from collections.abc import Collection, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from gramtorch.compat import loaded_class, trl
from gramtorch.compat.transformers import GPU_COUNT
from gramtorch.models import folders
from gramtorch.recorded import names
from gramtorch.recorded.dialects import Settings, translated

FILE = "training_args.bin"


class _StandIn:
    """Takes the place of any class or function that a pickle names, and only keeps its data."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments


def settings_of(args: Any) -> Settings:
    """Return the settings of TrainingArguments or a subclass, of a mapping, or of a path."""
    if isinstance(args, str | os.PathLike):
        return read(Path(args))
    if isinstance(args, Mapping):
        return translated({name: _plain(value) for name, value in args.items()})
    if not isinstance(args, loaded_class("transformers.training_args", "TrainingArguments")):
        raise TypeError(
            f"args: expected TrainingArguments, a mapping or a path, got {type(args).__name__}"
        )
    kinds = [f"{kind.__module__}.{kind.__name__}" for kind in type(args).__mro__]
    values = {field.name: _plain(getattr(args, field.name)) for field in dataclasses.fields(args)}
    trainer = next((own for own in map(_trainer, kinds) if own != "Trainer"), "Trainer")
    return translated(values | {"trainer": trainer, "world_size": max(args.world_size, args.n_gpu)})


def recorded_in(folder: Path) -> Settings | None:
    """Return the settings beside a checkpoint's weights, or None if it has none."""
    named = not folders.has_model(folder.parent) and folder in folders.named_adapters(folder.parent)
    files = (own / FILE for own in ([folder, folder.parent] if named else [folder]))
    return next((read(file) for file in files if file.is_file()), None)


def read(path: Path) -> Settings:
    """Read a checkpoint, a run's folder, a `training_args.bin`, or a recipe in JSON or YAML."""
    import yaml

    if path.is_dir():
        if (found := recorded_in(path) or recorded_in(folders.last_checkpoint(path))) is None:
            raise ValueError(f"{path}: expected a {FILE} in it or in its checkpoints, got none")
        return found
    if path.suffix.lower() == ".bin":
        return _unpickled(path)
    if path.suffix.lower() not in (".json", ".yaml", ".yml"):
        raise ValueError(f"{path}: expected JSON, YAML, a {FILE} or a checkpoint, by its name")
    try:
        load = json.loads if path.suffix.lower() == ".json" else yaml.safe_load
        given = load(path.read_bytes())
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{path}: expected JSON or YAML, got an error: {error}") from None
    if not isinstance(given, dict):
        raise ValueError(f"{path}: expected settings by name, got {type(given).__name__}")
    return translated(given)


def first_unknown(settings: Settings, known: Collection[str]) -> str | None:
    """Return the name of a setting that is on, and is neither `known` nor its class's default."""
    for name, value in settings.items():
        off = value is None if name in names.ON_AT_ZERO else not value
        if name in known or off or value == names.OFF.get(name):
            continue
        if name in names.OTHER_STEPS or value != _default(settings["trainer"], name):
            return name
    return None


def _default(trainer: str, name: str) -> Any:
    """Return a setting's default, for one that a later transformers or TRL has added."""
    import transformers

    kind: Any = transformers.TrainingArguments
    if trainer in ("SFT", "DPO", "Reward"):
        kind = trl.config_class(trainer)
    return next((field.default for field in dataclasses.fields(kind) if field.name == name), None)


def _unpickled(path: Path) -> Settings:
    try:
        needed = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: list[Any] = [(type(name, (_StandIn,), {}), name) for name in needed]
        with torch.serialization.safe_globals(stand_ins):
            found = torch.load(path, map_location="cpu", weights_only=True)
        values = _plain(found)
    except (
        pickle.UnpicklingError,
        RuntimeError,
        ValueError,
        TypeError,
        LookupError,
        EOFError,
    ) as error:
        raise ValueError(
            f"{path}: expected a run's settings as plain data, got {type(error).__name__} on "
            "reading it. Move the file away to go on without it."
        ) from None
    if not isinstance(values, dict):
        raise ValueError(f"{path}: expected a run's settings by name, got other data")
    processes = (values.pop("distributed_state", None) or {}).get("num_processes", 1)
    values["world_size"] = max(processes, values.get(GPU_COUNT, 1))
    trainer = _trainer(type(found).__name__)
    # The name of a subclass may hide whose settings these are. The settings then show it.
    return translated(values | ({} if trainer == "Trainer" else {"trainer": trainer}))


def _trainer(kind: str) -> str:
    """Return "SFT" for a class such as TRL's SFTConfig or Unsloth's copy, and so on."""
    module, _, name = kind.rpartition(".")
    is_trl = module.startswith("trl.") or name.startswith("Unsloth")
    if not (is_trl and name.endswith("Config")) or name[0] == "_":
        return "Trainer"
    return name.removeprefix("Unsloth").removesuffix("Config")


def _plain(value: Any) -> Any:
    """Return a setting without its classes. A member of an enumeration is its value."""
    if isinstance(value, _StandIn):
        own = dict(vars(value))
        arguments = own.pop("_arguments", ())
        return _plain(arguments[-1] if arguments else own)
    if isinstance(value, Mapping):
        return {key: _plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(vars(value))
    return value.value if isinstance(value, Enum) else value
