"""A fresh adapter's b is zero, so the adapter adds nothing and its a has no gradient."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gramtorch.shortcuts.interface import Scope, Shortcut


@dataclass(frozen=True)
class FreshAdapters(Shortcut):
    name = "fresh adapters"
    idle: frozenset[Tensor]

    @classmethod
    def applying(cls, scope: Scope) -> Self | None:
        """The user's own code might use a factor itself, and so give it a gradient."""
        pairs = [pair for pair in scope.pairs if pair.a.requires_grad and pair.b.requires_grad]
        if not (scope.fast and scope.stock and pairs) or pairs[0].b.is_meta or pairs[0].b.any():
            return None
        used = torch.stack([pair.b.any().to(pairs[0].b.device) for pair in pairs]).tolist()
        busy = {pair.a for pair, own in zip(pairs, used, strict=True) if own}
        return cls(frozenset(pair.a for pair in pairs) - busy)
