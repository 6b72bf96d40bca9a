"""The Gram's diagonal alone, in time linear in the corpus and in fixed memory."""

from typing import Any, Literal, NamedTuple, Unpack, overload

from torch import Tensor, nn

from gramtorch.data.documents import Docs
from gramtorch.job import results
from gramtorch.job.checkpoints import summed
from gramtorch.job.run import Job, open_job
from gramtorch.options import InfluenceOptions, JobSettings


class SelfInfluence(NamedTuple):
    """The result of `self_influence` with `details=True`. Both are (N,)."""

    scores: Tensor
    losses: Tensor


@overload
def self_influence(
    model: nn.Module,
    docs: Docs,
    *,
    details: Literal[False] = ...,
    **options: Unpack[InfluenceOptions],
) -> Tensor: ...
@overload
def self_influence(
    model: nn.Module, docs: Docs, *, details: Literal[True], **options: Unpack[InfluenceOptions]
) -> SelfInfluence: ...
def self_influence(
    model: nn.Module, docs: Docs, *, details: bool = False, **options: Unpack[InfluenceOptions]
) -> Tensor | SelfInfluence:
    """Return ⟨g_i, P g_i⟩ for each document. A high one is unusual, mislabelled or memorised.

    Args:
        details: also return each document's loss. With `checkpoints`, it is that at the last one
            that counts.
    """
    settings = JobSettings.of("self_influence", InfluenceOptions, options)
    docs, losses = results.reusable(docs, settings), list[Tensor]()
    if docs.score not in (None, "step"):  # Its features are not those of the documents' own losses.
        docs = docs.documents
    elif docs.score:
        docs = docs.part(range(len(docs)), cosine=False)

    def compute(own: JobSettings) -> Tensor:
        with open_job(model, docs, None, own) as job:
            if details:  # Losses take a pass, also where the gradients are stored.
                job = Job(job.source.exactly(range(job.shape.rows)))
            features = job.source.features(job.plan(0, multiplied=False)[1])
            scores = job.shape.like.new_zeros(job.shape.rows)
            losses[:] = [scores.clone()]
            batches = (
                ([doc.index for doc in own.docs], features.products.squared_norms(own), own.losses)
                for own in features.stream(features.share(job.engine.docs))
            )
            for rows, squares, values in job.ranks.gather_stream(map(_on_cpu, batches)):
                scores[rows] = squares.to(scores)
                if details:
                    losses[0][rows] = values.to(scores)
            if not scores.isfinite().all():
                doc = job.engine.docs[int((~scores.isfinite()).nonzero()[0])]
                raise doc.error(f"expected a finite norm, got an overflow of {scores.dtype}")
            return scores

    scores = summed(model, settings, compute)
    return SelfInfluence(scores, losses[0]) if details else scores


def _on_cpu(batch: tuple[Any, ...]) -> list[Any]:
    return [part.cpu() if isinstance(part, Tensor) else part for part in batch]
