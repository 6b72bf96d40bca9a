"""A document's score against a query, split over its tokens."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gramtorch.data.batches import Batch, group
from gramtorch.data.documents import IGNORED, Docs, Document
from gramtorch.job.options import JobSettings, TokenOptions
from gramtorch.models import structure
from gramtorch.models.patching import replaced
from gramtorch.passes.budget import Needs
from gramtorch.passes.engine import Engine, open_engine
from gramtorch.passes.footprint import Footprint
from gramtorch.passes.gradients import formed
from gramtorch.passes.losses import Loss
from gramtorch.preconditioners import fit, needs_of, resolve


def token_scores(
    model: nn.Module, docs: Docs, query: Mapping[str, Any], **options: Unpack[TokenOptions]
) -> list[Tensor]:
    """For each document, ⟨∇ l_t, P g_query⟩ for the share l_t of its loss from predicting token t.

    The options are those of `gram`, and a document's scores add up to its entry of
    `gram(model, docs, [query])`. There is one for each token that is not padding. It is zero for
    the first token and for unlabelled ones.
    """
    settings = JobSettings.of("token_scores", TokenOptions, options)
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
        tokens = engine.budget.batch_tokens  # Batches of one length need no padding.
        most = tokens if engine.route.batched else 1
        scores: dict[Document, Tensor] = {}
        for batch in group(engine.docs, tokens=tokens, most=most, packed=False, regime=int):
            scores.update(_along(engine.route.loss, batch, direction))
            if progress:
                progress(len(batch))
        return [scores[doc] for doc in engine.docs]


def _twice_differentiated(engine: Engine) -> Footprint:
    """A second derivative keeps several times the activations, logits and attention scores."""
    own, config = engine.budget.footprint, structure.text_config(engine.model)
    logits = 32 * (engine.route.loss.limits.vocabulary or 0)
    scores = 16 * (getattr(config, "num_attention_heads", None) or 0) * (own.blocks + 2)
    return Footprint(4 * own.layers + logits, 0, 0, 0, 0, scores)


def _along(
    loss: Loss, docs: Sequence[Document], direction: dict[Tensor, Tensor]
) -> Iterator[tuple[Document, Tensor]]:
    """The derivative of each token's loss along `direction`.

    The gradient of Σ w_t l_t is linear in w, so differentiating it by w gives them all at once.
    """
    # The fused attention kernels have no second derivative.
    config = structure.text_config(loss.model)
    fused = config is not None and config._attn_implementation not in ("eager", "sdpa")
    plain = [(vars(config), "_attn_implementation_internal", "eager")] if fused else []
    with sdpa_kernel(SDPBackend.MATH), replaced(plain):
        batch = Batch(docs, packed=False)
        losses, counts = loss.by_token(batch, {})
    weights = torch.ones_like(losses, requires_grad=True)
    with torch.autocast(loss.device.type, enabled=False):
        grads = torch.autograd.grad(
            losses, [*direction], weights, create_graph=True, allow_unused=True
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
    parts = (values.split(counts.tolist()) for values in (losses.detach(), derivatives))
    for doc, fields, own_losses, own in zip(docs, batch.fields, *parts, strict=True):
        if not (own_losses.isfinite().all() and own.isfinite().all()):
            raise doc.error(
                "expected a finite loss and gradient, got a non-finite one (NaN or inf)"
            )
        scores = own.new_zeros(doc.length)
        scores[1:][fields["labels"][1:] != IGNORED] = own
        yield doc, scores.to(loss.device)
