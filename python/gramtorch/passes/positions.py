"""Splits the product of a document's gradient with a direction over the positions that form it."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gramtorch.data.batches import Batch
from gramtorch.data.documents import Document
from gramtorch.models import structure
from gramtorch.passes.losses import Loss
from gramtorch.passes.watching import watch_output, weight_sides


def by_position(loss: Loss, doc: Document, direction: Mapping[Tensor, Tensor]) -> Tensor:
    """Return a share of ⟨gradient, direction⟩ for each of the document's tokens.

    A linear layer's gradient is a sum over its input's rows. Where those are the tokens, each gets
    its own term. What is left of the product is spread evenly.
    """
    batch, like = Batch([doc], packed=False), next(iter(direction.values()))
    # The two texts of a reward model's pair take a pass each.
    spans = batch.pieces if batch.task == "reward" else batch.lengths
    scores, passes = like.new_zeros(batch.tokens), list[Tensor]()

    def add(layer: Any, target: Tensor, x: Tensor, dy: Tensor) -> None:
        left, right = (side.to(like) for side in weight_sides(layer, x, dy))
        if len(left) == len(target) and layer.weight in direction:
            target += (left @ direction[layer.weight][0] * right).sum(1)
        if len(left) == len(target) and layer.bias in direction:
            target += dy.to(like).reshape(len(target), -1) @ direction[layer.bias].flatten()

    def watch(layer: Any, args: Any, output: Any) -> None:
        target = passes[-1] if passes else scores
        watch_output(output, partial(add, layer, target, args[0].detach()))

    def start(*_: Any) -> None:
        passes.append(scores.split(spans)[min(len(passes), len(spans) - 1)])

    with ExitStack() as stack:
        stack.enter_context(loss.model.register_forward_pre_hook(start))
        layer: Any
        for layer in loss.model.modules():
            if structure.is_stock_linear(layer.__class__) and any(
                p in direction for p in layer.parameters()
            ):
                stack.enter_context(layer.register_forward_hook(watch))
        value = loss(batch, {}, own=True).sum()
    with torch.autocast(loss.device.type, enabled=False):
        grads = torch.autograd.grad(value * loss.scale, [*direction], materialize_grads=True)
        pairs = zip(grads, direction.values(), strict=True)
        total = torch.stack([g.to_dense().to(like).flatten() @ d.flatten() for g, d in pairs]).sum()
    return ((scores + (total - scores.sum()) / len(scores)) / loss.scale).to(loss.device)
