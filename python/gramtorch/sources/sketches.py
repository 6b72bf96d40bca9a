"""Random projections of gradients, whose inner products estimate the gradients' own."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from gramkernels import Root
from gramtorch.files.digests import digest
from gramtorch.passes.gradients import Block, Factors, Gradients, Schema, formed
from gramtorch.preconditioners.frozen import transform


class CountSketch:
    """Each coordinate goes to one random bucket with a random sign, times P's root."""

    #: An estimate's standard error, in multiples of the two norms over the root of the width.
    error = 1.0

    def __init__(
        self, schema: Schema, diagonals: Mapping[Block, Tensor], width: int, seed: int
    ) -> None:
        generator, device = torch.Generator().manual_seed(seed), schema.like.device
        self._draws: dict[Block, tuple[Tensor, Tensor]] = {}
        for block in schema:
            draws = torch.randint(2 * width, block.shape, generator=generator, device="cpu")
            draws = draws.to(device)
            signs = (draws % 2 * 2 - 1).to(schema.dtype)
            if (diagonal := diagonals.get(block)) is not None:
                signs *= diagonal.sqrt()
            if block.param not in schema.idle:
                self._draws[block] = draws.flatten() // 2, signs

    @staticmethod
    def width(schema: Schema, most: int) -> int:
        return most

    @property
    def key(self) -> str:
        """A hash of the draws, which torch's generator must repeat for an index."""
        return digest({"": next(iter(self._draws.values()))[0]})

    def write(self, gradients: Gradients, out: Tensor) -> None:
        out.zero_()
        for block, (buckets, signs) in self._draws.items():
            chunks: Iterator[Tensor | Factors] = gradients.chunks(block)
            for rows, chunk in zip(out.split(block.chunk), chunks, strict=True):
                terms = (formed(chunk) * signs).flatten(1)
                if rows.is_cpu:
                    rows.scatter_add_(1, buckets.expand_as(terms), terms)
                else:  # With no atomics, so that each run gives the same sums.
                    rows.T.index_put_((buckets,), terms.T, accumulate=True)


class TwoSidedSketch:
    """Random signs mix each layer's x and dy into fewer columns, so no whole gradient is formed."""

    # The entries of such a sketch are not independent. On three fine-tunes this was 1.2 to 1.5.
    error = 1.5

    def __init__(
        self, schema: Schema, diagonals: Mapping[Block, Tensor], width: int, seed: int
    ) -> None:
        generator = torch.Generator().manual_seed(seed)

        def mixer(size: int, kept: int) -> Tensor | None:
            if kept == size:
                return None
            draws = torch.randint(2, (size, kept), generator=generator, device="cpu")
            return (2 * draws - 1).to(schema.like.device, schema.dtype) / math.sqrt(kept)

        self._mixers = {
            block: Root(None, *map(mixer, block.shape, shape))
            for block, shape in _shapes(schema, width).items()
        }

    @staticmethod
    def width(schema: Schema, most: int) -> int:
        return sum(map(math.prod, _shapes(schema, most).values()))

    @property
    def key(self) -> str:
        sides = (side for root in self._mixers.values() for side in root if side is not None)
        return digest({str(i): side > 0 for i, side in enumerate(sides)})

    def write(self, gradients: Gradients, out: Tensor) -> None:
        start = 0
        for block, root in self._mixers.items():
            part = transform(root, gradients.factored[block]).formed().flatten(1)
            out[:, start : (start := start + part.shape[1])] = part


Sketch = CountSketch | TwoSidedSketch


def _shapes(schema: Schema, width: int) -> dict[Block, tuple[int, int]]:
    """Give each layer an equal share of the width, in about as many rows as columns."""
    if not (share := width // len(schema.factored)):
        raise ValueError(
            f"project: expected at least {len(schema.factored)}, one for each layer, got {width}"
        )
    heights = {block: min(math.isqrt(share), block.shape[0]) for block in schema.factored}
    return {block: (own, min(share // own, block.shape[1])) for block, own in heights.items()}
