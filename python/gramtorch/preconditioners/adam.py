"""Adam's diagonal, 1 / (√v + ε)."""

from torch import Tensor

from gramkernels import Root
from gramtorch.passes.gradients import Factors, formed
from gramtorch.preconditioners.sample import Sample

EPS = 1e-8


def squares(held: Tensor | Factors) -> Tensor:
    return formed(held).square().sum(0)


def diagonal(mean_square: Tensor, eps: float = EPS) -> Root:
    return Root(diag=1 / (mean_square.sqrt() + eps))


def adam(sample: Sample) -> dict[str, Root]:
    means = sample.means(dict.fromkeys(sample.engine.schema, squares))
    return {block.name: diagonal(mean) for block, mean in means.items()}
