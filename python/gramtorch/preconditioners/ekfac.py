"""EK-FAC: a damped inverse diagonal in the eigenbases of the token covariances of dy and x."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import gramkernels
from gramkernels import Root
from gramkernels.memory import to_float64
from gramtorch.files.digests import digest
from gramtorch.models import structure
from gramtorch.passes.budget import Needs
from gramtorch.passes.gradients import Block, Factors, Gradients, Schema
from gramtorch.passes.losses import Loss
from gramtorch.passes.route import Route
from gramtorch.passes.watching import weight_sides
from gramtorch.passes.whole import WholeWeights
from gramtorch.preconditioners.adam import squares
from gramtorch.preconditioners.frozen import transform
from gramtorch.preconditioners.sample import Sample, Sums, add_term
from gramtorch.preparation.engine import Engine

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
    """Layers that read one input, such as q, k and v, have the same covariance of it."""
    found = dict[str, Tensor]()
    for name, covariance in covariances.items():
        if (key := digest({"": covariance})) not in found:
            found[key] = (
                torch.linalg.eigh(to_float64(covariance))[1]
                .to(covariance.dtype)
                .to(covariance.device)
            )
            covariances[name] = found[key]
        else:  # A file holds each tensor apart.
            covariances[name] = found[key].clone()
    return covariances


def _rotated_squares(root: Root, held: Tensor | Factors) -> Tensor:
    return squares(transform(root, held))  # type: ignore[type-var]


def _inverse(mean_square: Tensor) -> Tensor:
    damped = mean_square + DAMPING * mean_square.mean()
    return torch.where(damped > torch.finfo(damped.dtype).tiny, 1 / damped, 0)


def _covariances(sample: Sample) -> Sums:
    """Return the sums over tokens of x xᵀ and of dy dyᵀ for each linear layer.

    Those are the factors of the layers' whole weights, on a route that calls every linear module
    and only on real tokens.
    """
    engine, blocks = sample.engine, dict(_layers(sample.engine))
    if not blocks:
        return {}
    loss = Loss(engine.loss.caller, engine.loss.settings)
    names = (f"{name}.weight" for name, own in engine.model.named_modules() if own in blocks)
    loss.whole = whole = WholeWeights(engine.model, names)
    params = {f"/{block.name}": block.param for block in engine.schema}
    schema = Schema(whole.params | params, whole.params.values(), params.values())

    def unpadded(route: Route) -> Route:
        taps = route.taps and route.taps.without_shortcuts()
        if not (route.name == "packed" and taps and taps.are_linear):
            return Route("single", loss, taps)
        kept = [own for own in route.shortcuts if not own.skips_rows]
        return replace(route, loss=loss, taps=taps, shortcuts=kept)

    def add(sums: Sums, gradients: Gradients) -> None:
        for layer, block in blocks.items():
            dy, x, _ = gradients.factored[schema.blocks[whole.by_layer[layer]]]
            for side, signal in enumerate(weight_sides(layer, x, dy)):
                add_term(sums, f"{block.name}/{side}", gramkernels.gram(signal.to(schema.dtype).T))

    routes = {form: unpadded(route) for form, route in engine.routes.items()}
    tapped = Sample(replace(engine, loss=loss, routes=routes, schema=schema), folder=sample.folder)
    return tapped.accumulate("covariances", add)
