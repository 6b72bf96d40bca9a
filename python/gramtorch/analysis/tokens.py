"""A document's score against a query, split over its tokens."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from gramtorch.data.batches import Batch, group
from gramtorch.data.documents import Docs, Document, by_form
from gramtorch.data.fields import IGNORED, TOKEN_TASKS
from gramtorch.job import results
from gramtorch.job.checkpoints import summed
from gramtorch.job.run import open_job
from gramtorch.models import structure
from gramtorch.options import GradientOptions, JobSettings
from gramtorch.passes import tangents
from gramtorch.passes.budget import Needs
from gramtorch.passes.footprint import Footprint
from gramtorch.passes.gradients import formed
from gramtorch.passes.positions import by_position
from gramtorch.passes.route import Route
from gramtorch.passes.token_losses import counts_of, targets_of
from gramtorch.preconditioners import fit, needs_of
from gramtorch.preparation.engine import Engine
from gramtorch.preparation.probes import probe_documents
from gramtorch.shortcuts.interface import Setup
from gramtorch.sources.features import Features


def token_scores(
    model: nn.Module, docs: Docs, query: Mapping[str, Any], **options: Unpack[GradientOptions]
) -> list[Tensor]:
    """Split each document's entry of `gram(model, docs, [query])` over its tokens.

    For a loss over tokens, a token's score is ⟨∇l, P g_query⟩, where l is the part of the loss that
    comes from predicting it. It is zero for a token with no label. For any other loss, such as a
    classifier's, a token's score is the part of the gradient that the linear layers form at it.
    The rest, as from a pooled head, is spread evenly.

    Returns:
        For each document, a score per token that is not padding. They add up to its entry. The
        tokens of an encoder-decoder model are those of its labels. Those of a pair are the prompt
        and the chosen text, then the prompt and the rejected text. An image has one score.
    """
    settings = JobSettings.of("token_scores", GradientOptions, options)
    items = results.reusable(docs, settings)
    wanted = [range(len(items))]
    return summed(model, settings, lambda own: scores_for(model, items, [query], wanted, own))


def scores_for(
    model: nn.Module,
    docs: Docs,
    queries: Docs,
    wanted: Sequence[Sequence[int]],
    settings: JobSettings,
) -> list[Tensor]:
    """Return `token_scores` for the present weights: of each query's `wanted` documents in turn."""
    with open_job(model, docs, queries, replace(settings, distributed=False)) as job:
        engine, found = job.engine, list[Tensor]()
        budget = engine.budget.refitted(_twice_differentiated(engine))
        largest = max(map(engine.schema.nbytes, engine.queries or []))
        budget = budget.providing(needs_of(engine, job.source.precond))
        engine = engine.within(budget.providing(Needs("the query's gradient", 4 * largest)))
        plain = replace(job.settings, cosine=False, project=None)
        features = Features(engine, fit(engine, job.source.precond), plain)
        norms = _norms(features, engine.docs + (engine.queries or [])) if engine.loss.whole else {}
        for query, rows in zip(engine.queries or [], wanted, strict=True):
            chosen, scores = [engine.docs[row] for row in rows], dict[Document, Tensor]()
            direction = _direction(features, query)
            for own in by_form(chosen).values():
                for part in _scores(engine, own, direction):
                    scores |= part
                    if settings.progress:
                        settings.progress(len(part))
            for doc in chosen:
                if not scores[doc].isfinite().all():
                    raise doc.error(
                        "expected a finite loss and gradient, got a non-finite one (NaN or inf)"
                    )
                found.append(scores[doc] / (norms.get(doc) or 1) / (norms.get(query) or 1))
        return found


def _norms(features: Features, docs: Sequence[Document]) -> dict[Document, float]:
    batches = ((own.docs, features.products.squared_norms(own)) for own in features.stream(docs))
    return {d: norm for own, s in batches for d, norm in zip(own, s.sqrt().tolist(), strict=True)}


def _direction(features: Features, query: Document) -> tangents.Direction:
    """Return P times the query's gradient. That of a whole weight stays in factors."""
    engine = features.engine
    gradient, found = engine.gather([query]), dict[Tensor, Any]()
    for block in engine.schema:
        held: Any = gradient.held(block) if engine.loss.whole else formed(gradient.held(block))
        found[block.param] = features.roots.precondition(block, held)
    return found


def _along(engine: Engine, doc: Document, direction: tangents.Direction) -> Tensor:
    """Return the product of a document's gradient with the direction."""
    schema = engine.schema
    gradient = engine.routes[doc.form].run(schema, [doc], schema.allocate(1)).gradients
    terms = [(formed(gradient.held(b)) * formed(direction[b.param])).sum() for b in schema]
    return torch.stack(terms).sum()


def _scores(
    engine: Engine, docs: Sequence[Document], direction: tangents.Direction
) -> Iterator[dict[Document, Tensor]]:
    """Yield the scores of documents of one form, a batch at a time, by the fastest way."""
    route, loss = engine.routes[docs[0].form], engine.loss
    if not _has_token_losses(engine, docs):
        yield from ({doc: by_position(loss, doc, direction)} for doc in docs)
    elif _has_forward_mode(engine, docs, direction):
        for batch in engine.padded_batches(docs):
            yield dict(_by_label(tangents.by_forward_mode, route, batch, direction))
    else:
        tokens = engine.budget.batch_tokens
        most = tokens if route.batched else 1
        # Batches of one length need no padding.
        sizes = operator.attrgetter("length", "reach")
        for batch in group(docs, tokens=tokens, most=most, packed=False, regime=sizes):
            yield dict(_by_label(tangents.by_two_backward_passes, route, batch, direction))


def _has_forward_mode(
    engine: Engine, docs: Sequence[Document], direction: tangents.Direction
) -> bool:
    """Return whether forward mode, on a padded batch, gives the probe its gradient's score."""
    route, probes = engine.routes[docs[0].form], probe_documents(docs)
    total, batch = _along(engine, probes[1], direction), probes if route.batched else probes[1:2]
    try:
        found = dict(_by_label(tangents.by_forward_mode, route, batch, direction))[probes[1]]
    except (RuntimeError, TypeError, AttributeError, ValueError):  # A layer lacks forward mode.
        return False
    return bool(found.isfinite().all()) and tangents.adds_up(engine.loss, found, total)


def _has_token_losses(engine: Engine, docs: Sequence[Document]) -> bool:
    """Return whether documents of one form have a loss that is made of their tokens' losses."""
    doc, loss = min(docs, key=lambda doc: doc.size), engine.loss
    if doc.task in TOKEN_TASKS and (engine.routes[doc.form].batched or doc.task == "preference"):
        return True
    if doc.task not in TOKEN_TASKS and not (
        doc.task == "model" and loss.caller.interface.labels_tokens
    ):
        return False
    batch = Batch([doc], packed=False)
    with torch.no_grad():
        own, summed = (
            loss(Setup(batch), own=True),
            loss.combine(batch, loss.by_token(Setup(batch)), None),
        )
    summed = loss.weighted(batch, summed)
    return torch.allclose(own.to(summed), summed, rtol=max(1e-5, 4 * loss.rounding), atol=0)


def _twice_differentiated(engine: Engine) -> Footprint:
    """Return the footprint of a second derivative, which keeps several times as much."""
    own, heads = engine.budget.footprint, structure.setting(engine.model, "num_attention_heads")
    logits = 32 * (engine.loss.limits.vocabulary or 0)
    scores = 16 * max(heads, default=0) * (own.blocks + 2)
    return Footprint(4 * own.layers + logits, 0, 0, 0, 0, scores)


def _by_label(
    way: Callable[..., tuple[Tensor, Tensor]],
    route: Route,
    docs: Sequence[Document],
    direction: tangents.Direction,
) -> Iterator[tuple[Document, Tensor]]:
    """Yield the derivative along `direction` of each labelled token's part of the loss."""
    loss, batch = route.loss, Batch(docs, packed=False)
    reference, (losses, derivatives) = loss.reference(Setup(batch)), way(route, batch, direction)
    leaves = losses.detach().requires_grad_()
    total = loss.weighted(batch, loss.combine(batch, leaves, reference))
    (shares,) = torch.autograd.grad(total.sum(), leaves)
    derivatives = (shares * derivatives).where(losses.isfinite(), torch.nan).to(loss.device)
    targets = targets_of(loss.caller, batch)
    for doc, own, values in zip(docs, targets, derivatives.split(counts_of(targets)), strict=True):
        scores = values.new_zeros(len(own))
        scores[own != IGNORED] = values
        # A causal model predicts each token from the position before it.
        yield doc, scores if loss.caller.interface.head in ("tokens", "seq2seq") else scores.roll(1)
