"""The C++ back end's kernels for `gramkernels.layers`. They compute in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gramkernels.backends import cpu
from gramkernels.backends.cpu import _C, _address, _call, _matrix
from gramkernels.memory import empty

_NORM, _ROTATE, _GATE, _EXPONENTIATE = range(4)

#: An output, its bias, whether to add to what it holds, and the (left, right) of each product.
Matmul = tuple[Tensor, Tensor | None, bool, Sequence[tuple[Tensor, Tensor]]]


def isa() -> str:
    return cpu.isa


def matmuls(products: Sequence[Matmul]) -> None:
    """Outputs and biases are float32 with contiguous rows. No matrix is empty."""
    described = [
        (_matrix(out), _address(bias), add, [(_matrix(a), _matrix(b)) for a, b in terms])
        for out, bias, add, terms in products
    ]
    _call(_C.matmul, described)


def _rowwise(
    kind: int, matrices: Sequence[Tensor | None], *numbers: float, variant: bool = False
) -> None:
    """Run a kernel of csrc/layers.h on its x, y, z, grad and out."""
    _call(_C.rowwise, kind, variant, *(*numbers, 0.0, 0.0)[:2], *map(_matrix, matrices))


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, offset: float, grad: Tensor | None, out: Tensor
) -> None:
    shape, strides = (x.numel() // len(weight), len(weight)), (len(weight), 1)
    rows, target = x.as_strided(shape, strides).float(), out.as_strided(shape, strides)
    grad = grad if grad is None else grad.as_strided(shape, strides).float()
    result = target if out.dtype == torch.float32 else empty(rows, shape)
    _rowwise(_NORM, [rows, weight.float()[None], None, grad, result], eps, offset)
    if result is not target:
        target.copy_(result)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, backward: bool) -> Tensor:
    rows, out = _dense_rows(x.flatten(1)), empty(x, x.shape)
    _rowwise(_ROTATE, [rows, cos.float(), sin.float(), None, out.flatten(1)], variant=backward)
    return out.to(x.dtype)


def gate(gates: Tensor, ups: Tensor, activation: str, grad: Tensor | None) -> list[Tensor]:
    outs = [empty(gates, gates.shape) for _ in range(1 if grad is None else 2)]
    grad = grad if grad is None else grad.view(gates.shape).float()
    matrices = _dense_rows(gates), _dense_rows(ups), outs[-1], grad, outs[0]
    _rowwise(_GATE, matrices, variant=activation == "gelu_tanh")
    return [out.to(gates.dtype) for out in outs]


def exponentiate(logits: Tensor, top: Tensor, scale: float) -> Tensor:
    """Raise `top` (rows, 1) to the largest scaled logits, and put exp(scale · logits - top) there.

    Both change in place. The result is each row's sum.
    """
    sums = torch.empty_like(top)
    _rowwise(_EXPONENTIATE, [logits, top, None, None, sums], scale)
    return sums


def _dense_rows(matrix: Tensor) -> Tensor:
    return (matrix if matrix.stride(1) == 1 else matrix.contiguous()).float()
