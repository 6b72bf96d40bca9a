"""The locally optimal initialisation, and the export of an adapter that was trained from it."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gramtorch.compat import peft
from gramtorch.compat.peft import LoraPair
from gramtorch.models import adapters, structure
from gramtorch.models.patching import in_gradient_mode, replaced

_OVERSAMPLING = 16


@dataclass(frozen=True, eq=False, repr=False)
class Start:
    """The factors that training started from. Their product was taken off the base weights."""

    model: Any
    factors: Mapping[Tensor, Tensor]

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Save the adapter at twice its rank, for plain PEFT to load on the untouched base."""
        adapters.save_difference(self.model, self.factors, folder)


def locally_optimal_init(model: nn.Module, loss: Callable[[], Tensor]) -> Start:
    """Start each fresh adapter where its tangent space holds the most of the gradient G.

    With G = U S Vᵀ, the product starts at -0.01 / √r · U[:, :r] V[:, r:2r]ᵀ. That is taken off the
    base weight, so the model computes what it did before. Embeddings, tied weights and layers
    narrower than 2r keep their zero start. Call this before building the optimizer.

    Args:
        model: a PEFT model with one fresh LoRA adapter on float32 base weights.
        loss: computes the loss on one fixed batch. It is called four times, in eval mode.
    """
    layers = _layers(model)
    ranks = [len(pair.a) for pair in layers]
    generator = torch.Generator().manual_seed(0)
    shapes = [(len(b), a[0].numel()) for a, b, _ in layers]
    bases = [
        torch.randn(n, min(2 * r + _OVERSAMPLING, m, n), generator=generator, device="cpu").to(
            pair.a
        )
        for pair, r, (m, n) in zip(layers, ranks, shapes, strict=True)
    ]
    # A randomised SVD with one power step: G Ω, Gᵀ Y, G Z, Gᵀ Y.
    for transposed in False, True, False:
        bases = [torch.linalg.qr(p).Q for p in _products(model, layers, loss, bases, transposed)]
    sketches = _products(model, layers, loss, bases, True)
    if not all(sketch.isfinite().all() for sketch in sketches):
        raise ValueError("loss: expected finite gradients, got non-finite ones")

    factors = {}
    with torch.no_grad():
        for ((a, b, scale), layer), r, basis, sketch in zip(
            layers.items(), ranks, bases, sketches, strict=True
        ):
            right, _, small = torch.linalg.svd(sketch, full_matrices=False)
            new_a, new_b = (
                right[:, r : 2 * r].T,
                basis @ small[:r].T * (-0.01 / math.sqrt(r) / scale),
            )
            factors[a], factors[b] = new_a.reshape(a.shape), new_b.reshape(b.shape)
            a.copy_(factors[a])
            b.copy_(factors[b])
            base, product = peft.base_layer(layer), scale * new_b @ new_a
            base.weight -= product.T if structure.is_conv1d(base) else product.view_as(base.weight)
    return Start(model, factors)


def _layers(model: nn.Module) -> dict[LoraPair, Any]:
    """Return the pairs to initialise, each with its PEFT layer."""
    uses = [param for _, param in model.named_parameters(remove_duplicate=False)]
    found = {}
    for layer, pair in peft.lora_layers(model):
        base, (a, b, _) = peft.base_layer(layer), pair
        if peft.is_variant(layer):
            raise ValueError("model: expected plain LoRA, got a variant such as DoRA")
        tied = sum(use is base.weight for use in uses) > 1
        if isinstance(base, nn.Embedding) or tied or min(len(b), a[0].numel()) < 2 * len(a):
            continue
        if b.any():
            raise ValueError("model: expected a fresh adapter, got one whose b is not zero")
        if base.weight.dtype not in (torch.float32, torch.float64):
            raise ValueError(
                f"model: expected float32 base weights, got {base.weight.dtype}, which would round "
                "away what is taken off them"
            )
        found[pair] = layer
    if not found:
        raise ValueError("model: expected a trainable LoRA layer at least 2r wide, got none")
    return found


def _products(
    model: nn.Module,
    layers: Mapping[LoraPair, Any],
    loss: Callable[[], Tensor],
    bases: list[Tensor],
    transposed: bool,
) -> list[Tensor]:
    """Return G @ basis or Gᵀ @ basis, up to scale, as the gradient of a zero factor."""
    changes, zeros = [], []
    for ((a, b, _), layer), basis in zip(layers.items(), bases, strict=True):
        k = basis.shape[1]
        new_a, new_b = a.new_zeros(k, *a.shape[1:]), b.new_zeros(len(b), k, *b.shape[2:])
        if transposed:
            new_b = basis.reshape(new_b.shape)
        else:
            new_a = basis.T.reshape(new_a.shape)
        zeros.append((new_a if transposed else new_b).requires_grad_())
        for module in layer.modules():
            for old, new in (a, new_a), (b, new_b):
                if module._parameters.get("weight") is old:
                    changes.append((module._parameters, "weight", new))
    with in_gradient_mode(model), replaced(changes):
        grads = torch.autograd.grad(loss(), zeros, materialize_grads=True)
    return [grad.flatten(1).T if transposed else grad.flatten(1) for grad in grads]
