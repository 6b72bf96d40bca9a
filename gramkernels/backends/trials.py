"""Tries a GPU shortcut against plain torch on the user's own device, before it is first used."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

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


def _problem(device: torch.device, trial: Trial) -> str | None:
    rough = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autocast(device.type, enabled=False))
            pairs = trial()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A compiler or a driver may refuse a kernel in any way.
        return f"{error!r:.200}"
    for found, expected in pairs:
        gap = float((found.detach() - expected.detach()).norm() / expected.detach().norm())
        tolerance = _TOLERANCES.get(found.dtype, _FLOAT32_TOLERANCE)
        if not gap <= max(tolerance, _TF32_TOLERANCE * rough):
            return f"it is {gap:.1e} away from plain torch"
    return None


def samples(device: torch.device, dtype: torch.dtype, *shapes: Sequence[int]) -> list[Tensor]:
    """Seeded normal tensors. The caller's random state stays as it is."""
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randn(tuple(shape), generator=generator, device="cpu") for shape in shapes)
    return [tensor.to(device, dtype) for tensor in drawn]


def with_gradients(
    fused: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """The results and gradients of `fused`, each beside that of `plain` in float32."""
    sides = []
    # The caller may be inside a checkpoint, whose hooks must not see these tensors.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        for function, dtype in (fused, None), (plain, torch.float32):
            leaves = [t.detach().to(dtype or t.dtype).requires_grad_() for t in inputs]
            result = function(*leaves)
            (pull,) = samples(result.device, torch.bfloat16, (2, *result.shape))
            sides.append([result, *torch.autograd.grad(result, leaves, pull[1].to(result.dtype))])
    return list(zip(*sides, strict=True))
