"""The tracing score's preconditioner, which whitens x and dy by their covariances over tokens.

Each side gets W with W Wᵀ ∝ (C + λ I)⁻¹, where λ is the mean eigenvalue of its covariance C. With
fewer tokens than columns, it is the mean of those that can be above zero. The scale gives every
layer an equal part: whitened, x has a mean square of 1 and dy a total one of 1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import gramkernels
from gramkernels import Root
from gramtorch.data.documents import Document
from gramtorch.passes.budget import Needs
from gramtorch.passes.gradients import Gradients, Schema
from gramtorch.preconditioners.sample import Sample, Sums, add_term
from gramtorch.preparation.engine import Engine

# On the tuning tasks, 2,048 tokens did as well as the whole corpus at a width of 768.
_TOKENS, _TOKENS_PER_WIDTH, _FEWEST_DOCS = 4096, 4, 8


def sampled(docs: Sequence[Document], schema: Schema) -> list[Document]:
    """Return the documents that set the covariances. Their hashes choose them, in any order."""
    wanted = max(_TOKENS, _TOKENS_PER_WIDTH * max(max(block.shape) for block in schema))
    chosen = list[Document]()
    for doc in sorted(docs, key=lambda doc: doc.key):
        if wanted <= 0 and len(chosen) >= _FEWEST_DOCS:
            break
        chosen.append(doc)
        wanted -= doc.length
    return chosen


def whiten(sample: Sample) -> dict[str, Root]:
    sums, roots = sample.sums("covariances", _add), {}
    for block in sample.engine.schema:
        dy, x, tokens = (sums.pop(f"{block.name}/{part}") for part in ("dy", "x", "tokens"))
        count = tokens[0].clamp(min=1)
        roots[block.name] = Root(None, _whitener(dy, count), _whitener(x.div_(count), count))
    return roots


def whitening_needs(engine: Engine) -> Needs:
    """The estimate keeps a matrix per side, and a few more for the one that it is inverting."""
    squares = [side**2 for block in engine.schema for side in block.shape]
    nbytes = engine.schema.dtype.itemsize * (sum(squares) + 4 * max(squares))
    return Needs("the covariances of the tracing score", nbytes)


def _add(sums: Sums, gradients: Gradients) -> None:
    """Add the tokens that reach the loss. Padding, and all that a route may skip, has dy = 0."""
    for block, (dy, x, _) in gradients.factored.items():
        dtype = gradients.schema.dtype
        counted = dy.any(1, keepdim=True)
        add_term(sums, f"{block.name}/tokens", counted.sum(dtype=dtype).reshape(1))
        for name, signal in ("dy", dy), ("x", x * counted):
            # A GPU's tensor cores multiply 16-bit signals exactly, at a sixth of float32's cost.
            signal = signal.to(dtype) if signal.is_cpu or dtype == torch.float64 else signal
            add_term(sums, f"{block.name}/{name}", gramkernels.gram(signal.T))


def _whitener(covariance: Tensor, tokens: Tensor) -> Tensor:
    """Return W, for which W.T @ covariance @ W has a trace of 1. It overwrites the covariance.

    The damped matrix has a condition number of at most its size, so its own type is enough.
    """
    mean = covariance.trace() / tokens.clamp(max=len(covariance))
    scale = torch.where(mean > 0, mean, torch.inf).rsqrt()  # A layer with no signal gets W = 0.
    damped, size = covariance.mul_(scale).mul_(scale), len(covariance)
    damped.diagonal().add_(1)
    identity = torch.eye(size, dtype=damped.dtype, device=damped.device)
    factor = torch.linalg.cholesky_ex(damped, upper=True).L
    inverse = torch.linalg.solve_triangular(factor, identity, upper=True)
    kept = (size - inverse.square().sum()).clamp(min=0.25)  # It is at least 1/2, or else W is 0.
    return torch.mul(inverse, scale * kept.rsqrt(), out=covariance)
