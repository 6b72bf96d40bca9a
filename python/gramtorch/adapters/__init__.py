"""These kernels under other attribution libraries. Each module imports its own library."""

from typing import Any

import torch
from torch import Tensor, nn

import gramkernels
from gramtorch.models.layers import is_plain_linear
from gramtorch.models.patching import forwards
from gramtorch.passes.collector import Receiver
from gramtorch.passes.linear import LinearTap
from gramtorch.passes.projection import Projection
from gramtorch.shortcuts.interface import Setup


def outer_products(x: Tensor, dy: Tensor) -> Tensor:
    """Return each example's dyᵀ x, flattened, from (examples, ..., width) signals."""
    dtype = torch.promote_types(x.dtype, dy.dtype)
    x, dy = (side.to(dtype).reshape(len(side), -1, side.shape[-1]) for side in (x, dy))
    return gramkernels.linear_features(x, dy)


def products(rows: Tensor, cols: Tensor) -> Tensor:
    """Return rows @ cols.T over all but the first dimension, in float32 or wider."""
    dtype = torch.promote_types(rows.dtype, cols.dtype)
    return gramkernels.gram(rows.flatten(1).to(dtype), cols.flatten(1).to(dtype))


def fast_frozen_layers(model: nn.Module) -> Any:
    """A context in which frozen linear layers take the faster of torch's CPU matmuls.

    Hooks still run. Second derivatives and torch.func do not work inside it.
    """
    frozen = (m for m in model.modules() if is_plain_linear(m) and m.weight.is_cpu)
    taps = [tap for tap in map(LinearTap, frozen) if not tap.params]
    nothing: Any = None  # No shortcut is installed, so none reads a batch.
    projections = (Projection([tap]).forwards(Receiver(), Setup(nothing)) for tap in taps)
    return forwards({module: forward for own in projections for module, forward in own.items()})
