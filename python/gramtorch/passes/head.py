"""Shortcut: the gradient of the cross-entropy at the head's input, with no logits kept."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from gramkernels.layers import LogitTransform, compute_dtype, linear_cross_entropy, linear_margin
from gramtorch.models.patching import has_hooks
from gramtorch.models.structure import transformer_of
from gramtorch.passes.linear import LinearTap, is_plain_linear

# The first marker shows a scale, the last a cap, and the others that these explain all.
_MARKERS = [2.0**-20, *(sign * 4.0**i for i in range(6) for sign in (-1, 1)), 2.0**20]


class HeadError(Exception):
    """The model does more to its logits than scale and cap them."""


def find_head(model: nn.Module) -> LinearTap | None:
    """Return a tap on the output layer, if that is a frozen linear one."""
    transformer = transformer_of(model)
    head = transformer and transformer.get_output_embeddings()
    if head is None or not is_plain_linear(head) or has_hooks(head):
        return None
    tap = LinearTap(head)
    return None if tap.params else tap


def losses(
    head: LinearTap, hidden: Tensor, targets: Tensor, transform: LogitTransform, margins: bool
) -> Tensor:
    """Return the cross-entropy, or the margin loss, of each row of the head's input."""
    dtype, loss = (
        compute_dtype(head.layer.weight),
        linear_margin if margins else linear_cross_entropy,
    )
    hidden, tangent = forward_ad.unpack_dual(hidden.to(dtype))
    rest = head.weight(dtype), head.bias(dtype), targets, transform
    with torch.autocast(hidden.device.type, enabled=False):
        if tangent is None:
            return loss(hidden, *rest)
        with torch.enable_grad():  # Each loss depends on its own row alone.
            values = loss(hidden := hidden.detach().requires_grad_(), *rest)
            (gradient,) = torch.autograd.grad(values.sum(), hidden)
        return forward_ad.make_dual(values.detach(), (gradient.to(values) * tangent).sum(1))


class Intercept:
    """Stands in for the head's forward. It keeps the input, and returns marker logits.

    What the model makes of the markers shows how it scales and caps its logits. They lie on the
    CPU, so that reading them does not wait for the device.
    """

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []

    def __call__(self, hidden: Tensor) -> Tensor:
        self.inputs.append(hidden)
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        return torch.tensor(_MARKERS, dtype=dtype, device="cpu").repeat(*hidden.shape[:-1], 1)

    def transform(self, logits: Tensor) -> LogitTransform:
        if len(self.inputs) != 1 or logits.shape != (*self.inputs[0].shape[:-1], len(_MARKERS)):
            raise HeadError
        if logits.requires_grad:
            raise HeadError
        rows = logits.cpu().flatten(0, -2)
        markers, first = torch.tensor(_MARKERS, dtype=torch.float64, device="cpu"), rows[0].double()
        scale, top = float(first[0]) / _MARKERS[0], float(first[-1])
        transform = LogitTransform(scale, top if top < 0.5 * scale * _MARKERS[-1] else None)
        fits = torch.allclose(first, transform(markers), rtol=1e-6, atol=0)
        if not (fits and scale > 0 and torch.allclose(rows, rows[:1], rtol=1e-6, atol=0)):
            raise HeadError
        return transform
