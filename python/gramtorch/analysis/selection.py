"""Chooses the documents that most help a set of queries."""

import math
from functools import partial
from typing import Unpack

import torch
from torch import Tensor, nn

from gramtorch.analysis.tracing import tracing_by_default
from gramtorch.data.documents import Docs
from gramtorch.job import results
from gramtorch.models import structure
from gramtorch.options import JobOptions, JobSettings
from gramtorch.passes import available

_CANDIDATES = 8  # for each document that is wanted


def select(
    model: nn.Module,
    docs: Docs,
    queries: Docs,
    k: int,
    *,
    lambda0: float | None = None,
    **options: Unpack[JobOptions],
) -> Tensor:
    """Return the indices of the k documents that most help the queries, the first choice first.

    Documents are ranked by their mean score over the queries. The options are those of `gram`.
    The score is "trace", unless there is a `precond`, `checkpoints` or an index with its own.

    Args:
        lambda0: discount documents that repeat those already chosen, with this ridge in multiples
            of their Gram's mean eigenvalue. A smaller one discounts more. The choice is then made
            among the 8k best, which take another pass and a Gram of their own.
    """
    settings = JobSettings.of("select", JobOptions, tracing_by_default(docs, options))
    if lambda0 is None:
        return results.extremes(model, docs, queries, k, [1], settings, pooled=True)[0].indices[0]
    if not 0 < lambda0 < math.inf:
        raise ValueError(f"lambda0: expected a positive number, got {lambda0}")
    items = results.reusable(docs, settings)
    results.check_count(k, len(items))
    count = min(_CANDIDATES * k, len(items))
    total = available.total_bytes(settings.memory, structure.device_of(model), 1)
    if (needed := 4 * count**2 + 8 * k * count) > total:
        raise MemoryError(
            f"memory: expected over {needed:,} bytes for the Gram of {count} candidates and its "
            f"factor, got {total:,}. Choose fewer, or leave lambda0 out."
        )
    settings = results.with_fixed_precond(model, items, settings)
    (scores,), (rows,) = results.extremes(model, items, queries, count, [1], settings, pooled=True)[
        0
    ]
    gram = results.on_part(model, items, rows.tolist(), settings, partial(results.square, model))
    return rows[greedy(gram, scores, k, lambda0)]


def greedy(gram: Tensor, scores: Tensor, k: int, lambda0: float) -> list[int]:
    """Add, k times, the document that most raises bᵀ (G + λ I)⁻¹ b over those chosen.

    That is how much of the queries' gradient a ridge regression on theirs explains. Each step
    extends a Cholesky factor, which takes the chosen documents' part out of the others' `scores`.
    """
    squares, residuals = gram.diagonal().cpu().double(), scores.cpu().double().clone()
    ridge = max(lambda0 * float(squares.mean()), 1e-300)
    left, factor, chosen = squares + ridge, squares.new_zeros(k, len(gram)), list[int]()
    for row in factor:
        gains = residuals / left.sqrt()
        gains[chosen] = -torch.inf
        chosen.append(best := int(gains.argmax()))
        row.copy_((gram[best].cpu() - factor[:, best] @ factor) / left[best].sqrt())
        residuals -= row * gains[best]
        left = (left - row.square()).clamp(min=ridge)
    return chosen
