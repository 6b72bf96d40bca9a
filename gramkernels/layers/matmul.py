"""A model's matrix products, by the fastest route that keeps the accuracy of their type.

On a GPU, float32 operands are split into two float16 terms each, hi + lo. The tensor cores then
take hi·hi + lo·hi + hi·lo in one product with float32 sums, and need only the first two of those
for a weight that is exact in 16 bits.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gramkernels.backends.blas import Terms, own_kernel, own_products, product
from gramkernels.backends.interface import LayerKernels
from gramkernels.backends.selection import layer_kernels_for
from gramkernels.backends.trials import passes, samples

# Tensor cores round toward zero after every 16 terms, so a sum of this many is off by about 3e-6.
# Longer sums are cut into pieces.
_LONGEST_SUM = 2048
# A thinner weight takes no longer in plain float32 than splitting its input would.
_THINNEST = 96


class Weight(NamedTuple):
    """A (d_out, d_in) matrix outside autograd, with what its split products need to know."""

    matrix: Tensor
    largest: Tensor | None = None  # the size of its largest entry, if its products are split
    terms: int = 3

    @classmethod
    def of(cls, matrix: Tensor, dtype: torch.dtype, *, frozen: bool) -> "Weight":
        """Prepare `matrix` for inputs of `dtype`. A narrower matrix stays as it is stored.

        A `frozen` one is worth a wait for the device, to learn whether it is exact in 16 bits.
        """
        matrix = matrix.detach()
        if matrix.dtype != dtype and matrix.itemsize >= dtype.itemsize:
            matrix = matrix.to(dtype)
        if not (dtype == torch.float32 and min(matrix.shape) >= _THINNEST and splits(matrix)):
            return cls(matrix)
        short = matrix.itemsize == 2 or (frozen and not (matrix.view(torch.int32) & 0x1FFF).any())
        return cls(matrix, torch.linalg.vector_norm(matrix, torch.inf).float(), 2 if short else 3)

    def transposed(self) -> "Weight":
        return Weight(self.matrix.T, self.largest, self.terms)


def linear(
    x: Tensor, weight: Tensor | Weight, bias: Tensor | None = None, *, add: Tensor | None = None
) -> Tensor:
    """Return x @ weight.T + bias for a 2-D x, outside autograd. `weight` may be a transposed view.

    With `add`, the result is added to that tensor in place, which is then returned.
    """
    return _linear(x, Weight(weight) if isinstance(weight, Tensor) else weight, bias, add, {})


class Affine(NamedTuple):
    """The sum of x @ weight.T over `layers`, of left @ right over `thin`, and of a `bias`.

    The thin products are those of adapters, whose type may differ from that of x.
    """

    layers: Sequence[tuple[Tensor, Weight]]
    thin: Terms = ()
    bias: Tensor | None = None


def affines(sums: Sequence[Affine]) -> list[Tensor]:
    """Return each sum, outside autograd. On a CPU they all take one launch."""
    terms = [[*((x, w.matrix.T) for x, w in own.layers), *own.thin] for own in sums]
    operands = [t for own in terms for term in own for t in term] + [own.bias for own in sums]
    if kernels := own_kernel(terms[0][0][0], operands):
        return own_products(
            kernels, [(t, own.bias, None) for t, own in zip(terms, sums, strict=True)]
        )
    results, split = [], dict[tuple[int, int], tuple[Tensor, Tensor]]()
    for layers, thin, bias in sums:
        total, first = None, layers[0][0]
        # On a GPU an adapter's output is written first, and the layer's matmul adds to it. That
        # hides the read of the sum behind the matmul's arithmetic.
        if thin and not first.is_cpu and thin[0][0].dtype == first.dtype:
            total, thin = torch.mm(*thin[0]), thin[1:]
        for x, weight in layers:
            total, bias = _linear(x, weight, bias, total, split), None
        assert total is not None
        for left, right in thin:
            total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)
        results.append(total)
    return results


def _linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    add: Tensor | None,
    split: dict[tuple[int, int], tuple[Tensor, Tensor]],
) -> Tensor:
    """`split` keeps the float16 terms of each input, for other layers that read it."""
    if weight.largest is None or not len(x) or not (kernels := layer_kernels_for(x)):
        return product(x, weight.matrix, bias, add)
    if (key := (id(x), weight.terms)) not in split:
        split[key] = _split_rows(kernels, x, weight.terms)
    y = _split_product(kernels, *split[key], weight, add)
    return y if bias is None else y.add_(bias)


def compute_dtype(weight: Tensor) -> torch.dtype:
    """Return the type in which a layer with this weight multiplies, under the caller's autocast."""
    device = weight.device.type
    if weight.dtype != torch.float64 and not weight.is_meta and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return weight.dtype


def allows_tf32(device: torch.device) -> bool:
    """Return whether torch may round this device's float32 products to TF32."""
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


def splits(like: Tensor) -> bool:
    """Return whether float32 products on this tensor's device are split into float16 terms."""
    kernels, device = layer_kernels_for(like), like.device
    if not kernels or not kernels.can_split(device) or allows_tf32(device):
        return False
    return passes("The split matrix product", (device,), partial(_try, kernels, device))


def _split_rows(kernels: LayerKernels, x: Tensor, terms: int) -> tuple[Tensor, Tensor]:
    """[hi, lo, hi] or [lo, hi] side by side, and each row's unit."""
    out = x.new_empty(len(x), terms, x.shape[1], dtype=torch.float16)
    units = kernels.split(x if x.stride(1) == 1 else x.contiguous(), out.transpose(0, 1), terms - 2)
    return out.flatten(1), units


def _split_product(
    kernels: LayerKernels, left: Tensor, units: Tensor, weight: Weight, add: Tensor | None
) -> Tensor:
    """The weight's terms, [lo, hi, hi] or [hi, hi], last only for this product."""
    (matrix, largest, terms), (d_out, d_in) = weight, weight.matrix.shape
    low = 0 if terms == 3 else -1
    if matrix.T.is_contiguous():
        right = left.new_empty(terms, d_in, d_out)
        unit, right = kernels.split(matrix.T, right, low, largest)[0], right.flatten(0, 1)
    else:
        right = left.new_empty(d_out, terms, d_in)
        unit = kernels.split(matrix.contiguous(), right.transpose(0, 1), low, largest)[0]
        right = right.flatten(1).T
    # The small terms come first. They need no cutting, as their rounding is small too.
    start = (terms - 1) * d_in + _LONGEST_SUM
    y = _half_product(left[:, :start], right[:start], None)
    for first in range(start, terms * d_in, _LONGEST_SUM):
        _half_product(left[:, first : first + _LONGEST_SUM], right[first : first + _LONGEST_SUM], y)
    return y.mul_(units * unit) if add is None else add.addcmul_(y, units * unit)


def _half_product(left: Tensor, right: Tensor, add: Tensor | None) -> Tensor:
    """left @ right with float32 sums. Only Triton's interpreter comes here without CUDA."""
    if not left.is_cuda:
        return product(left.float(), right.float().T, None, add)
    if add is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(add, left, right, out_dtype=torch.float32, out=add)


def _try(kernels: LayerKernels, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    x, matrix = samples(device, torch.float32, (16, _LONGEST_SUM + 64), (16, _LONGEST_SUM + 64))
    pairs = []
    for stored, terms in (matrix, 3), (matrix.T.contiguous().T.bfloat16(), 2):
        weight = Weight(stored, stored.abs().max().float(), terms)
        found = _split_product(kernels, *_split_rows(kernels, x, terms), weight, None)
        pairs.append((found, x @ stored.float().T))
    return pairs
