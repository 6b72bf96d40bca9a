"""All that the controller remembers: moving averages of a head's data, and its own numbers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gramtorch.effective_ridge.head import Head

FORMAT_VERSION = 1
_OPTIONAL = "estimate", "misfit", "target"  # saved as -1 while they are NaN


@dataclass
class State:
    """The controller's state.

    Moments are taken about the first batch's mean, so that centring them cancels no digits.
    """

    origin: Tensor  # (d,); zero for a head with no bias
    mean_h: Tensor
    mean_y: Tensor
    cov: Tensor  # (d, d) or (d,)
    cross: Tensor  # (k, d)
    weight: Tensor  # the sum over the samples since the last fit
    path_cov: Tensor  # what the fits use until the next factorisation
    path_cross: Tensor
    steps: int = 0
    samples: int = 0
    weights: int = 0
    estimate: float = math.nan
    misfit: float = math.nan
    strength: float = 0.0
    target: float = math.nan

    @classmethod
    def empty(cls, weight: Tensor, diagonal: bool) -> "State":
        (k, d), dtype = weight.shape, torch.promote_types(weight.dtype, torch.float32)
        square = (d,) if diagonal else (d, d)
        shapes = (d,), (d,), (k,), square, (k, d), (k, d), square, (k, d)
        zeros: Any = (weight.new_zeros(shape, dtype=dtype) for shape in shapes)
        return cls(*zeros)

    def add(self, h: Tensor, y: Tensor, head: Head, share: float, shared: bool) -> None:
        """Average in a batch, with a weight of at least `share`. If `shared`, take all ranks'."""
        if self.cov.device != h.device:
            vars(self).update(
                {k: v.to(h.device) for k, v in vars(self).items() if torch.is_tensor(v)}
            )
        h, y, origin = h.to(self.cov.dtype), y.to(self.cov.dtype), self.origin
        if head.base.bias is not None:
            if not self.samples:
                origin = next(iter(_means(shared, len(h), h.sum(0))), origin)
            h = h - origin
        square = h.T @ h if self.cov.ndim == 2 else h.square().sum(0)
        if means := _means(shared, len(h), h.sum(0), y.sum(0), square, y.T @ h):
            if not all(map(is_finite, means[2:])):
                raise ValueError(f"h: expected finite squares, got an overflow of {h.dtype}")
            self.origin, self.samples, self.weights = origin, self.samples + 1, self.weights + 1
            share = min(max(1 / self.samples, share), 1)
            torch._foreach_lerp_([self.mean_h, self.mean_y, self.cov, self.cross], means, share)
            self.weight += head.weight()

    def centred(self, head: Head) -> tuple[Tensor, Tensor]:
        """Return Σ and c. If the head has a bias, they are centred."""
        h = self.mean_h * (head.base.bias is not None)
        common = h.outer(h) if self.cov.ndim == 2 else h.square()
        return self.cov - common, self.cross - self.mean_y.outer(h)

    def saved(self) -> dict[str, Tensor]:
        found = {}
        for name, value in {"format_version": FORMAT_VERSION, **vars(self)}.items():
            value = -1.0 if name in _OPTIONAL and math.isnan(value) else value
            dtype = torch.float64 if isinstance(value, float) else None
            found[name] = torch.as_tensor(
                value, dtype=dtype, device=getattr(value, "device", "cpu")
            ).clone()
        return found

    def loaded(self, saved: Mapping[str, Tensor]) -> "State":
        """Return a new state from saved tensors, with this one's shapes and device."""
        if (version := int(saved["format_version"])) != FORMAT_VERSION:
            raise ValueError(f"state_dict: expected format version {FORMAT_VERSION}, got {version}")
        found: dict[str, Any] = {}
        for name, like in vars(self).items():
            value = saved[name]
            if value.shape != getattr(like, "shape", ()):
                raise ValueError(f"state_dict: expected {name} for this head, got {value.shape}")
            found[name] = value.to(like, copy=True) if torch.is_tensor(like) else value.item()
        found |= {name: math.nan for name in _OPTIONAL if found[name] < 0}
        return State(**found)


def _means(shared: bool, rows: int, *sums: Tensor) -> list[Tensor]:
    """Divide sums by the number of rows, over all ranks if `shared`. With no rows, return none."""
    if shared:
        dist.all_reduce(flat := torch.cat([sums[0].new_tensor([rows]), *map(torch.ravel, sums)]))
        rows, parts = int(flat[0]), flat[1:].split([own.numel() for own in sums])
        sums = tuple(part.view_as(own) for part, own in zip(parts, sums, strict=True))
    return [own.div_(rows) for own in sums] if rows else []


def is_finite(tensor: Tensor) -> bool:
    """Return whether all entries are finite. A finite sum proves that in one pass."""
    return math.isfinite(tensor.sum()) or bool(tensor.isfinite().all())
