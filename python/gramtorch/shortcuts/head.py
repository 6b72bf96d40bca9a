"""A frozen linear head is applied at the labelled positions only, and keeps no logits."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gramkernels.layers import LogitTransform, compute_dtype, linear_cross_entropy, linear_margin
from gramtorch.data.fields import TOKEN_TASKS
from gramtorch.models import layers
from gramtorch.models.patching import forwards
from gramtorch.shortcuts.interface import RowLosses, Scope, Setup, Shortcut, ShortcutError

# The first marker shows a scale, the last a cap, and the others that these explain all.
_MARKERS = [2.0**-20, *(sign * 4.0**i for i in range(6) for sign in (-1, 1)), 2.0**20]


class FusedHead(Shortcut):
    name = "head"

    def __init__(self, layer: Any) -> None:
        self._layer, self._weight = layer, cache(partial(layers.weight_of, layer, frozen=True))

    @classmethod
    def applying(cls, scope: Scope) -> Self | None:
        layer = layers.frozen_head(scope.model) if scope.task in TOKEN_TASKS else None
        return None if layer is None else cls(layer)

    def install(self, setup: Setup, stack: ExitStack) -> Setup:
        return setup._replace(head=self._run)

    def _run(self, logits_of_model: Callable[[], Tensor]) -> tuple[Tensor, RowLosses]:
        """The head returns markers, and what the model makes of those shows its scale and cap.

        The markers lie on the CPU, so that reading them does not wait for the device.
        """
        inputs: list[Tensor] = []

        def intercept(hidden: Tensor) -> Tensor:
            inputs.append(hidden)
            dtype = torch.promote_types(hidden.dtype, torch.float32)
            return torch.tensor(_MARKERS, dtype=dtype, device="cpu").repeat(*hidden.shape[:-1], 1)

        with forwards({self._layer: intercept}):
            logits = logits_of_model()
        shapes = [(*hidden.shape[:-1], len(_MARKERS)) for hidden in inputs]
        if shapes != [logits.shape] or logits.requires_grad:
            raise ShortcutError
        return inputs[0].to(self._layer.weight.device), partial(self._losses, _transform(logits))

    def _losses(
        self, transform: LogitTransform, hidden: Tensor, targets: Tensor, margins: bool
    ) -> Tensor:
        dtype, bias = compute_dtype(self._layer.weight), self._layer.bias
        loss = linear_margin if margins else linear_cross_entropy
        hidden, tangent = forward_ad.unpack_dual(hidden.to(dtype))
        rest = self._weight(dtype), bias if bias is None else bias.to(dtype), targets, transform
        with torch.autocast(hidden.device.type, enabled=False):
            if tangent is None:
                return loss(hidden, *rest)
            with torch.enable_grad():  # Each loss depends on its own row alone.
                values = loss(hidden := hidden.detach().requires_grad_(), *rest)
                (gradient,) = torch.autograd.grad(values.sum(), hidden)
            return forward_ad.make_dual(values.detach(), (gradient.to(values) * tangent).sum(1))


def _transform(logits: Tensor) -> LogitTransform:
    rows = logits.cpu().flatten(0, -2)
    markers, first = torch.tensor(_MARKERS, dtype=torch.float64, device="cpu"), rows[0].double()
    scale, top = float(first[0]) / _MARKERS[0], float(first[-1])
    transform = LogitTransform(scale, top if top < 0.5 * scale * _MARKERS[-1] else None)
    fits = torch.allclose(first, transform(markers), rtol=1e-6, atol=0)
    if not (fits and scale > 0 and torch.allclose(rows, rows[:1], rtol=1e-6, atol=0)):
        raise ShortcutError
    return transform
