"""kronfluence's linear layer."""

from typing import Any

import kronfluence
from kronfluence.module import linear
from torch import Tensor, nn

from gramtorch.adapters import outer_products, products


class TrackedLinear(linear.TrackedLinear):  # type: ignore[misc]
    """Scores by token, and low-rank queries, go kronfluence's own way."""

    def compute_per_sample_gradient(
        self, input_activation: Tensor, output_gradient: Tensor
    ) -> Tensor:
        if self.per_sample_gradient_process_fnc is not None:
            return super().compute_per_sample_gradient(input_activation, output_gradient)
        gradients = outer_products(
            self._flatten_input_activation(input_activation), output_gradient
        )
        return gradients.unflatten(1, (self.out_features, -1)).to(output_gradient.dtype)

    def compute_pairwise_score(
        self, preconditioned_gradient: Any, input_activation: Tensor, output_gradient: Tensor
    ) -> Tensor:
        queries, x, dy = preconditioned_gradient, input_activation, output_gradient
        if isinstance(queries, list) or self.score_args.compute_per_token_scores:
            return super().compute_pairwise_score(queries, x, dy)
        return products(queries, outer_products(self._flatten_input_activation(x), dy)).to(dy.dtype)


def prepare_model(model: nn.Module, task: Any) -> nn.Module:
    """Takes the place of `kronfluence.prepare_model`. Other models stay as they are."""
    model = kronfluence.prepare_model(model, task)
    for module in model.modules():
        if type(module) is linear.TrackedLinear:
            module.__class__ = TrackedLinear
    return model
