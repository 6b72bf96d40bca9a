"""The ridge path as a module."""

import torch
from torch import Tensor, nn

from gramkernels import Lambdas, Subsets, ridge_path, ridge_solve, subset_lists
from gramkernels.checks import check_float, check_non_negative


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

    def forward(self, gram: Tensor, subsets: Subsets, queries: Tensor | None = None) -> Tensor:
        """Score the N documents of `gram`, or with `queries`, an (N, Q) Gram, its Q columns."""
        if queries is None:
            scores = ridge_path(gram, subsets, self.lambda0)
        else:
            check_float("gram", gram, (len(gram), len(gram)))
            check_float("queries", queries, (len(gram), "Q"), gram.device)
            lists = subset_lists(subsets, len(gram))
            weights = (ridge_solve(gram[own][:, own][None], self.lambda0)[0] for own in lists)
            pairs = zip(weights, lists, strict=True)
            with torch.autocast(gram.device.type, enabled=False):
                scores = torch.stack([x @ queries[own].to(x.dtype) for x, own in pairs])
        return scores if self.lambda0.ndim else scores[:, 0]

    def extra_repr(self) -> str:
        return f"lambda0={self.lambda0.tolist()}"
