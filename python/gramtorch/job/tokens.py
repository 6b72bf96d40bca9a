"""A document's score against a query, split over its tokens."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from gramtorch.data.batches import Batch, group
from gramtorch.data.documents import Docs, Document
from gramtorch.data.fields import IGNORED
from gramtorch.job import results
from gramtorch.job.checkpoints import summed
from gramtorch.job.options import GradientOptions, JobSettings
from gramtorch.job.run import open_job
from gramtorch.models import structure
from gramtorch.passes import tangents
from gramtorch.passes.budget import Needs
from gramtorch.passes.engine import Engine, by_form
from gramtorch.passes.footprint import Footprint
from gramtorch.passes.gradients import formed
from gramtorch.passes.losses import TOKEN_TASKS
from gramtorch.passes.positions import by_position
from gramtorch.passes.probes import probe_documents
from gramtorch.passes.route import Route
from gramtorch.passes.token_losses import counts_of, targets_of
from gramtorch.preconditioners import fit, needs_of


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
    return summed(model, settings, partial(scores_for, model, items, query))


def scores_for(
    model: nn.Module, docs: Docs, query: Mapping[str, Any], settings: JobSettings
) -> list[Tensor]:
    """Return `token_scores` for the model's present weights."""
    with open_job(model, docs, [query], replace(settings, distributed=False)) as job:
        engine, source, progress = job.engine, job.source, settings.progress
        budget = engine.budget.refitted(_twice_differentiated(engine))
        query_needs = Needs("the query's gradient", 4 * sum(b.param.nbytes for b in engine.schema))
        engine = engine.within(budget.providing(needs_of(engine, source)).providing(query_needs))
        roots = fit(engine, source).bind(engine.schema)
        gradient = engine.gather(engine.queries or [])
        direction = {
            block.param: roots.precondition(block, formed(gradient.held(block)))
            for block in engine.schema
        }
        scores: dict[Document, Tensor] = {}
        for own in by_form(engine.docs).values():
            for part in _scores(engine, own, direction):
                scores |= part
                if progress:
                    progress(len(part))
        for doc, own_scores in scores.items():
            if not own_scores.isfinite().all():
                raise doc.error(
                    "expected a finite loss and gradient, got a non-finite one (NaN or inf)"
                )
        return [scores[doc] for doc in engine.docs]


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
    route, probes, schema = engine.routes[docs[0].form], probe_documents(docs), engine.schema
    gradient = route.run(schema, probes[1:2], schema.allocate(1)).gradients
    terms = [(formed(gradient.held(block)) * direction[block.param]).sum() for block in schema]
    total = torch.stack(terms).sum()
    batch = probes if route.batched else probes[1:2]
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
        own, summed = loss(batch, {}, own=True), loss.combine(batch, loss.by_token(batch, {}), None)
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
    reference, (losses, derivatives) = loss.reference(batch, {}), way(route, batch, direction)
    leaves = losses.detach().requires_grad_()
    (shares,) = torch.autograd.grad(loss.combine(batch, leaves, reference).sum(), leaves)
    derivatives = (shares * derivatives).where(losses.isfinite(), torch.nan).to(loss.device)
    targets = targets_of(loss.caller, batch)
    for doc, own, values in zip(docs, targets, derivatives.split(counts_of(targets)), strict=True):
        scores = values.new_zeros(len(own))
        scores[own != IGNORED] = values
        # A causal model predicts each token from the position before it.
        yield doc, scores if loss.caller.interface.head in ("tokens", "seq2seq") else scores.roll(1)
