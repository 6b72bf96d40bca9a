"""dattri-llm's inner product."""

from typing import Any

import dattri_llm
from dattri_llm.gradient import ops
from torch import Tensor

import gramkernels
from gramtorch.adapters import outer_products, products


class InnerProduct(dattri_llm.BaseInnerProductAttributor):  # type: ignore[misc]
    """List it after an attributor among a class's bases. Only nn.Linear layers come here."""

    def inner_product(self, train_rep: Any, test_rep: Any, *, dense_cache: Any = None) -> Tensor:
        shared = [name for name in train_rep.data if name in test_rep.data]
        ours = _fitting(train_rep) & _fitting(test_rep)
        if not ours:
            return super().inner_product(train_rep, test_rep, dense_cache=dense_cache)
        total: Any = sum(_product(train_rep, test_rep, name) for name in shared if name in ours)
        if rest := [name for name in shared if name not in ours]:
            sides = train_rep.select_layers(rest), test_rep.select_layers(rest)
            total = total + super().inner_product(*sides, dense_cache=dense_cache).to(total)
        return total


class TracInAttributor(dattri_llm.TracInAttributor, InnerProduct):  # type: ignore[misc]
    """Takes the place of `dattri_llm.TracInAttributor`."""


def _fitting(rep: Any) -> set[str]:
    """The linear layers, less those that were called on one row for the whole batch."""
    size = rep.batch_size  # It walks all the layers.
    return {
        name
        for name, data in rep.data.items()
        if rep.layer_types[name].endswith("nn.Linear")
        and len(data if isinstance(data, Tensor) else data.as_batch_first().activation) == size
    }


def _product(train: Any, test: Any, name: str) -> Tensor:
    sides = [rep.data[name] for rep in (train, test)]
    sides = [
        s if isinstance(s, Tensor) else ops.preprocess_factorized(s, train.layer_types[name])
        for s in sides
    ]
    if any(isinstance(side, Tensor) for side in sides):
        return products(*(s if isinstance(s, Tensor) else outer_products(*s) for s in sides))
    dtype = sides[0][1].dtype
    x, dy, x2, dy2 = (t.reshape(len(t), -1, t.shape[-1]).to(dtype) for side in sides for t in side)
    return gramkernels.linear_gram(x, dy, other=(x2, dy2, None))
