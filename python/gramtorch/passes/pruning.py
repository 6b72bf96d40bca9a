"""Shortcut: positions that cannot reach a causal model's loss are left out of its pass.

No token from the last label on is an input to any prediction. After the last attention, only the
positions that predict a label matter.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gramkernels.memory import to_device
from gramtorch.data.batches import Batch
from gramtorch.data.fields import IGNORED, Fields
from gramtorch.models import structure
from gramtorch.models.patching import own_forward
from gramtorch.passes.collector import Receiver


def can_prune(model: nn.Module) -> bool:
    """Return False if the rotary frequencies depend on a row's length. No probe shows that."""
    kinds = {setting.get("rope_type") for setting in structure.rope_settings(model)}
    return not kinds & {"dynamic", "longrope"}


def trimmed(fields: Fields) -> Fields:
    """Return a document's fields up to its last label, whose token is a target and no input."""
    last = int((fields["labels"] != IGNORED).nonzero()[-1])
    return {key: value[: last + (key == "labels")] for key, value in fields.items()}


def last_mlp(model: nn.Module) -> nn.Module | None:
    """Return the last block's MLP, if it is a plain one."""
    blocks = structure.blocks(model)
    mlp = getattr(blocks[-1], "mlp", None) if blocks else None
    return mlp if type(mlp).__name__.endswith("MLP") and not hasattr(mlp, "experts") else None


def narrowed(
    mlp: nn.Module, batch: Batch, receiver: Receiver
) -> dict[nn.Module, Callable[..., Any]]:
    """Return a forward for the last MLP that skips the rows of a `trimmed` batch with no target."""
    scored = [fields["labels"][1:] != IGNORED for fields in batch.fields]
    bounds = [0, *itertools.accumulate(int(own.sum()) for own in scored)]
    receiver.narrowed = dict.fromkeys(mlp.modules(), bounds)
    if bounds[-1] == batch.tokens:
        return {}
    return {mlp: partial(_on_rows, own_forward(mlp), torch.cat(scored).nonzero()[:, 0])}


def _on_rows(forward: Callable[..., Tensor], rows: Tensor, x: Tensor) -> Tensor:
    y = forward(x.index_select(1, to_device(rows, x.device)))
    return y.new_zeros(*x.shape[:2], y.shape[2]).index_copy(1, to_device(rows, y.device), y)
