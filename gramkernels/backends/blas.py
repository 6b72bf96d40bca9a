"""Matrix products on the faster of torch's libraries. Every back end uses them."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from gramkernels.memory import small_caches

# torch sends float32 to MKL, which reaches 180 GFLOP/s on two Zen 5 cores where oneDNN reaches 400.
# With AVX2 alone MKL wins: the job takes 8% to 30% less time on it, on Zen 3.
ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
)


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


def product(
    x: Tensor, matrix: Tensor, bias: Tensor | None = None, add: Tensor | None = None
) -> Tensor:
    """Return x @ matrix.T + bias for a 2-D x, outside autograd. With `add`, add it there."""
    if ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() and matrix.numel():
        matrix = matrix if matrix.T.is_contiguous() else matrix.contiguous()
        y = _onednn()(x.contiguous(), matrix, bias, "none", [], "")
        return y if add is None else add.add_(y)
    if add is None:
        return functional.linear(x, matrix, bias)
    return (add if bias is None else add.add_(bias)).addmm_(x, matrix.T)
