"""The action of a `Root`'s matrices, on gradients or on the signals that they are made of."""

import torch
from torch import Tensor

from gramkernels.backends.split import Weight, multiply
from gramkernels.precond import Root


def transform_gradients(root: Root, gradients: Tensor) -> Tensor:
    """Apply the map T of a `Root` to gradients (documents, rows, cols)."""
    return _times(_on_left(root, gradients.mT).mT, root.right)


def transform_signals(root: Root, x: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    """Return new x and dy, whose gradients dyᵀ x are the map T of these signals' gradients."""
    return _times(x, root.right), _on_left(root, dy)


def _on_left(root: Root, columns: Tensor) -> Tensor:
    if root.without is not None:
        columns = columns - _times(_times(columns, root.without), root.without.T)
    return _times(columns, root.left)


def _times(tensor: Tensor, matrix: Tensor | None) -> Tensor:
    """tensor @ matrix in float32 or wider, with no copy of a transposed tensor."""
    if matrix is None:
        return tensor
    dtype = torch.promote_types(torch.promote_types(tensor.dtype, matrix.dtype), torch.float32)
    tensor, matrix = tensor.to(dtype), matrix.to(dtype)
    with torch.autocast(tensor.device.type, enabled=False):
        if tensor.ndim == 3 and tensor.stride(2) != 1:
            return (matrix.T @ tensor.mT).mT
        if tensor.requires_grad or matrix.requires_grad or torch.compiler.is_compiling():
            return tensor @ matrix
        weight = Weight.of(matrix.T, dtype, frozen=False)
        return multiply(tensor.flatten(0, -2), weight, None, None, {}).unflatten(
            0, tensor.shape[:-1]
        )
