"""Shortcut: the model's matrix products on the faster of torch's CPU back ends."""

import torch
from torch import Tensor
from torch.nn import functional

# torch sends float32 to MKL, which reaches 180 GFLOP/s on two Zen 5 cores where oneDNN reaches 400.
# With AVX2 alone MKL wins: the job takes 8% to 30% less time on it, on Zen 3.
ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias for a 2-D x, outside autograd. `weight` may be a transposed view."""
    if not (ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() and weight.numel()):
        return functional.linear(x, weight, bias)
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The type in which a linear layer with this weight multiplies, given the caller's autocast."""
    device = weight.device.type
    if weight.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return weight.dtype
