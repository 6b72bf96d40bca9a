"""Parameters and state as the step needs them: whole, contiguous and at least float32."""

from typing import Any

import torch
from torch import Tensor

from gramtorch.compat import loaded_class


def state_dtype(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype == torch.float64 else torch.float32


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, loaded_class("torch.distributed.tensor", "DTensor"))


def whole(tensor: Any) -> Tensor:
    """Return a whole matrix, flattened after the first dimension. It shares memory if it can."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) and is_sharded(tensor):
        tensor = tensor.full_tensor()
    if tensor.dtype.itemsize < 4:
        tensor = tensor.float()
    return (tensor if tensor.ndim == 2 else tensor.flatten(1)).contiguous()


def put_back(tensor: Any, matrix: Tensor) -> None:
    """Write a matrix from `whole` back to its tensor."""
    if is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = tensor.device_mesh, tensor.placements
        tensor.copy_(
            distribute_tensor(matrix.view(tensor.shape), mesh, placements, src_data_rank=None)
        )
    elif matrix.data_ptr() != tensor.data_ptr():
        tensor.copy_(matrix.view(tensor.shape))


def master_of(param: Tensor, state: dict[str, Any]) -> Tensor:
    """Return the parameter, or the float32 copy of a 16-bit one, which is kept in `state`.

    Entries that something else has changed since the last step are taken from the parameter.
    """
    if param.dtype.itemsize >= 4:
        return param
    known = state.get("master")
    fresh = param.detach().float()
    state["master"] = (
        fresh if known is None else torch.where(known.to(param.dtype) == param, known, fresh)
    )
    return state["master"]
