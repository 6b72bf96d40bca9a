"""EK-FAC: a damped inverse diagonal in the eigenbases of the token covariances of dy and x."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import gramkernels
from gramtorch import anatomy
from gramtorch.gradients import Block, Factors
from gramtorch.passes.engine import Engine
from gramtorch.preconditioners.adam import Sample, squares
from gramtorch.preconditioners.frozen import Root

DAMPING = 0.1
WIDEST = 20_000  # An eigendecomposition of this size takes 10 GB.


def ekfac(sample: Sample) -> dict[str, Root]:
    engine = sample.engine
    frames = dict.fromkeys(engine.schema, Root())
    covariances = _covariances(engine)
    while covariances:
        block, sides = covariances.popitem()
        frames[block] = Root(None, *(_eigenvectors(side) for side in sides))
    means = sample.means({block: partial(_rotated_squares, root) for block, root in frames.items()})
    return {
        block.name: frames[block]._replace(diag=_inverse(mean)) for block, mean in means.items()
    }


def _eigenvectors(covariance: Tensor) -> Tensor:
    return torch.linalg.eigh(covariance.double())[1].to(covariance.dtype)


def _rotated_squares(root: Root, held: Tensor | Factors) -> Tensor:
    return squares(root.transform(held))  # type: ignore[type-var]


def _inverse(mean_square: Tensor) -> Tensor:
    damped = mean_square + DAMPING * mean_square.mean()
    return torch.where(damped > torch.finfo(damped.dtype).tiny, 1 / damped, 0)


def _covariances(engine: Engine) -> dict[Block, list[Tensor]]:
    """For each linear layer's weight, the sums over tokens on its row side and its column side."""
    sums: dict[Block, list[Tensor]] = {}
    embeddings, dtype = anatomy.embedding_weights(engine.model), engine.schema.dtype

    def add(block: Block, *signals: Tensor) -> None:
        terms = [gramkernels.gram(s.reshape(-1, s.shape[-1]).T.to(dtype)) for s in signals]
        before = sums.get(block)
        sums[block] = [a.add_(b) for a, b in zip(before, terms, strict=True)] if before else terms

    def watch(block: Block, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        x = args[0].detach()
        output = output.clone()  # A hook on a view is lost if the model then changes it in place.
        flipped = anatomy.is_conv1d(module)
        output.register_hook(lambda dy: add(block, x, dy) if flipped else add(block, dy, x))
        return output

    with ExitStack() as stack:
        module: Any
        for module in filter(anatomy.is_linear, engine.model.modules()):
            block = engine.schema.blocks.get(module.weight)
            if block is None or block.param in embeddings:
                continue
            if max(block.shape) > WIDEST:
                raise ValueError(
                    f"precond: 'ekfac' expected layers at most {WIDEST} wide, got {block.name} of "
                    f"shape {block.shape}. Freeze that parameter, or choose another preconditioner."
                )
            stack.enter_context(module.register_forward_hook(partial(watch, block)))
        for _ in engine.stream(engine.docs, engine.unpadded_route()):
            pass
    return sums
