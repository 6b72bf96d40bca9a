"""Adam's diagonal, 1 / (√v + ε), and the means over documents that all estimates are made of."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from gramtorch.gradients import Block, Factors, Gradients, formed
from gramtorch.passes.engine import Engine
from gramtorch.preconditioners.frozen import Root

EPS = 1e-8

#: A sum over a few documents' gradients of one block.
Statistic = Callable[[Tensor | Factors], Tensor]


@dataclass
class Sample:
    """The documents that a preconditioner is estimated from."""

    engine: Engine
    held: Gradients | None

    def means(self, statistics: Mapping[Block, Statistic]) -> dict[Block, Tensor]:
        """Each block's statistic, averaged. It takes a pass unless the gradients are held."""
        if not statistics:
            return {}
        engine, sums = self.engine, dict[Block, Tensor]()
        batches: Iterable[Gradients] = [self.held] if self.held else engine.stream(engine.docs)
        for gradients in batches:
            for block, statistic in statistics.items():
                for chunk in gradients.chunks(block):
                    term = statistic(chunk)
                    sums[block] = sums[block].add_(term) if block in sums else term
        return {block: total.div_(len(engine.docs)) for block, total in sums.items()}


def squares(held: Tensor | Factors) -> Tensor:
    return formed(held).square().sum(0)


def diagonal(mean_square: Tensor, eps: float = EPS) -> Root:
    return Root(diag=1 / (mean_square.sqrt() + eps))


def adam(sample: Sample) -> dict[str, Root]:
    means = sample.means(dict.fromkeys(sample.engine.schema, squares))
    return {block.name: diagonal(mean) for block, mean in means.items()}
