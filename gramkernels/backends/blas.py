"""Matrix products on the fastest of our C++ kernel and torch's libraries."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gramkernels.backends.selection import cpu_layers_for
from gramkernels.checks import check_like
from gramkernels.memory import empty, small_caches

# torch sends float32 to MKL, which reaches 180 GFLOP/s on two Zen 5 cores where oneDNN reaches 400.
# With AVX2 alone, oneDNN is the slower of the two.
ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
)
#: The instruction sets on which the C++ kernel has been measured to beat torch's libraries.
OWN_ISAS = {"avx2"}
_TYPES = torch.float32, torch.bfloat16, torch.float16

Terms = Sequence[tuple[Tensor, Tensor]]


@functools.cache
def _onednn() -> Callable[..., Tensor]:
    """Return oneDNN's linear op, after a first call that fixes the size of its caches."""
    linear, ones = (
        torch.ops.mkldnn._linear_pointwise,
        torch.ones(2, 2, dtype=torch.float32, device="cpu"),
    )
    with small_caches():
        linear(ones, ones, None, "none", [], "")
    return linear


def own_kernel(x: Tensor, others: Iterable[Tensor | None]) -> Any:
    """Return the module with our own matmul if it is the fastest for these operands, or None."""
    kernels = cpu_layers_for(x) if x.dtype == torch.float32 and x.numel() else None
    if kernels is None or ONEDNN or kernels.isa() not in OWN_ISAS:
        return None
    given = (t for t in others if t is not None)
    plain = (type(t) is Tensor and t.is_cpu and t.dtype in _TYPES and t.numel() for t in given)
    return kernels if all(plain) else None


def own_products(
    kernels: Any, sums: Sequence[tuple[Terms, Tensor | None, Tensor | None]]
) -> list[Tensor]:
    """Return bias + add + the sum of left @ right, for each (terms, bias, add), in one launch."""
    calls = []
    for terms, bias, add in sums:
        shape = len(terms[0][0]), terms[0][1].shape[1]
        # The kernel reads addresses, so nothing else would notice a wrong shape.
        if not all((len(a), b.shape[1]) == shape and a.shape[1] == len(b) for a, b in terms):
            raise ValueError(
                f"expected matrices that multiply, got {[(a.shape, b.shape) for a, b in terms]}"
            )
        if bias is not None:
            bias = bias.expand(shape[1]).float().contiguous()
        if add is not None:
            check_like("add", add, shape, terms[0][0])
            if add.stride(1) != 1 or add.stride(0) < shape[1]:
                raise ValueError(f"add: expected contiguous rows, got the strides {add.stride()}")
            add = add if bias is None else add.add_(bias)
        calls.append(
            (empty(terms[0][0], shape) if add is None else add, bias, add is not None, terms)
        )
    kernels.matmuls(calls)
    return [call[0] for call in calls]


def product(
    x: Tensor, matrix: Tensor, bias: Tensor | None = None, add: Tensor | None = None
) -> Tensor:
    """Return x @ matrix.T + bias for a 2-D x, outside autograd. With `add`, add it there."""
    if kernels := own_kernel(x, (matrix, bias, add)):
        return own_products(kernels, [([(x, matrix.T)], bias, add)])[0]
    matrix = matrix if matrix.dtype is x.dtype else matrix.to(x.dtype)
    if ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() and matrix.numel():
        matrix = matrix if matrix.T.is_contiguous() else matrix.contiguous()
        y = _onednn()(
            x.contiguous(), matrix, bias if bias is None else bias.contiguous(), "none", [], ""
        )
        return y if add is None else add.add_(y)
    if add is None:
        return functional.linear(x, matrix, bias)
    return (add if bias is None else add.add_(bias)).addmm_(x, matrix.T)
