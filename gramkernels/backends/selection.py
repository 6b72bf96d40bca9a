"""Which back end runs an op."""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor

from gramkernels.backends.interface import Kernels, LayerKernels, RowKernels

# name: (its module, what that module needs)
_BACKENDS = {
    "cpu": ("gramkernels.backends.cpu", "gramkernels._C"),
    "triton": ("gramkernels.backends.gpu.backend", "triton"),
}
_DEFAULTS = {"cpu": "cpu", "cuda": "triton"}
_chosen: ContextVar[str | None] = ContextVar("gramkernels_backend", default=None)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on "cpu" (C++), "triton" or "reference" (plain torch).

    float64 input always takes the reference.
    """
    if name != "reference":
        if name not in _BACKENDS:
            raise ValueError(f"backend: expected 'cpu', 'triton' or 'reference', got {name!r}")
        if problem := missing(name):
            raise RuntimeError(problem)
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def backend_for(tensor: Tensor) -> str:
    """Return the name of the back end that would run an op on `tensor`."""
    if tensor.dtype is torch.float64:
        return "reference"
    device = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type
    name = _chosen.get()
    default = _DEFAULTS.get(device, "reference")
    if name is None:
        if default != "reference" and (problem := missing(default)):
            warnings.warn(f"{problem} The slower reference runs instead.", stacklevel=2)
            return "reference"
        return default
    if name in ("reference", default):
        return name
    if name == "triton" and device == "cpu" and _load(name).INTERPRETED:  # type: ignore[attr-defined]
        return name
    expected = "the CPU" if name == "cpu" else "a GPU (or on the CPU with TRITON_INTERPRET=1)"
    raise ValueError(f"backend {name!r}: expected tensors on {expected}, got {tensor.device}")


def kernels_for(tensor: Tensor) -> Kernels | None:
    """The kernels for `tensor`, or None where the reference runs."""
    name = backend_for(tensor)
    return None if name == "reference" else _load(name)


def layer_kernels_for(tensor: Tensor) -> LayerKernels | None:
    """The fused layers' kernels for `tensor`, or None where its back end has none."""
    return cast(LayerKernels, _load("triton")) if backend_for(tensor) == "triton" else None


def row_kernels_for(tensor: Tensor) -> RowKernels | None:
    """Return the kernels of the elementwise layers for `tensor`, or None for the reference."""
    return cpu_layers_for(tensor) or layer_kernels_for(tensor)


def cpu_layers_for(tensor: Tensor) -> Any:
    """Return the module `cpu.layers` if the C++ back end takes `tensor`, and otherwise None."""
    plain = type(tensor) is Tensor and backend_for(tensor) == "cpu"
    return _imported("gramkernels.backends.cpu.layers") if plain else None


def backend_status(name: str) -> tuple[bool, str]:
    """Return whether the back end "cpu" or "triton" can run here, and on what or why not."""
    if name not in _BACKENDS:
        raise ValueError(f"backend: expected 'cpu' or 'triton', got {name!r}")
    if problem := missing(name):
        return False, problem
    if name == "cpu":
        return True, f"with {cast(Any, _load(name)).isa} on {torch.get_num_threads()} threads"
    if not torch.cuda.is_available():
        return False, "torch sees no GPU."
    return True, f"on {torch.cuda.get_device_name()}"


_imported = functools.cache(importlib.import_module)


def _load(name: str) -> Kernels:
    return cast(Kernels, _imported(_BACKENDS[name][0]))


@functools.cache
def missing(name: str) -> str | None:
    needs = _BACKENDS[name][1]
    if importlib.util.find_spec(needs):
        try:
            _imported(needs)
        except ImportError as error:  # The extension needs the OpenMP runtime that torch brings.
            return f"The {name!r} back end does not load: {error}."
        return None
    remedy = (
        "Install again with a C++17 compiler on the path" if name == "cpu" else "Install Triton"
    )
    return f"The {name!r} back end needs {needs}, which is not installed. {remedy}."
