"""Reads the run that transformers' TrainingArguments describe, and refuses what is not modelled."""

import dataclasses
import json
import math
import operator
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gramtorch.recorded import names
from gramtorch.recorded.encodings import encoding_of
from gramtorch.recorded.settings import first_unknown, settings_of

# bitsandbytes' and torchao's AdamW differ from torch's only in how they round their state.
_ADAMW = "torch", "torch_fused", "torch_8bit", "bnb_8bit", "8bit", "apex_fused"
_OPTIMIZERS = {f"adamw_{kind}": "adamw" for kind in _ADAMW} | {"sgd": "sgd"}
_OPTIMIZERS |= {"paged_adamw_32bit": "adamw", "paged_adamw_8bit": "adamw"}
_ORDER_KEYS = {"use_seedable_sampler": True, "gradient_accumulation_kwargs": None}
_MOST_STEPS = 10_000_000


@dataclass(frozen=True)
class Arguments:
    """The settings of a Trainer's run that are modelled, under Trainer's own names."""

    per_device_train_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    num_train_epochs: float = 3.0
    max_steps: int = -1
    seed: int = 42
    data_seed: int | None = None
    train_sampling_strategy: str = "random"
    dataloader_drop_last: bool = False
    learning_rate: float = 5e-5
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: Any = None
    warmup_steps: float = 0
    optim: str = "adamw_torch"
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    max_grad_norm: float = 1.0
    bf16: bool = False
    max_length: int | None = None
    resume_from_checkpoint: str | None = None
    ignore_data_skip: bool = False

    trainer: str | None = None
    beta: float | None = None
    loss_type: str | None = None
    router_aux_loss_coef: float | None = None

    @classmethod
    def of(cls, args: Any) -> "Arguments":
        """Read TrainingArguments or a subclass, a mapping of settings, a recipe or a checkpoint."""
        if isinstance(args, cls):
            return args
        values = settings_of(args)
        if (values.get("world_size") or 1) > 1:
            raise ValueError(
                "args: expected one device, got a world_size or n_gpu above 1. Pass a mapping "
                "of the settings, with the batch size of all the devices together."
            )
        if name := first_unknown(values, names.STEPS | names.ENCODING | names.MODEL):
            raise ValueError(
                f"args: expected no {name}, which is not modelled, got {values[name]!r:.60}. "
                "Without it, the result is that of another run."
            )
        try:
            encoding = encoding_of(values)
        except ValueError as error:
            raise ValueError(f"args: {error}") from None
        values |= {
            "beta": encoding.beta,
            "loss_type": encoding.loss_type,
            "trainer": encoding.trainer,
        }
        modelled = {field.name: field for field in dataclasses.fields(cls)}
        accelerator = values.get("accelerator_config") or {}
        for name, usual in _ORDER_KEYS.items():
            if (
                not isinstance(accelerator, Mapping)
                or (accelerator.get(name, usual) or None) != usual
            ):
                raise ValueError(f"args: expected accelerator_config's {name} at its default")
        given = {name: value for name, value in values.items() if name in modelled}
        return cls(**{name: _plain(modelled[name], value) for name, value in given.items()})

    def __post_init__(self) -> None:
        choices = {"optim": _OPTIMIZERS, "train_sampling_strategy": ("random", "sequential")}
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(
                    f"args: expected {name} to be one of {list(allowed)}, as no other is modelled, "
                    f"got {getattr(self, name)!r}"
                )
        if self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            raise ValueError("args: expected an lr_scheduler_type that needs no evaluation")
        least = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
        least |= dict.fromkeys(
            ("num_train_epochs", "learning_rate", "warmup_steps", "weight_decay"), 0
        )
        for name, low in (least | {"adam_beta1": 0, "adam_beta2": 0, "adam_epsilon": 0}).items():
            high = 1 if "beta" in name else _MOST_STEPS
            if not low <= getattr(self, name) < high:
                raise ValueError(
                    f"args: expected {name} from {low} to {high:,}, got {getattr(self, name)}"
                )

    def facts(self) -> dict[str, Any]:
        """Return the settings that identify the run in a store."""
        own = dataclasses.asdict(self)
        usual = {
            "beta": (None, 0.1),
            "loss_type": (None, "sigmoid"),
            "router_aux_loss_coef": (None, 0),
        }
        return {k: v for k, v in own.items() if k != "trainer" and v not in usual.get(k, ())}

    @property
    def optimizer(self) -> str:
        return _OPTIMIZERS[self.optim]

    @property
    def checkpoint(self) -> Path | None:
        return Path(self.resume_from_checkpoint) if self.resume_from_checkpoint else None

    def count_steps(self, documents: int) -> tuple[int, int]:
        """Return the optimizer's steps in an epoch over so many documents, and in the whole run."""
        share = documents / self.per_device_train_batch_size
        if not (batches := int(share) if self.dataloader_drop_last else math.ceil(share)):
            raise ValueError(f"args: dataloader_drop_last leaves no batch of {documents} documents")
        epoch = math.ceil(batches / self.gradient_accumulation_steps)
        total = self.max_steps if self.max_steps > 0 else math.ceil(self.num_train_epochs * epoch)
        if total > _MOST_STEPS:
            raise ValueError(f"args: expected at most {_MOST_STEPS:,} steps, got {total:,}")
        return epoch, total

    def rates(self, total: int, peak: float) -> list[float]:
        """Return the learning rate of each step, from transformers' own schedule."""
        import torch
        import transformers

        optimizer = torch.optim.SGD([torch.zeros((), device="cpu")], peak)
        warmup = (
            int(self.warmup_steps)
            if self.warmup_steps >= 1
            else math.ceil(total * self.warmup_steps)
        )
        try:
            schedule = transformers.get_scheduler(
                self.lr_scheduler_type, optimizer, warmup, total, self.lr_scheduler_kwargs
            )
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"args: lr_scheduler_type or its lr_scheduler_kwargs: {error}"
            ) from None
        return [peak * schedule.lr_lambdas[0](step) for step in range(total)]


def _number(value: Any) -> Any:
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _plain(field: "dataclasses.Field[Any]", value: Any) -> Any:
    """Return a setting as plain data of its type. YAML reads 1e-4 as a string."""
    value, kind = getattr(value, "value", value), field.type
    kind = kind.__name__ if isinstance(kind, type) else str(kind)
    try:
        if field.name == "lr_scheduler_kwargs":
            own = json.loads(value) if isinstance(value, str) else dict(value or {})
            return {key: _number(setting) for key, setting in own.items()} or None
        if value is None and (not field.default or field.name == "max_grad_norm"):
            return 0.0 if field.name == "max_grad_norm" else field.default
        if "bool" in kind:
            return {True: True, False: False}[value]
        if "int" in kind:
            return int(value) if float(value).is_integer() else operator.index(value)
        return float(value) if "float" in kind else os.fspath(value)
    except (TypeError, ValueError, KeyError, OverflowError):
        raise ValueError(
            f"args: expected {field.name} of the type {kind}, got {value!r:.60}"
        ) from None
