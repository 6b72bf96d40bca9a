"""Float32 matrix products on a GPU's tensor cores, at float32's accuracy.

Each operand is split into two float16 terms, hi + lo. The tensor cores then take
hi·hi + lo·hi + hi·lo in one product with float32 sums, and need only the first two of those for a
weight that is exact in 16 bits.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gramkernels.backends.blas import product
from gramkernels.backends.interface import LayerKernels
from gramkernels.backends.races import wins
from gramkernels.backends.selection import layer_kernels_for
from gramkernels.backends.trials import allows_tf32, passes, samples

# Tensor cores round toward zero after every 16 terms, so a sum of this many is off by about 3e-6.
# Longer sums are cut into pieces.
_LONGEST_SUM = 2048
# A thinner weight takes no longer in plain float32 than splitting its input would.
_THINNEST = 96
# A race cuts a weight's sides to this size.
_RACED = 2048
_WHAT = "The split matrix product"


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
        d_out, d_in = (min(side, _RACED) for side in matrix.shape)
        key = matrix.device, 2 if short else 3, d_out, d_in
        if not wins(_WHAT, key, partial(_race, *key)):
            return cls(matrix)
        return cls(matrix, torch.linalg.vector_norm(matrix, torch.inf).float(), key[1])

    def transposed(self) -> "Weight":
        return Weight(self.matrix.T, self.largest, self.terms)


def multiply(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    add: Tensor | None,
    split: dict[tuple[int, int], tuple[Tensor, Tensor]],
) -> Tensor:
    """Return x @ weight.T + bias, added to `add` if that is given.

    `split` keeps the float16 terms of each input, for other layers that read it.
    """
    if weight.largest is None or not x.shape[0] or not (kernels := layer_kernels_for(x)):
        return product(x, weight.matrix, bias, add)
    if (key := (id(x), weight.terms)) not in split:
        split[key] = _split_rows(kernels, x, weight.terms)
    y = _split_product(kernels, *split[key], weight, add)
    return y if bias is None else y.add_(bias)


def splits(like: Tensor) -> bool:
    """Return whether float32 products on this tensor's device are split into float16 terms."""
    kernels, device = layer_kernels_for(like), like.device
    if not kernels or not kernels.has_tensor_cores(device) or allows_tf32(device):
        return False
    return passes(_WHAT, (device,), partial(_try, kernels, device))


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


def _race(
    device: torch.device, terms: int, d_out: int, d_in: int
) -> tuple[Callable[[], object], Callable[[], object]]:
    x, matrix = samples(device, torch.float32, (2 * _RACED, d_in), (d_out, d_in))
    weight = Weight(matrix, matrix.abs().max(), terms)
    return lambda: multiply(x, weight, None, None, {}), lambda: x @ matrix.T
