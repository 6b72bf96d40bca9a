"""How much memory a pass through the model takes for each token."""

from typing import Any, NamedTuple

import torch
from torch import nn

from gramkernels.layers import ROW_PARTS, compute_dtype, splits
from gramtorch.models import structure

# A backward pass and the allocator add to the tensors that are saved. Fused layers add less.
_PEAK_OVER_SAVED, _FUSED_PEAK_OVER_SAVED = 1.4, 1.2


class Footprint(NamedTuple):
    """The bytes that a pass takes per token. Only `fixed` does not grow with the tokens."""

    layers: int  # what the layers keep for the backward pass, and its temporaries
    head: int  # the fused head's logits
    blocks: int  # how many blocks could be recomputed
    block_input: int
    fixed: int  # the split terms of the largest weight
    pairs: int = 0  # for each token of the same document: attention's scores or its mask
    fused: int = 0  # the least that `layers` is taken to be with a GPU's fused layers

    def at_length(self, length: int) -> "Footprint":
        """Return the footprint for documents of up to so many tokens."""
        return self._replace(layers=self.layers + self.pairs * length, pairs=0)

    @property
    def per_token(self) -> int:
        return self.layers + self.head

    @property
    def recomputed(self) -> int:
        """The bytes per token if only each block's input is kept, and two blocks are live."""
        if not self.blocks:
            return self.per_token
        kept = self.blocks * self.block_input + 2 * self.layers // self.blocks
        return min(kept, self.layers) + self.head

    def measured(self, saved: int, pairs: int, *, fused: bool) -> "Footprint":
        """Correct the estimate by what a real pass saved per token and per pair of tokens."""
        peak = saved * (_FUSED_PEAK_OVER_SAVED if fused else _PEAK_OVER_SAVED)
        if fused:  # The backward pass of one block, which matters in a shallow model.
            peak += saved / max(self.blocks, 1)
        # While one block's scores are made or differentiated, they exist four times over.
        pairs += 4 * pairs // max(self.blocks, 1)
        pairs = max(pairs, 0 if fused else self.pairs)
        least = (fused and self.fused) or self.layers // 2
        return self._replace(layers=max(least, int(peak)), pairs=pairs)


def estimate(model: nn.Module, *, keeps_logits: bool) -> Footprint:
    """Estimate from the model's sizes: a pass keeps about every linear layer's input and output."""
    vocabulary = structure.limits(model).vocabulary or 0
    linears: list[Any] = [
        m for m in model.modules() if structure.is_linear(m) and "weight" in m._parameters
    ]
    shapes = list(map(_shape, linears))
    weights = [m.weight for m in linears]
    size = max([2, *(w.itemsize for w in weights if not w.requires_grad)])
    size = size if any(not w.requires_grad for w in weights) else 4
    widths = sum(sum(shape) for shape in shapes if vocabulary not in shape and min(shape) > 0)
    layers = max(widths * size + 16 * vocabulary * keeps_logits, 1)

    like = structure.first_parameter(model)
    float32 = any(compute_dtype(w) == torch.float32 for w in weights if not w.requires_grad)
    split = float32 and (like.is_meta or splits(like))
    logits = 0 if keeps_logits or like.is_cpu else vocabulary * (10 if split else size)
    fixed = 6 * max((rows * cols for rows, cols in shapes), default=0) if split else 0
    hidden = structure.setting(model, "hidden_size")
    block_input = 4 * max(hidden or map(min, shapes), default=0)
    blocks = len(structure.blocks(model))
    # Outside our kernel, a window takes a dense mask, which each block keeps in float32.
    masks = (4 * blocks + 8) * bool(structure.setting(model, "sliding_window"))
    # Fused layers keep about 0.7 of the wide layers' inputs and outputs, and nothing for adapters.
    wide = sum(
        sum(shape) * max(compute_dtype(weight).itemsize, 2)
        for shape, weight in zip(shapes, weights, strict=True)
        if vocabulary not in shape and 8 * min(shape) >= min(hidden, default=0)
    )
    fused = 0 if like.is_cpu else int(0.7 * wide) + 16 * vocabulary * keeps_logits
    return Footprint(layers, logits // ROW_PARTS, blocks, block_input, fixed, masks, fused)


def _shape(layer: Any) -> tuple[int, int]:
    """Return a layer's sizes. A quantised layer's weight is packed, so its shape would not do."""
    if isinstance(layer, nn.Linear):
        return layer.out_features, layer.in_features
    return layer.weight.shape
