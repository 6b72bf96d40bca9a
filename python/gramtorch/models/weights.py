"""Puts a checkpoint's weights into a model that is already loaded."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from gramtorch.models import peft


def files_in(folder: Path) -> list[Path]:
    """Return the files with a checkpoint's weights. Pickled ones do not count."""
    return [*folder.glob(peft.WEIGHTS_FILE), *sorted(folder.glob("model*.safetensors"))]


def check(model: nn.Module, folder: Path) -> None:
    """Refuse a checkpoint of another model."""
    if not (files := files_in(folder)):
        raise ValueError(f"checkpoints: expected weights in safetensors in {folder}, got none")
    ours, problem = peft.saved_weights(model), peft.other_adapter(model, folder)
    frozen = {name: p for name, p in model.named_parameters() if not p.requires_grad}
    for file in files:
        try:
            with safe_open(file, "pt") as saved:
                for key in saved.keys():  # noqa: SIM118
                    shape = tuple(saved.get_slice(key).get_shape())
                    if key in ours:
                        fits = ours.pop(key).shape == shape
                    elif key in frozen:
                        fits = torch.equal(frozen[key], saved.get_tensor(key).to(frozen[key]))
                    else:
                        fits = "lora_" not in key
                    problem = problem or (None if fits else f"its {key} does not fit")
        except SafetensorError as error:
            raise ValueError(f"{file}: expected a whole safetensors file, got: {error}") from None
    if problem or ours:
        problem = problem or f"it has no {min(ours)}"
        raise ValueError(f"checkpoints: expected one of this model, got {folder}: {problem}")


@torch.no_grad()
def load(model: nn.Module, folder: Path) -> None:
    """Overwrite the model's weights with those of a checkpoint that `check` has passed."""
    ours = peft.saved_weights(model)
    for file in files_in(folder):
        with safe_open(file, "pt") as saved:
            for key in ours.keys() & set(saved.keys()):
                ours[key].copy_(saved.get_tensor(key))


@contextmanager
def restoring(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Give the tensors their present values again afterwards. The copies wait on the host."""
    saved = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, value in saved:
                tensor.copy_(value)
