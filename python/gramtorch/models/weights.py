"""Puts a checkpoint's weights into a model that is already loaded."""

import pickle
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from gramtorch.models import adapters, folders


def files_in(model: nn.Module, folder: Path) -> list[Path]:
    """Return the files with a checkpoint's weights for this model. Pickled ones do not count."""
    named = folder / (adapters.active_adapter(model) or "default") / adapters.WEIGHTS_FILE
    if named.is_file():
        return [named]
    if not folders.has_model(folder) and len(others := folders.named_adapters(folder)) == 1:
        folder = others[0]  # The adapter may have been loaded under another name.
    return [*folder.glob(adapters.WEIGHTS_FILE), *sorted(folder.glob("model*.safetensors"))]


def check(model: nn.Module, folder: Path) -> None:
    """Refuse a checkpoint of another model."""
    if not (files := files_in(model, folder)):
        raise ValueError(f"checkpoints: expected weights in safetensors in {folder}, got none")
    ours, problem = adapters.saved_weights(model), adapters.other_adapter(model, files[0].parent)
    frozen = {adapters.saved_name(n): p for n, p in model.named_parameters() if not p.requires_grad}
    for file in files:
        try:
            with safe_open(file, "pt") as saved:
                for key in saved.keys():  # noqa: SIM118
                    shape = tuple(saved.get_slice(key).get_shape())
                    if (name := adapters.saved_name(key)) in ours:
                        fits = ours.pop(name).shape == shape
                    elif name in frozen:
                        fits = torch.equal(frozen[name], saved.get_tensor(key).to(frozen[name]))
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
    ours = adapters.saved_weights(model)
    for name, tensor in saved_in(files_in(model, folder), ours):
        ours[name].copy_(tensor)


def saved_in(files: Iterable[Path], wanted: Container[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield the wanted tensors of some files, one at a time, each after its `saved_name`."""
    for file in files:
        with ExitStack() as stack:
            try:
                if file.suffix == ".safetensors":
                    saved = stack.enter_context(safe_open(file, "pt"))
                    keys, get = saved.keys(), saved.get_tensor
                else:
                    keys = torch.load(file, map_location="cpu", weights_only=True)
                    get = keys.__getitem__
            except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
                raise ValueError(
                    f"{file}: expected whole weights, got {type(error).__name__}"
                ) from None
            yield from (
                (adapters.saved_name(k), get(k)) for k in keys if adapters.saved_name(k) in wanted
            )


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
