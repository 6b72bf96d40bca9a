"""Builds an index, or adds documents to one. Readers see an addition only once it is whole."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import nn

from gramtorch.data import archive, documents
from gramtorch.data.documents import Docs
from gramtorch.files import space
from gramtorch.files.digests import digest
from gramtorch.files.folder import Folder
from gramtorch.job.run import Job
from gramtorch.options import IndexOptions, JobSettings
from gramtorch.passes.budget import Budget
from gramtorch.preparation import identity
from gramtorch.sources.corpus import Corpus
from gramtorch.sources.features import Features
from gramtorch.sources.index import (
    CONTENTS,
    FIXED,
    FORMAT,
    PRECONDITIONER,
    Index,
    frozen_in,
    key_of,
)
from gramtorch.sources.opening import open_source
from gramtorch.sources.shards import Shards, places_in
from gramtorch.sources.transfers import open_transfers


def build_index(
    folder: str | os.PathLike[str], model: nn.Module, docs: Docs, **options: Unpack[IndexOptions]
) -> Index:
    """Keep the documents and their gradients in a folder, so later jobs need no pass over them.

    The first call fixes the options, and freezes the preconditioner. A later call adds `docs` at
    the end. It may also repeat the documents so far, or the latest of them, before the new ones.
    A document whose id or other fields differ is no repeat, whatever its text.
    A call that was killed goes on when it is made again.

    With `project`, the index keeps sketches, and `top_k` and `select` rescore a shortlist exactly.
    With `score="trace"` it does so by default, in 230 KB a document.
    """
    settings, home = JobSettings.of("build_index", IndexOptions, options), Folder(folder, FORMAT)
    given = documents.listed("docs", docs)
    old = Index(folder) if home.file(CONTENTS).exists() else None
    if options.get("project", True) and old is None:
        defaults = {k: v for k, v in settings.scoring.index_options.items() if k not in options}
        settings = replace(settings, **defaults)
    inputs = Corpus(given.__getitem__, range(len(given)))
    if old is not None:
        settings, inputs = old.settle(model, settings), _with_lost(given, old)
    with open_source(model, inputs, None, settings, home) as source, ExitStack() as stack:
        job, settings = Job(source), source.settings
        engine, ranks = job.engine, job.ranks
        budget = job.plan(0, multiplied=False)[1]
        ranks.on_first(lambda: _claim(stack, home, job, settings, old))
        if not all(ranks.all_gather(lambda: home.manifest() is not None)):
            raise ValueError(f"index: expected a folder that all ranks share, got {home.path}")
        keys = [doc.key for doc in engine.docs[: len(given)]]
        added = range(len(keys)) if old is None else _additions(*_identities(old, given, keys))
        features = _frozen(home, job, budget)
        if old is not None:
            home.compare(
                {"the projection": old.sketch_key}, {"the projection": features.sketch_key}
            )
        _write_features(
            home, features, torch.bfloat16 if settings.storage else features.schema.dtype
        )
        ranks.on_first(
            lambda: _commit(home, old, given, keys, added, features.sketch_key, settings.truncate)
        )
    if skipped := len(keys) - len(added):
        logging.getLogger("gramtorch").info("The index already had %d of the documents.", skipped)
    return Index(folder)


def _with_lost(given: Sequence[Any], old: Index) -> Corpus:
    """Return the given documents, and then those of the index whose features were deleted."""
    places = places_in(old.folder)
    lost = [~row for row, key in enumerate(old.keys) if key not in places]
    both = Corpus(lambda i: given[i] if i >= 0 else old[~i], [*range(len(given)), *lost])
    return both.part(range(len(both)))


def _claim(
    stack: ExitStack, home: Folder, job: Job, settings: JobSettings, old: Index | None
) -> None:
    """Take the folder's lock, and check or write its manifest."""
    stack.enter_context(home.writing())
    now = Index(home.path).keys if home.file(CONTENTS).exists() else None
    if now != (None if old is None else old.keys):
        raise OSError(f"index: another job has just added to {home.path}. Try again.")
    if old is not None:
        old.verify(job.engine)
        return
    options = {name: getattr(settings, name) for name in (*FIXED, "truncate")}
    if settings.score == "step":  # A half-built index that records no score has this one.
        del options["score"]
    key = key_of(job.engine) | {
        name: own for name, own in job.source.key.items() if "precond" in name
    }
    identity.claim_or_verify(
        home, job.engine, key | {"options": options}, **job.engine.layout._asdict()
    )


def _frozen(home: Folder, job: Job, budget: Budget) -> Features:
    """Return features under the index's preconditioner, which the first call saves."""
    if job.ranks.on_first(home.file(PRECONDITIONER).exists):
        return job.source.features(budget, precond=frozen_in(home))
    features = job.source.features(budget, folder=home)
    found = features.precond
    job.ranks.on_first(lambda: home.put(PRECONDITIONER, found.tensors(), found.facts()))
    for part in () if job.ranks.rank else ("preconditioner", "eigenvectors"):
        home.file(part).unlink(missing_ok=True)
    return features


def _identities(
    old: Index, given: Sequence[Any], keys: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return what tells the old and the given documents apart: their tokens, and all other fields.

    Only an id, or a field that both sides have, can show that a document is new.
    """
    shared = {*old.keys} & {*keys}
    sides = (old, old.keys), (given, keys)
    rows = [[i for i, key in enumerate(own) if key in shared] for _, own in sides]
    names = [
        {name for i in own for name in docs[i]} for (docs, _), own in zip(sides, rows, strict=True)
    ]
    ignored = (names[0] ^ names[1]) - {"id"} | {"encoding"}
    ignored |= {"row"} if "encoding" in names[0] ^ names[1] else set()  # Its layout has changed.
    found = list(old.keys), list(keys)
    for (docs, _), own, out in zip(sides, rows, found, strict=True):
        for i in own:
            out[i] += archive.identity(docs[i], ignored)
    return found


def _additions(known: Sequence[str], keys: Sequence[str]) -> Sequence[int]:
    """Return the places in `keys` of the documents that go at the index's end.

    A new batch keeps any document that happens to equal an old one, so that positions in the index
    stay those of the batches joined.
    """
    have, offered = Counter(known), Counter(keys)
    if have <= offered or offered <= have:
        beyond = []
        for i, key in enumerate(keys):
            have[key] -= 1
            beyond += [i] * (have[key] < 0)
        return beyond
    starts = (i for i in range(max(len(known) - len(keys), 0), len(known)) if known[i] == keys[0])
    repeated = (len(known) - i for i in starts if known[i:] == keys[: len(known) - i])
    return range(next(repeated, 0), len(keys))


def _write_features(home: Folder, features: Features, dtype: torch.dtype) -> None:
    """Compute and store the features of each distinct document that has none yet."""
    ranks, schema = features.engine.ranks, features.schema
    stored = ranks.on_first(lambda: set(places_in(home)))
    missing = [*{doc.key: doc for doc in features.engine.docs if doc.key not in stored}.values()]
    nbytes = sum(map(schema.nbytes, missing)) * dtype.itemsize // schema.dtype.itemsize
    ranks.on_first(lambda: space.require(home.path, nbytes))
    with open_transfers(schema.like.device) as transfers:
        shards = Shards(schema, dtype, home, lambda doc: doc.key, transfers)
        ranks.for_each(features.stream(features.share(missing)), shards.put)
        ranks.all_gather(shards.wait)


def _commit(
    home: Folder,
    old: Index | None,
    given: Sequence[Any],
    keys: Sequence[str],
    added: Sequence[int],
    sketch: str | None,
    truncate: bool,
) -> None:
    """Store the new documents, and then the list that makes them part of the index."""
    files, known = ([], []) if old is None else (list(old.files), old.keys)
    for count, tensors in archive.pack(given[i] for i in added):
        files.append((f"documents-{digest(tensors)[:20]}", count))
        home.put(files[-1][0], tensors, {})
    contents: dict[str, Any] = {
        "keys": [*known, *(keys[i] for i in added)],
        "files": files,
        "sketch": sketch,
    }
    contents |= {"truncate": True} if truncate else {}
    home.put(CONTENTS, {CONTENTS: archive.to_json(contents)}, {})
