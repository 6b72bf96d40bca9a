"""Opens the source of a job's gradients: joins the other ranks, and prepares the model."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any

from torch import nn

from gramtorch.data.documents import Docs
from gramtorch.files.folder import Folder
from gramtorch.models import structure
from gramtorch.options import JobSettings
from gramtorch.passes import available
from gramtorch.passes.scores import OWN_KINDS
from gramtorch.preconditioners import resolve
from gramtorch.preparation import identity
from gramtorch.preparation.engine import Layout
from gramtorch.preparation.opening import open_engine
from gramtorch.ranks import open_ranks
from gramtorch.sources.corpus import corpus_of
from gramtorch.sources.live import Source


@contextmanager
def open_source(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None,
    settings: JobSettings,
    folder: Folder | None = None,
    *,
    whole: bool = False,
    estimates: bool = False,
) -> Iterator[Source]:
    """The manifest of a `folder` that earlier jobs have written fixes the gradients' layout.

    Args:
        whole: the whole result is to be held. If memory cannot hold it, no document is read.
        estimates: the caller can use sketches that the user has not asked for.
    """
    corpus, device = corpus_of(docs), structure.device_of(model)
    settings, layout = corpus.settle(model, settings), corpus.layout
    precond: Any = settings.precond if layout else resolve(model, settings.precond)
    kind = precond if isinstance(precond, str) else precond.kind
    if settings.scoring.precond != (kind if kind in OWN_KINDS else None):
        raise ValueError(
            f"precond: expected one that suits the score {settings.score!r}, got {kind!r}. The "
            "score 'trace' takes the preconditioner 'trace', and the score 'step' any other."
        )
    if settings.scoring.layers and not isinstance(precond, str) and precond.roots:
        layout = Layout(list(precond.roots), [])
    if whole and isinstance(cols := queries or corpus, Sized):
        total = available.total_bytes(settings.memory, device, 1)
        if (result := 4 * len(corpus) * len(cols)) > total:
            raise MemoryError(
                f"memory: expected over {result:,} bytes for the result alone, got {total:,}. "
                "write_gram, top_k and ridge_scores do not hold it."
            )
    with open_ranks(settings.distributed, device, settings.timeout) as ranks:
        if folder and (manifest := ranks.on_first(folder.manifest)):
            layout = Layout(manifest[1]["factored"], manifest[1].get("idle", []))
        with open_engine(model, corpus, queries, settings, ranks, layout) as engine:
            live = Source(engine, precond, settings)
            ranks.check_same(lambda: live.key | {"documents": identity.of_documents(engine.docs)})
            yield corpus.source(live, estimates)
