"""Checks on real batches that each row of gradients belongs to its own document.

A `loss_fn` or its model may sort, group or mask a batch in ways that a probe does not bring out.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from gramkernels.memory import to_device
from gramtorch.models.patching import hooks

# Steps of a graph that can move rows about. Python code can too, by picking rows or slices of them.
_MOVING = re.compile("Index|Gather|Sort|Scatter|MaskedSelect|Take|Put|Topk|Unbind|Pack|Flip|Roll")


def moves_rows(losses: Tensor) -> bool:
    """Return whether the autograd graph of these losses indexes, sorts or masks."""
    seen, waiting = set(), [losses.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            name = node.name()
            picks = name == "SelectBackward0" or (name == "SliceBackward0" and node._saved_start)
            if _MOVING.search(name) or (picks and node._saved_dim == 0):
                return True
            waiting.extend(following for following, _ in node.next_functions)
    return False


def distinct_weights(losses: Tensor) -> Tensor:
    """Return a different weight for each loss, in a seeded order. One of them is zero.

    Under these, each document's gradient must grow by its own weight. That shows any two rows that
    have changed places, and the zero shows a leak of any size.
    """
    count = len(losses)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(count), device="cpu")
    weights = torch.where(order > 0, 2 ** (-min(8 / count, 1) * (order - 1.0)), 0)
    return to_device(weights, losses.device, losses.dtype)


def scaled_alike(squares: Tensor, weighted: Tensor, weights: Tensor, *, narrow: bool) -> bool:
    """Return whether each `weighted` squared norm is its weight² times the plain one.

    A `narrow` model computes in 16 bits, and gets a wider tolerance.
    """
    expected = squares * weights.to(squares).square()
    slack = (0.1 if narrow else 2e-3) * expected + 1e-12 * expected.max()
    return bool(((weighted - expected).abs() <= slack).all())


@contextmanager
def watching_outputs(model: nn.Module, count: int) -> Iterator[list[int]]:
    """Yields, for each output of the model with `count` rows, how many of them got a gradient."""
    reached: list[int] = []

    def note(grad: Tensor | None) -> None:
        if grad is not None:
            reached.append(int(grad.reshape(count, -1).ne(0).any(1).sum()))

    def watch(module: nn.Module, args: Any, output: Any) -> None:
        for tensor in pytree.tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad and tensor.shape[:1] == (count,):
                tensor.register_hook(note)

    with hooks({model: watch}):
        yield reached
