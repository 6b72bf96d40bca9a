"""Checks of arguments. Each error names the argument, what was expected and what came."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

__all__ = ["check_finite", "check_float", "check_non_negative", "require_tensors", "result_dtype"]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def result_dtype(tensor: Tensor) -> torch.dtype:
    """Return the type of an op's result: float64 for float64 input, and otherwise float32."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
            raise ValueError(
                f"{name}: expected no forward-mode tangent, which the ops do not carry"
            )


def is_tracked(tensor: Tensor) -> bool:
    """Return whether autograd may follow a tensor, backward or in forward mode."""
    return tensor.requires_grad or forward_ad._current_level >= 0


def check_memory(name: str, tensor: Tensor) -> None:
    """Require storage that holds all that the tensor's shape says, since kernels read addresses."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise ValueError(f"{name}: expected a tensor with memory, got a {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise ValueError(f"{name}: expected a dense tensor, got a {tensor.layout} one")
    held = tensor.untyped_storage().nbytes()
    if tensor.numel() and held < (tensor.storage_offset() + _reach(tensor)) * tensor.itemsize:
        raise ValueError(f"{name}: expected a tensor with memory, got one whose storage was freed")


def overlaps(first: Tensor, second: Tensor) -> bool:
    """Whether the two may share memory: they lie in one storage, and their spans meet."""
    if first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
        return False
    ends = [t.data_ptr() + _reach(t) * t.itemsize for t in (first, second)]
    meet = first.data_ptr() < ends[1] and second.data_ptr() < ends[0]
    return meet and bool(first.numel() and second.numel())


def _reach(tensor: Tensor) -> int:
    """How many elements lie from its first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + int(math.sumprod(tensor.shape, strides := tensor.stride())) - sum(strides)


def check_float(
    name: str, tensor: Tensor, shape: Sequence[int | str], device: torch.device | None = None
) -> None:
    """Require a float tensor of `shape` on `device`. A string in `shape` stands for any size."""
    if tensor.dtype not in _FLOATS:
        raise ValueError(
            f"{name}: expected float32, bfloat16, float16 or float64, got {tensor.dtype}"
        )
    _check_shape(name, tensor, shape)
    if device is not None and tensor.device != device:
        raise ValueError(f"{name}: expected a tensor on {device}, got one on {tensor.device}")


def check_like(name: str, tensor: Tensor, shape: Sequence[int | str], like: Tensor) -> None:
    """Do `check_float`, and require the device and the dtype of `like`."""
    check_float(name, tensor, shape, like.device)
    if tensor.dtype != like.dtype:
        raise ValueError(
            f"{name}: expected {like.dtype}, like the first argument, got {tensor.dtype}"
        )


def check_indices(
    name: str, tensor: Tensor, shape: Sequence[int | str], device: torch.device
) -> None:
    """Require an integer tensor of `shape`, on `device` or on the CPU."""
    if tensor.dtype not in _INTEGERS:
        raise ValueError(f"{name}: expected integers, got {tensor.dtype}")
    _check_shape(name, tensor, shape)
    if not tensor.is_cpu and tensor.device != device:
        raise ValueError(f"{name}: expected a tensor on {device} or the CPU, got {tensor.device}")


def check_finite(name: str, tensor: Tensor) -> None:
    """Raise an error that gives the place of the first NaN or infinity, if there is one."""
    # A finite sum proves it in one pass with no mask. An infinite one may be an overflow.
    if not tensor.sum().isfinite():
        _reject_first(name, tensor, ~tensor.isfinite(), "finite values")


def check_non_negative(name: str, tensor: Tensor) -> None:
    """Raise an error that gives the place of the first negative or non-finite entry."""
    if tensor.numel():
        low, high = tensor.aminmax()
        if not (low.item() >= 0 and high.item() < torch.inf):
            _reject_first(name, tensor, (tensor < 0) | ~tensor.isfinite(), "finite values >= 0")


def read_bounds(name: str, bounds: Tensor, total: int, what: str) -> list[int]:
    """Return the entries of `bounds`, which must go from 0 to `total` and never fall."""
    values: list[int] = bounds.tolist()
    if values[0] != 0:
        raise ValueError(f"{name}: expected a first entry of 0, got {values[0]}")
    if values != sorted(values):
        i = next(i for i in range(1, len(values)) if values[i] < values[i - 1])
        raise ValueError(
            f"{name}: expected entries that never fall, got {values[i]} after {values[i - 1]} "
            f"at index {i}"
        )
    if values[-1] != total:
        raise ValueError(f"{name}: expected a last entry of {total} ({what}), got {values[-1]}")
    return values


def add_into(accumulate: Tensor | None, block: Tensor) -> Tensor:
    """Return `block`, or add it to `accumulate` in place and return that."""
    if accumulate is None:
        return block
    require_tensors(accumulate=accumulate)
    check_float("accumulate", accumulate, block.shape, block.device)
    if accumulate.dtype not in (block.dtype, torch.float64):
        raise ValueError(f"accumulate: expected {block.dtype} or wider, got {accumulate.dtype}")
    return accumulate.add_(block)


def _check_shape(name: str, tensor: Tensor, shape: Sequence[int | str]) -> None:
    actual = tensor.shape
    if len(actual) == len(shape):
        for size, wanted in zip(actual, shape, strict=True):
            if not isinstance(wanted, str) and size != wanted:
                break
        else:
            return
    expected = ", ".join(map(str, shape)) + "," * (len(shape) == 1)
    raise ValueError(f"{name}: expected shape ({expected}), got {tuple(actual)}")


def _reject_first(name: str, tensor: Tensor, bad: Tensor, expected: str) -> None:
    if bad.any():
        where = bad.nonzero()[0].tolist()
        value = tensor[tuple(where)].item()
        shown = "NaN" if value != value else f"{value:g}" + " (negative)" * (value < 0)
        raise ValueError(f"{name}: expected {expected}, got {shown} at {where}")
