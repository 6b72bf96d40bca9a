"""The losses of preference pairs, under the names of DPOTrainer's `loss_type`."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import logsigmoid


class Pair(NamedTuple):
    """Each is (pairs,). A gain is a text's log probability less that under the reference."""

    beta: Tensor
    chosen: Tensor
    rejected: Tensor
    gap_per_token: Tensor  # the difference of the two gains, each over its text's length

    @property
    def log_odds(self) -> Tensor:
        """Those with which the chosen text wins."""
        return self.beta * (self.chosen - self.rejected)


def _nca(pair: Pair) -> Tensor:
    chosen, rejected = pair.beta * pair.chosen, pair.beta * pair.rejected
    return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2


LOSSES: dict[str, Callable[[Pair], Tensor]] = {
    "sigmoid": lambda p: -logsigmoid(p.log_odds),
    "hinge": lambda p: (1 - p.log_odds).relu(),
    "ipo": lambda p: (p.gap_per_token - 0.5 / p.beta).square(),
    "sigmoid_norm": lambda p: -logsigmoid(p.beta * p.gap_per_token),
    "nca_pair": _nca,
    "sppo_hard": lambda p: (
        (p.chosen - 0.5 / p.beta).square() + (p.rejected + 0.5 / p.beta).square()
    ),
    "apo_zero": lambda p: (-p.beta * p.chosen).sigmoid() + (p.beta * p.rejected).sigmoid(),
    "apo_down": lambda p: (p.beta * p.chosen).sigmoid() + (-p.log_odds).sigmoid(),
}
