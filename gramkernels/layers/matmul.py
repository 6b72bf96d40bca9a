"""A model's matrix products, by the fastest route that keeps the accuracy of their type."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gramkernels.backends.blas import Terms, own_kernel, own_products
from gramkernels.backends.split import Weight, multiply


def linear(
    x: Tensor, weight: Tensor | Weight, bias: Tensor | None = None, *, add: Tensor | None = None
) -> Tensor:
    """Return x @ weight.T + bias for a 2-D x, outside autograd. `weight` may be a transposed view.

    With `add`, the result is added to that tensor in place, which is then returned.
    """
    return multiply(x, Weight(weight) if isinstance(weight, Tensor) else weight, bias, add, {})


class Affine(NamedTuple):
    """The sum of x @ weight.T over `layers`, of left @ right over `thin`, and of a `bias`.

    The thin products are those of adapters, whose type may differ from that of x.
    """

    layers: Sequence[tuple[Tensor, Weight]]
    thin: Terms = ()
    bias: Tensor | None = None


def affines(sums: Sequence[Affine]) -> list[Tensor]:
    """Return each sum, outside autograd. On a CPU they all take one launch."""
    if own_kernel(like := sums[0].layers[0][0], ()):
        terms = [[*((x, w.matrix.T) for x, w in own.layers), *own.thin] for own in sums]
        operands = [t for own in terms for term in own for t in term] + [own.bias for own in sums]
        if kernels := own_kernel(like, operands):
            calls = [(t, own.bias, None) for t, own in zip(terms, sums, strict=True)]
            return own_products(kernels, calls)
    results, split = [], dict[tuple[int, int], tuple[Tensor, Tensor]]()
    for layers, thin, bias in sums:
        total, first = None, layers[0][0]
        # On a GPU an adapter's output is written first, and the layer's matmul adds to it. That
        # hides the read of the sum behind the matmul's arithmetic.
        if thin and not first.is_cpu and thin[0][0].dtype == first.dtype:
            total, thin = torch.mm(*thin[0]), thin[1:]
        for x, weight in layers:
            total, bias = multiply(x, weight, bias, total, split), None
        assert total is not None
        for left, right in thin:
            total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)
        results.append(total)
    return results


def compute_dtype(weight: Tensor) -> torch.dtype:
    """Return the type in which a layer with this weight multiplies, under the caller's autocast."""
    device = weight.device.type
    if weight.dtype != torch.float64 and not weight.is_meta and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return weight.dtype
