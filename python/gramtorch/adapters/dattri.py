"""dattri's TracIn, exact and inside a memory budget."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypedDict, Unpack

import torch
from dattri.algorithm.base import BaseAttributor
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, RandomSampler

from gramtorch.job import api
from gramtorch.models import structure
from gramtorch.options import JobSettings
from gramtorch.passes.options import Progress
from gramtorch.preconditioners import PrecondSource


class Options(TypedDict, total=False):
    """The options of `gramtorch.gram` that dattri's task and arguments leave open."""

    precond: PrecondSource
    memory: int | str | None
    precision: Literal["float32"] | None
    progress: Progress | None
    distributed: bool
    timeout: float
    store: str | os.PathLike[str] | None
    storage: Literal["bfloat16"] | None
    project: int | None
    seed: int


class TracInAttributor(BaseAttributor):  # type: ignore[misc]
    """Takes the place of dattri's, with no projection.

    The task's functions take one example, so they run one at a time. `loss_fn(model, batch)`, which
    gives one loss an example for a batch of the loaders, replaces both and runs whole batches.
    The other `options` are those of `gramtorch.gram`.
    """

    def __init__(
        self,
        task: Any,
        weight_list: Sequence[float] | Tensor,
        normalized_grad: bool,
        *,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if len(weight_list) != (count := len(task.get_checkpoints())):
            raise ValueError(
                f"weight_list: expected {count}, one a checkpoint, got {len(weight_list)}"
            )
        self.task, self.weight_list, self._loss_fn = task, weight_list, loss_fn
        JobSettings.of("TracInAttributor", Options, options)
        self._cosine, self._options = normalized_grad, options

    def cache(self, full_train_dataloader: Any = None) -> None:
        """TracIn has nothing to prepare."""

    def attribute(
        self, train_dataloader: DataLoader[Any], test_dataloader: DataLoader[Any]
    ) -> Tensor:
        """Return [train, test] scores. Positive: training on the one lowers the other's loss."""
        task, layouts = self.task, dict[int, Any]()

        def examples(loader: DataLoader[Any], side: int) -> Iterator[dict[str, Tensor]]:
            if isinstance(loader.sampler, RandomSampler):
                raise ValueError("expected loaders that keep their order, got a shuffled one")
            for batch in loader:
                leaves, layouts[side] = pytree.tree_flatten(batch)
                # Names that differ by side also keep the two sides out of one batch.
                yield from (
                    {f"{side} {i}": v for i, v in enumerate(row)}
                    for row in zip(*leaves, strict=True)
                )

        def loss(model: Any, fields: dict[str, Tensor]) -> Tensor:
            side = int(next(iter(fields))[0])
            if self._loss_fn:
                return self._loss_fn(
                    model, pytree.tree_unflatten([*fields.values()], layouts[side])
                )
            example = pytree.tree_unflatten([value[0] for value in fields.values()], layouts[side])
            function = task.original_target_func if side else task.original_loss_func
            return function(structure.trainable(model), example).reshape(1)

        loss.unbatched = self._loss_fn is None  # type: ignore[attr-defined]
        docs, queries = list(examples(train_dataloader, 0)), list(examples(test_dataloader, 1))
        scores = torch.zeros(len(docs), len(queries), device="cpu")
        for index, weight in enumerate(self.weight_list):
            task.get_param(ckpt_idx=index)  # This loads the checkpoint.
            gram = api.gram(
                task.get_model(), docs, queries, loss_fn=loss, cosine=self._cosine, **self._options
            )
            scores += float(weight) * gram.cpu()
        return scores
