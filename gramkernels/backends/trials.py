"""Tries a GPU shortcut against plain torch on the user's own device, before it is first used."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: Returns pairs of a shortcut's result and plain torch's, which is float32 or wider.
Trial = Callable[[], Sequence[tuple[Tensor, Tensor]]]

# By the type of the shortcut's result. A 16-bit result may be off by a few of its own roundings.
_TOLERANCES = {torch.bfloat16: 1.5e-2, torch.float16: 2e-3}
_FLOAT32_TOLERANCE, _TF32_TOLERANCE = 1e-5, 5e-3

verdicts: dict[Hashable, bool] = {}


class SlowPathWarning(UserWarning):
    """A fast path failed its self-check, so a more general one runs. The result is still exact."""


def passes(what: str, key: tuple[Any, ...], trial: Trial) -> bool:
    """Whether the shortcut agrees with plain torch. The trial runs once for each `key`.

    Args:
        what: the shortcut's name, as the subject of a sentence.
        key: the device, then whatever else selects the kernel's variant.
    """
    verdict = verdicts.get((what, key))
    if verdict is None:
        problem = _problem(key[0], trial)
        verdict = verdicts[what, key] = problem is None
        if problem:
            warnings.warn(
                f"{what} failed its check on {key[0]} ({problem}). A more general path runs "
                "instead, which is exact but slower.",
                SlowPathWarning,
                stacklevel=2,
            )
    return verdict


def allows_tf32(device: torch.device) -> bool:
    """Return whether torch may round this device's float32 products to TF32."""
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def plain_modes(device: torch.device) -> Iterator[None]:
    """Leave the caller's modes, and any checkpoint, whose hooks must not see a trial's tensors."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def _problem(device: torch.device, trial: Trial) -> str | None:
    try:
        with plain_modes(device):
            pairs = trial()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A compiler or a driver may refuse a kernel in any way.
        return f"{error!r:.200}"
    for found, expected in pairs:
        gap = float((found.detach() - expected.detach()).norm() / expected.detach().norm())
        tolerance = _TOLERANCES.get(found.dtype, _FLOAT32_TOLERANCE)
        if not gap <= max(tolerance, _TF32_TOLERANCE * allows_tf32(device)):
            return f"it is {gap:.1e} away from plain torch"
    return None


def samples(device: torch.device, dtype: torch.dtype, *shapes: Sequence[int]) -> list[Tensor]:
    """Seeded normal tensors. The caller's random state stays as it is."""
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randn(tuple(shape), generator=generator, device="cpu") for shape in shapes)
    return [tensor.to(device, dtype) for tensor in drawn]


class Rivals(NamedTuple):
    """A fused layer, the same function in plain torch, and inputs for both."""

    fused: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    inputs: Sequence[Tensor]

    def compared(self) -> list[tuple[Tensor, Tensor]]:
        """The fused result and gradients, each beside that of plain torch in float32."""
        ours = _with_gradients(self.fused, self.inputs)
        return list(
            zip(ours, _with_gradients(self.plain, [t.float() for t in self.inputs]), strict=True)
        )

    def raced(self) -> tuple[Callable[[], object], Callable[[], object]]:
        """A forward and a backward pass of each."""
        leaves = [tensor.detach().requires_grad_() for tensor in self.inputs]

        def run(function: Callable[..., Tensor]) -> None:
            result = function(*leaves)
            torch.autograd.grad(result, leaves, result.detach())

        return partial(run, self.fused), partial(run, self.plain)


def _with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    (pull,) = samples(result.device, torch.bfloat16, (2, *result.shape))
    return [result, *torch.autograd.grad(result, leaves, pull[1].to(result.dtype))]
