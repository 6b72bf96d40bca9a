"""The ridge path as a module."""

import torch
from torch import Tensor, nn

from gramkernels import Lambdas, Subsets, ridge_path
from gramkernels.checks import check_non_negative


class RidgePath(nn.Module):
    """Scores every document for training on each subset. Positive means that its loss falls.

    Args:
        lambda0: the ridge, in multiples of the mean eigenvalue of the subset's block. One number
            gives scores (K, N), and a list of L gives (K, L, N).
    """

    def __init__(self, lambda0: Lambdas = 40.0) -> None:
        super().__init__()
        # Not a buffer, which `.half()` on a parent module would round or overflow.
        self.lambda0 = torch.as_tensor(lambda0, dtype=torch.float64, device="cpu")
        check_non_negative("lambda0", self.lambda0)

    def forward(self, gram: Tensor, subsets: Subsets) -> Tensor:
        scores = ridge_path(gram, subsets, self.lambda0)
        return scores if self.lambda0.ndim else scores[:, 0]

    def extra_repr(self) -> str:
        return f"lambda0={self.lambda0.tolist()}"
