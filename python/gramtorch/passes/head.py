"""Shortcut: the gradient of the cross-entropy at the head's input, with no logits kept."""

from typing import Any

import torch
from torch import Tensor, nn

from gramtorch.models.patching import has_hooks
from gramtorch.models.structure import transformer_of
from gramtorch.passes.linear import LinearTap, is_plain_linear
from gramtorch.passes.matmul import compute_dtype, linear

# Logits formed at once: an L2-sized slice for each core on a CPU, enough to fill a GPU.
_LOGITS = {"cpu": 1 << 20}
_GPU_LOGITS = 1 << 27


def find_head(model: nn.Module) -> LinearTap | None:
    """The output layer, if it is a frozen linear one."""
    transformer = transformer_of(model)
    head = transformer and transformer.get_output_embeddings()
    if head is None or not is_plain_linear(head) or has_hooks(head):
        return None
    tap = LinearTap(head)
    return None if tap.params else tap


class Intercept:
    """Stands in for the head's forward. It keeps the input, and returns marker logits.

    The markers span a wide range. If they come out of the model unchanged, then it neither scales
    nor caps its logits.
    """

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []

    def __call__(self, hidden: Tensor) -> Tensor:
        self.inputs.append(hidden)
        self._markers = torch.linspace(-256, 256, 9, dtype=hidden.dtype, device=hidden.device)
        return self._markers.repeat(*hidden.shape[:-1], 1)

    def saw_plain_head(self, logits: Tensor) -> bool:
        return (
            len(self.inputs) == 1
            and logits.shape == (*self.inputs[0].shape[:-1], len(self._markers))
            and bool((logits == self._markers).all())
        )


class CrossEntropy(torch.autograd.Function):
    """Each row's loss for logits = hidden @ W.T + bias, from one pass over slices of W.

    The slices feed a running softmax. The target is left out of it, so that no digits cancel when
    its probability is near 1.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: LinearTap, targets: Tensor) -> Tensor:
        dtype = compute_dtype(head.layer.weight)
        wide = torch.promote_types(dtype, torch.float32)
        weight, bias, rows = head.weight(dtype), head.bias(dtype), hidden.to(dtype)
        chosen = weight[targets].to(wide)
        target_logits = (rows * chosen).sum(1, keepdim=True)
        if bias is not None:
            target_logits += bias[targets, None]

        top, others, pull = target_logits, torch.zeros_like(target_logits), torch.zeros_like(chosen)
        budget = _LOGITS.get(hidden.device.type, _GPU_LOGITS)
        step = max(budget // len(rows) // 256, 4) * 256
        for start in range(0, len(weight), step):
            part = weight[start : start + step]
            logits = linear(rows, part, None if bias is None else bias[start : start + step]).to(
                wide
            )
            places = targets[:, None] - start
            inside = places.clamp(0, len(part) - 1)
            logits.scatter_add_(1, inside, torch.where(places == inside, -torch.inf, 0).to(wide))
            top, before = torch.maximum(top, logits.amax(1, keepdim=True)), top
            shrink = (before - top).exp()
            logits.sub_(top).exp_()
            others = others * shrink + logits.sum(1, keepdim=True)
            if ctx.needs_input_grad[0]:
                pull.mul_(shrink).add_(linear(logits.to(dtype), part.T))

        total = others + (target_logits - top).exp()
        ctx.save_for_backward((pull - others * chosen) / total)
        return (total.log() + top - target_logits)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * grad[:, None], None, None
