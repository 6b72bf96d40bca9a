"""The source of a job's gradients, which fits their preconditioner and says what they depend on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from gramtorch.files.digests import digest
from gramtorch.files.folder import Folder
from gramtorch.options import JobSettings
from gramtorch.passes.budget import Budget
from gramtorch.passes.gradients import Gradients
from gramtorch.preconditioners import fit
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.preparation import identity
from gramtorch.preparation.engine import Engine
from gramtorch.sources.features import Features


class Source:
    """Gradients from passes through the model. `precond` may name an estimate."""

    #: Whether the documents' features are read, and not computed.
    stored = False

    def __init__(
        self, engine: Engine, precond: Preconditioner | str, settings: JobSettings
    ) -> None:
        self.engine, self.precond, self.settings = engine, precond, settings
        self._fitted: Preconditioner | None = None

    def features(
        self,
        budget: Budget,
        held: list[Gradients] | None = None,
        precond: Preconditioner | None = None,
        folder: Folder | None = None,
    ) -> Features:
        """Return the stream of features, under the job's preconditioner unless given one.

        An estimate keeps its unfinished sums in `folder`.
        """
        engine, ready = self.engine.within(budget), list[Gradients]()

        def keep(batch: Gradients) -> None:
            if sum(own.nbytes for own in (*ready, batch)) <= budget.kept:
                ready.append(batch)

        self._fitted = self._fitted or precond or fit(engine, self.precond, held, folder, keep)
        return Features(engine, self._fitted, self.settings, ready)

    def exactly(self, rows: Sequence[int]) -> "Source":
        """Return a source of some documents' whole gradients, which keep their indices."""
        engine = replace(self.engine, docs=[self.engine.docs[row] for row in rows])
        return Source(engine, self.precond, replace(self.settings, project=None, storage=None))

    def fixed(self) -> JobSettings:
        """Return the settings with the preconditioner that has been estimated, for other jobs."""
        return replace(self.settings, precond=self._fitted or self.precond)

    @cached_property
    def key(self) -> dict[str, Any]:
        """All that the results depend on, except the list of documents, which may grow."""
        engine, source, settings = self.engine, self.precond, self.settings
        key = identity.settings(engine) | {"queries": identity.of_documents(engine.queries or [])}
        if isinstance(source, str):
            key["precond"] = source
            key["the preconditioner's documents"] = identity.of_documents(engine.docs)
        else:
            key["precond"] = digest(source.tensors()) if source.roots else "identity"
        key |= {name: getattr(settings, name) for name in ("by", "cosine", "storage", "project")}
        key["the queries' own loss"] = True if settings.query_loss_fn else None
        key["score"] = None if settings.score == "step" else settings.score
        return key | {"seed": settings.seed if settings.project else 0}
