"""torch's global flags for CUDA that a job needs. Only a job on such a device sets them.

Jobs in several threads may overlap, so a flag goes back when the last one that holds it ends.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from gramkernels.layers import allows_tf32
from gramtorch.models import structure

_lock, _holders, _before = threading.Lock(), Counter[str](), dict[str, Any]()


@contextmanager
def _held(
    name: str, read: Callable[[], Any], write: Callable[[Any], None], value: Any
) -> Iterator[None]:
    with _lock:
        if not _holders[name]:
            _before[name] = read()
            write(value)
        _holders[name] += 1
    try:
        yield
    finally:
        with _lock:
            _holders[name] -= 1
            if not _holders[name]:
                write(_before[name])


def _cudnn_precisions() -> tuple[str, str]:
    cudnn: Any = torch.backends.cudnn
    return cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision


def _set_cudnn_precisions(precisions: tuple[str, str]) -> None:
    """The older flag must agree with the newer two, or torch refuses to read it."""
    cudnn: Any = torch.backends.cudnn
    cudnn.allow_tf32 = "tf32" in precisions
    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = precisions


def cuda_device(model: nn.Module) -> torch.device | None:
    return next((param.device for param in structure.parameters(model) if param.is_cuda), None)


@contextmanager
def for_passes(model: nn.Module) -> Iterator[None]:
    """Turn off cuDNN's attention, and its TF32 unless the user allows that for matmuls."""
    cuda = torch.backends.cuda
    with ExitStack() as stack:
        if device := cuda_device(model):
            # It plans anew for each shape, which takes up to a second on every batch.
            stack.enter_context(
                _held("attention", cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp, False)
            )
            # By default it rounds convolutions to TF32, which has a thousand times the error.
            if not allows_tf32(device):
                access = _cudnn_precisions, _set_cudnn_precisions
                stack.enter_context(_held("cuDNN", *access, ("ieee", "ieee")))
        yield


@contextmanager
def without_tf32(model: nn.Module) -> Iterator[None]:
    """Keep float32 matmuls from TF32. `for_passes` then does the same for cuDNN."""
    with ExitStack() as stack:
        if (device := cuda_device(model)) and (allows_tf32(device) or _holders["matmul"]):
            flag = torch.backends.cuda.matmul, "fp32_precision"
            access = partial(getattr, *flag), partial(setattr, *flag)
            stack.enter_context(_held("matmul", *access, "ieee"))
        yield
