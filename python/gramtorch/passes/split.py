"""The general tap, which calls a module once per document on its own copy of the parameters.

The copies share the parameters' storage, and the batch's one backward pass leaves each
document's gradient on its copy. So any module is exact, and the rest of the model stays batched.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from gramtorch.models.patching import own_forward, replaced
from gramtorch.passes.collector import Collector


class SplitTap:
    def __init__(self, module: nn.Module) -> None:
        self.module, self._forward = module, own_forward(module)
        self.params = [param for param in module.parameters() if param.requires_grad]
        self._slots = [
            (owner._parameters, name, param)
            for owner in module.modules()
            for name, param in owner._parameters.items()
            if param is not None and param.requires_grad
        ]
        # The documents' axis in each argument and result is learnt on the probe batch, which is
        # checked. In a later batch another axis might have the same size by chance.
        self._axes: dict[Hashable, int | None] = {}

    def __call__(self, collector: Collector, *args: Any, **kwargs: Any) -> Any:
        if len(collector.batch) > 1:
            if (result := self._by_document(collector, args, kwargs)) is not None:
                return result
            collector.ambiguous.add(self.module)
        return self._forward(*args, **kwargs)

    def _by_document(self, collector: Collector, args: Any, kwargs: Any) -> Any:
        batch = collector.batch
        values, structure = pytree.tree_flatten((args, kwargs))
        pieces: dict[int, Any] = {}
        for i, value in enumerate(values):
            if isinstance(value, Tensor):
                axis = self._axes.setdefault((i, value.ndim), batch.axis(value.shape))
                if axis is not None:
                    if (sizes := batch.sizes(value.shape, axis)) is None:
                        return None
                    pieces[i] = value.split(sizes, axis)
        if not pieces:
            return None

        results = []
        for doc in range(len(batch)):
            own = [pieces[i][doc] if i in pieces else value for i, value in enumerate(values)]
            args, kwargs = pytree.tree_unflatten(own, structure)
            copies = {param: _copy(collector, param, doc) for param in self.params}
            with replaced((slots, name, copies[param]) for slots, name, param in self._slots):
                result, shape = pytree.tree_flatten(self._forward(*args, **kwargs))
            results.append(result)

        joined = []
        for i, parts in enumerate(zip(*results, strict=True)):
            if not isinstance(parts[0], Tensor):
                joined.append(parts[0])
                continue
            axis = self._result_axis(collector, i, parts)
            if axis is None:
                return None
            joined.append(torch.cat(parts, axis))
        return pytree.tree_unflatten(joined, shape)

    def _result_axis(self, collector: Collector, i: int, parts: tuple[Tensor, ...]) -> int | None:
        batch = collector.batch
        fitting = []
        for axis in range(parts[0].ndim):
            sizes = [part.shape[axis] for part in parts]
            if batch.sizes([sum(sizes)] * (axis + 1), axis) == sizes:
                fitting.append(axis)
        known = self._axes.setdefault(("result", i, parts[0].ndim), next(iter(fitting), None))
        return known if known in fitting else None


def _copy(collector: Collector, param: Tensor, doc: int) -> Tensor:
    copy = nn.Parameter(param.detach())
    copy.register_post_accumulate_grad_hook(partial(_hand_over, collector, param, doc))
    return copy


def _hand_over(collector: Collector, param: Tensor, doc: int, copy: Tensor) -> None:
    if copy.grad is not None:
        collector.add_one(param, doc, copy.grad)
        copy.grad = None
