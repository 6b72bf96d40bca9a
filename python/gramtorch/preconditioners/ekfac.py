"""EK-FAC: a damped inverse diagonal in the eigenbases of the token covariances of dy and x."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import gramkernels
from gramkernels import Root
from gramkernels.memory import to_float64
from gramtorch.models import structure
from gramtorch.passes.budget import Needs
from gramtorch.passes.engine import Engine
from gramtorch.passes.gradients import Block, Factors, Gradients
from gramtorch.passes.watching import watch_output, weight_sides
from gramtorch.preconditioners.adam import squares
from gramtorch.preconditioners.frozen import transform
from gramtorch.preconditioners.sample import Sample, Sums, add_term

DAMPING = 0.1
WIDEST = 20_000  # An eigendecomposition of this size takes 10 GB.


def ekfac(sample: Sample) -> dict[str, Root]:
    sides = sample.fixed("eigenvectors", lambda: _eigenvectors(_covariances(sample)))
    frames = {
        block: Root(None, sides.get(f"{block.name}/0"), sides.get(f"{block.name}/1"))
        for block in sample.engine.schema
    }
    means = sample.means({block: partial(_rotated_squares, root) for block, root in frames.items()})
    return {
        block.name: frames[block]._replace(diag=_inverse(mean)) for block, mean in means.items()
    }


def ekfac_needs(engine: Engine) -> Needs:
    """The estimate keeps a batch's signals, a matrix per side, and one float64 decomposition."""
    sides = [side for _, block in _layers(engine) for side in block.shape]
    size = engine.schema.dtype.itemsize
    matrices = size * sum(side**2 for side in sides) + 32 * max(sides, default=0) ** 2
    return Needs("the covariances of 'ekfac'", matrices, size * sum(sides))


def _layers(engine: Engine) -> Iterator[tuple[nn.Module, Block]]:
    """Yield the linear layers whose weights get eigenbases."""
    embeddings = structure.embedding_weights(engine.model)
    module: Any
    for module in filter(structure.is_linear, engine.model.modules()):
        block = engine.schema.blocks.get(module.weight)
        if block is None or block.param in embeddings:
            continue
        if max(block.shape) > WIDEST:
            raise ValueError(
                f"precond: 'ekfac' expected layers at most {WIDEST} wide, got {block.name} of "
                f"shape {block.shape}. Freeze that parameter, or choose another preconditioner."
            )
        yield module, block


def _eigenvectors(covariances: Sums) -> Sums:
    for name, covariance in covariances.items():
        vectors = torch.linalg.eigh(to_float64(covariance))[1]
        covariances[name] = vectors.to(covariance.dtype).to(covariance.device)
    return covariances


def _rotated_squares(root: Root, held: Tensor | Factors) -> Tensor:
    return squares(transform(root, held))  # type: ignore[type-var]


def _inverse(mean_square: Tensor) -> Tensor:
    damped = mean_square + DAMPING * mean_square.mean()
    return torch.where(damped > torch.finfo(damped.dtype).tiny, 1 / damped, 0)


def _covariances(sample: Sample) -> Sums:
    """Return the sums over tokens of x xᵀ and of dy dyᵀ for each linear layer."""
    engine = sample.engine
    dtype = engine.schema.dtype
    # A batch that fails runs again, so its signals count only once it has succeeded.
    seen: list[tuple[str, Tensor]] = []
    kept: list[tuple[str, Tensor]] = []

    def add(block: Block, module: nn.Module, x: Tensor, dy: Tensor) -> None:
        scale = engine.loss.scale
        dy = dy if scale == 1 else dy.to(dtype) / scale
        signals = weight_sides(module, x, dy)
        seen.extend((f"{block.name}/{side}", signal) for side, signal in enumerate(signals))

    def on_attempt(succeeded: bool) -> None:
        kept.extend(seen if succeeded else ())
        seen.clear()

    def commit(sums: Sums, gradients: Gradients) -> None:
        while kept:
            name, signal = kept.pop()
            rows = signal.to(engine.schema.like.device, dtype)
            add_term(sums, name, gramkernels.gram(rows.T))

    def watch(block: Block, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        watch_output(output, partial(add, block, module, args[0].detach()))

    with ExitStack() as stack:
        for module, block in _layers(engine):
            stack.enter_context(module.register_forward_hook(partial(watch, block)))
        return replace(sample, engine=engine.unpadded()).accumulate(
            "covariances", commit, on_attempt
        )
