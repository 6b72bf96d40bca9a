"""After a causal model's last attention, only the positions that predict a label matter."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from gramkernels.memory import to_device
from gramtorch.data.fields import IGNORED
from gramtorch.models import structure
from gramtorch.models.patching import forwards, own_forward
from gramtorch.shortcuts.interface import Scope, Setup, Shortcut
from gramtorch.shortcuts.trimming import rows_are_free


@dataclass(frozen=True)
class LastMlp(Shortcut):
    name, skips_rows = "last MLP", True
    mlp: nn.Module

    @classmethod
    def applying(cls, scope: Scope) -> Self | None:
        blocks = structure.blocks(scope.model) if scope.linear and rows_are_free(scope) else []
        mlp = getattr(blocks[-1], "mlp", None) if blocks else None
        plain = type(mlp).__name__.endswith("MLP") and not hasattr(mlp, "experts")
        return cls(mlp) if mlp is not None and plain else None

    def install(self, setup: Setup, stack: ExitStack) -> Setup:
        scored = [own != IGNORED for own in setup.batch.next_labels()]
        bounds = [0, *itertools.accumulate(int(own.sum()) for own in scored)]
        if bounds[-1] == setup.batch.tokens:
            return setup
        rows = torch.cat(scored).nonzero()[:, 0]
        stack.enter_context(forwards({self.mlp: partial(_on_rows, own_forward(self.mlp), rows)}))
        return setup._replace(rows={**setup.rows, **dict.fromkeys(self.mlp.modules(), bounds)})


def _on_rows(forward: Callable[..., Tensor], rows: Tensor, x: Tensor) -> Tensor:
    y = forward(x.index_select(1, to_device(rows, x.device)))
    return y.new_zeros(*x.shape[:2], y.shape[2]).index_copy(1, to_device(rows, y.device), y)
