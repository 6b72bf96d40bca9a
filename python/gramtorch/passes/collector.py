"""Receives what the taps see during one backward pass: by document, or as a sum for training."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from gramkernels import LinearSignals
from gramkernels.layers import linear
from gramtorch.passes.gradients import Block, Factors, Gradients, Schema
from gramtorch.passes.grouping import FeatureWriter
from gramtorch.shortcuts.interface import Setup


class Receiver:
    """Adds the gradients of linear layers to their `.grad`, as autograd would."""

    #: Puts a tap in the graph when its input needs no gradient.
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    #: The factors a of adapters whose b is zero. They have no gradient, and add nothing.
    idle: Collection[Tensor] = frozenset()

    def forget(self) -> None:
        """Drop what has been received, because its pass will run again."""

    def bounds(self, module: nn.Module, shape: Sequence[int]) -> list[int] | None:
        """Return the runs of rows to sum over, for an input of `shape` without its last axis."""
        return [0, math.prod(shape)]

    def add_factors(self, param: Tensor, left: Tensor, right: Tensor, bounds: list[int]) -> None:
        dtype = torch.promote_types(left.dtype, right.dtype)
        left, right = left.to(dtype), right.to(dtype)
        large = min(left.shape[1], right.shape[1]) > 64
        product = linear(left.T, right.T) if large else left.T @ right
        gradient = product.to(param.dtype).view(param.shape)
        param.grad = gradient if param.grad is None else param.grad.add_(gradient)


class Collector(Receiver):
    """Receives the signals of one batch, and makes its per-document `Gradients`."""

    def __init__(self, schema: Schema, setup: Setup, dense: Tensor) -> None:
        self.schema, self.batch, self._rows, self._dense = schema, setup.batch, setup.rows, dense
        self.idle, self._bounds = schema.idle, cache(setup.batch.bounds)
        #: Modules whose signals could not be told apart by document, and parameters that got a
        #: gradient past their tap. With either, a batch of several documents is void.
        self.ambiguous: set[nn.Module] = set()
        self.bypassed: set[Tensor] = set()
        #: If it is set, it gets one layer's signals for each shape and type.
        self.samples: dict[object, tuple[Block, Factors]] | None = None
        self._writer, self._device = FeatureWriter(dense), dense.device
        self._written: set[Block] = set()
        self._uses: dict[Block, list[Factors]] = defaultdict(list)

    def forget(self) -> None:
        self._written.clear()

    def bounds(self, module: nn.Module, shape: Sequence[int]) -> list[int] | None:
        bounds = self._rows.get(module) or self._bounds(tuple(shape))
        if bounds is None:
            self.ambiguous.add(module)
        return bounds

    def add_factors(self, param: Tensor, left: Tensor, right: Tensor, bounds: list[int]) -> None:
        """Add left.T @ right over each document's rows. The uses of a shared weight add up."""
        if self.idle and param in self.idle:
            return
        block, device = self.schema.blocks[param], self._device
        if left.device != device or right.device != device:
            left, right = left.to(device), right.to(device)
        if self.samples is not None:
            kind = left.shape[1], right.shape[1], left.dtype, right.dtype
            self.samples[kind] = block, Factors(left, right, bounds)
        if block.columns is None:
            self._uses[block].append(Factors(left, right, bounds))
        elif block in self._written:
            self._zeroed(block).add_(Factors(left, right, bounds).formed())
        else:
            self._written.add(block)
            signals = LinearSignals(right, left, None, block.flipped)
            self._writer.add(signals, bounds, block.columns.start)

    def add_one(self, param: Tensor, doc: int, gradient: Tensor) -> None:
        """Add a gradient from autograd for one document."""
        if param in self.idle:
            return
        block = self.schema.blocks[param]
        gradient = gradient.to_dense().to(self._dense.device).reshape(block.shape)
        if block.columns is None:
            eye = torch.eye(min(block.shape), dtype=gradient.dtype, device=gradient.device)
            left, right = (gradient.T, eye) if block.flipped else (eye, gradient)
            bounds = [len(eye) * (i > doc) for i in range(len(self.batch) + 1)]
            self._uses[block].append(Factors(left, right, bounds))
        else:
            self._zeroed(block)[doc] += gradient

    def finish(self) -> Gradients:
        self._writer.flush()
        factored = {}
        for block in self.schema:
            if (extra := block.param.grad) is not None:
                block.param.grad = None
                if len(self.batch) == 1:
                    self.add_one(block.param, 0, extra)
                else:
                    self.bypassed.add(block.param)
            if block.columns is not None:
                if block not in self._written:
                    self._zeroed(block)
            elif uses := self._uses.pop(block, None):
                factored[block] = Factors.total(uses)
            elif block.param not in self.idle:
                factored[block] = Factors.zeros(block, self._dense)
        return Gradients(self.schema, self.batch.docs, self._dense, factored)

    def _zeroed(self, block: Block) -> Tensor:
        self._writer.flush()
        view = block.view(self._dense)
        if block not in self._written:
            self._written.add(block)
            view.zero_()
        return view
