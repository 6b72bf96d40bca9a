"""Splits the product of a document's gradient with a direction over the positions that form it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gramtorch.data.batches import Batch
from gramtorch.data.documents import Document
from gramtorch.models import structure
from gramtorch.models.patching import hooks, in_this_thread
from gramtorch.passes.losses import Loss
from gramtorch.passes.tangents import Direction
from gramtorch.passes.watching import watch_output, weight_sides
from gramtorch.passes.whole import times
from gramtorch.shortcuts.interface import Setup


def by_position(loss: Loss, doc: Document, direction: Direction) -> Tensor:
    """Return a share of ⟨gradient, direction⟩ for each of the document's tokens.

    A linear layer's gradient is a sum over its input's rows. Where those are the tokens, each gets
    its own term. What is left of the product is spread evenly.
    """
    batch, first = Batch([doc], packed=False), next(iter(direction.values()))
    total = (first.left if loss.whole else first).new_zeros(())
    # The two texts of a reward model's pair take a pass each.
    spans = batch.pieces if batch.task == "reward" else batch.lengths
    scores, passes = total.new_zeros(batch.tokens), list[Tensor]()

    def add(layer: Any, target: Tensor, x: Tensor, dy: Tensor) -> None:
        x, dy = (side.to(total).reshape(-1, side.shape[-1]) for side in (x, dy))
        if loss.whole:
            terms = (times(direction[loss.whole.by_layer[layer]], x) * dy).sum(1)
            total.add_(terms.sum())
            target += terms if len(x) == len(target) else 0
        if loss.whole or len(x) != len(target):
            return
        if layer.weight in direction:
            left, right = weight_sides(layer, x, dy)
            target += (left @ direction[layer.weight][0] * right).sum(1)
        if layer.bias in direction:
            target += dy @ direction[layer.bias].flatten()

    def prepare(layer: Any, x: Tensor) -> Callable[[Tensor], None]:
        return partial(add, layer, passes[-1] if passes else scores, x)

    def watch(layer: Any, args: Any, output: Any) -> None:
        watch_output(output, prepare(layer, args[0].detach()))

    def start(*_: Any) -> None:
        passes.append(scores.split(spans)[min(len(passes), len(spans) - 1)])

    modules: list[Any] = list(loss.model.modules())
    linear = (m for m in modules if structure.is_stock_linear(m.__class__))
    watched = {m: watch for m in linear if any(p in direction for p in m.parameters())}
    starting = loss.model.register_forward_pre_hook(in_this_thread(start, lambda *_: None))
    with starting, loss.whole.watching(prepare), hooks(watched):
        value = loss(Setup(batch), own=True).sum()
    with torch.autocast(loss.device.type, enabled=False):
        if loss.whole:
            (value * loss.scale).backward()
        else:
            grads = torch.autograd.grad(value * loss.scale, [*direction], materialize_grads=True)
            for gradient, own in zip(grads, direction.values(), strict=True):
                total += gradient.to_dense().to(total).flatten() @ own.flatten()
    return ((scores + (total - scores.sum()) / len(scores)) / loss.scale).to(loss.device)
