"""A document's score against a query, split over its tokens."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gramtorch.data.batches import Batch, group
from gramtorch.data.documents import Docs, Document
from gramtorch.data.fields import IGNORED
from gramtorch.job.options import GradientOptions, JobSettings
from gramtorch.models import structure
from gramtorch.models.patching import replaced
from gramtorch.passes.budget import Needs
from gramtorch.passes.engine import Engine, open_engine
from gramtorch.passes.footprint import Footprint
from gramtorch.passes.gradients import formed
from gramtorch.passes.losses import TOKEN_TASKS, Loss
from gramtorch.passes.positions import by_position
from gramtorch.passes.token_losses import counts_of, targets_of
from gramtorch.preconditioners import fit, needs_of, resolve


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
    source, progress = resolve(model, settings.precond), settings.progress
    with open_engine(model, docs, [query], settings) as engine:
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
        tokens, by_label = engine.budget.batch_tokens, cache(partial(_has_token_losses, engine))
        # Batches of one length need no padding.
        for batch in group(engine.docs, tokens=tokens, most=tokens, packed=False, regime=int):
            route = engine.routes[batch[0].form]
            if not by_label(batch[0].form):
                scores.update((doc, by_position(engine.loss, doc, direction)) for doc in batch)
            else:
                for own in [batch] if route.batched else ([doc] for doc in batch):
                    scores.update(_by_label(engine.loss, own, direction))
            if progress:
                progress(len(batch))
        for doc, own_scores in scores.items():
            if not own_scores.isfinite().all():
                raise doc.error(
                    "expected a finite loss and gradient, got a non-finite one (NaN or inf)"
                )
        return [scores[doc] for doc in engine.docs]


def _has_token_losses(engine: Engine, form: str) -> bool:
    """Return whether documents of this form have a loss that is made of their tokens' losses."""
    doc, loss = min((d for d in engine.docs if d.form == form), key=lambda d: d.size), engine.loss
    if doc.task in TOKEN_TASKS and (engine.routes[form].batched or doc.task == "preference"):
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
    own, config = engine.budget.footprint, structure.text_config(engine.model)
    logits = 32 * (engine.loss.limits.vocabulary or 0)
    scores = 16 * (getattr(config, "num_attention_heads", None) or 0) * (own.blocks + 2)
    return Footprint(4 * own.layers + logits, 0, 0, 0, 0, scores)


def _by_label(
    loss: Loss, docs: Sequence[Document], direction: dict[Tensor, Tensor]
) -> Iterator[tuple[Document, Tensor]]:
    """Yield the derivative along `direction` of each labelled token's part of the loss.

    The gradient of Σ w_t l_t is linear in w, so differentiating it by w gives them all at once.
    """
    # The fused attention kernels have no second derivative.
    config = structure.text_config(loss.model)
    fused = config is not None and config._attn_implementation not in ("eager", "sdpa")
    plain = [(vars(config), "_attn_implementation_internal", "eager")] if fused else []
    with sdpa_kernel(SDPBackend.MATH), replaced(plain):
        batch = Batch(docs, packed=False)
        reference, losses = loss.reference(batch, {}), loss.by_token(batch, {})
    leaves = losses.detach().requires_grad_()
    (shares,) = torch.autograd.grad(loss.combine(batch, leaves, reference).sum(), leaves)
    weights = torch.ones_like(losses, requires_grad=True)
    with torch.autocast(loss.device.type, enabled=False):
        grads = torch.autograd.grad(
            losses, [*direction], weights * shares, create_graph=True, allow_unused=True
        )
        pairs = [(g, d) for g, d in zip(grads, direction.values(), strict=True) if g is not None]
        total = torch.stack(
            [(g.flatten() * d.flatten().to(g.device)).sum().to(loss.device) for g, d in pairs]
        ).sum()
        derivatives = torch.zeros_like(weights)
        if total.requires_grad:
            (derivatives,) = torch.autograd.grad(total, weights, materialize_grads=True)
    # `total` took only first derivatives, so it shows a layer that has dropped the second.
    slack = max(1e-3, 16 * loss.rounding) * (derivatives.abs().sum() + total.abs().to(derivatives))
    if (derivatives.sum() - total.to(derivatives)).abs() > slack:
        raise ValueError(
            "model: expected layers with second derivatives, got token scores that do not add up "
            "to their documents' scores. Load the model without its custom kernels."
        )
    derivatives = derivatives.where(losses.isfinite(), torch.nan).to(loss.device)
    targets = targets_of(loss.caller, batch)
    for doc, own, values in zip(docs, targets, derivatives.split(counts_of(targets)), strict=True):
        scores = values.new_zeros(len(own))
        scores[own != IGNORED] = values
        # A causal model predicts each token from the position before it.
        yield doc, scores if loss.caller.interface.head in ("tokens", "seq2seq") else scores.roll(1)
