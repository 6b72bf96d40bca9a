"""bergson's scorer."""

from typing import Any

import bergson
from bergson.gradients import OuterProductGradients
from torch import Tensor

from gramtorch.adapters import outer_products, products


class Scorer(bergson.Scorer):  # type: ignore[misc]
    """Takes the place of `bergson.Scorer`. Scores by token, and biases, go bergson's own way."""

    def _add_module(
        self, name: str, g: Any, scores: Tensor | None, sq_norm: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        g = g.to(self.device, self.dtype)
        if isinstance(g, OuterProductGradients):
            if not g.per_example or g.bias is not None:
                return super()._add_module(name, g, scores, sq_norm)
            divisor, g = g.divisor, outer_products(g.a, g.g)
            if divisor is not None:
                g /= divisor.flatten()
        part = products(g, self.query_grads_t[name].T).float()
        if self.unit_normalize:
            own = g.float().square().sum(1)
            sq_norm = own if sq_norm is None else sq_norm.add_(own)
        return part if scores is None else scores.add_(part), sq_norm
