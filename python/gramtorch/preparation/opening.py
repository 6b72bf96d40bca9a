"""Opens an engine: checks the documents, patches the model, and chooses routes and a budget."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

import gramkernels
from gramtorch.compat.transformers import attention_of
from gramtorch.data import batches, documents
from gramtorch.data.batches import Batch
from gramtorch.data.documents import Docs, Document, Picked, by_form
from gramtorch.models import structure
from gramtorch.passes.available import total_bytes
from gramtorch.passes.budget import Budget, Sizes
from gramtorch.passes.footprint import Footprint, estimate
from gramtorch.passes.gradients import Schema
from gramtorch.passes.losses import Loss
from gramtorch.passes.options import Settings
from gramtorch.passes.route import Route, candidate_routes
from gramtorch.passes.whole import WholeWeights
from gramtorch.preparation.engine import Engine, Layout, Retries
from gramtorch.preparation.model import Findings, patched
from gramtorch.preparation.probes import probe_documents
from gramtorch.preparation.selfcheck import choose_route
from gramtorch.ranks import Ranks
from gramtorch.shortcuts.interface import Setup


@contextmanager
def open_engine(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None,
    settings: Settings,
    ranks: Ranks | None = None,
    layout: Layout | None = None,
    *,
    training: bool = False,
    planning: bool = False,
) -> Iterator[Engine]:
    """A store fixes the `layout`. With `training`, the caller will change the weights.

    For `planning`, the model may be on the meta device, and no document can then pass through it.
    """
    model, ranks = structure.unwrap(model), ranks or Ranks()
    if not planning and structure.device_of(model).type == "meta":
        raise ValueError(
            "model: expected weights, got a model on the meta device. `plan` takes one."
        )
    with patched(model, settings) as (loss, findings), ExitStack() as stack:
        params = {} if settings.scoring.layers else structure.trainable(model)
        read = partial(documents.read, "docs", docs, loss.rules("docs"))
        key, is_part = (docs.key, docs.is_part) if isinstance(docs, Picked) else (None, False)
        rows = findings.recall((key, settings.truncate), read) if key else read()
        cols = (
            None if queries is None else documents.read("queries", queries, loss.rules("queries"))
        )
        forms = by_form(everything := rows + (cols or []))
        if not is_part:
            _refuse_idle_options(loss, {own[0].task for own in forms.values()})
        if settings.scoring.layers:
            find = partial(_whole_weights, loss, rows)
            names = layout.factored if layout else findings.recall(("layers", *by_form(rows)), find)
            loss.whole = findings.recall(("weights", *names), partial(WholeWeights, model, names))
            params = loss.whole.params
        routes = {form: _route(loss, findings, params, own) for form, own in forms.items()}
        loss.reset_scale()  # The probe's few tokens have larger gradients than real documents.
        if layout is None:
            mean = sum(doc.length for doc in everything) / len(everything)
            factored = [b.name for b in routes[rows[0].form].schema(params, mean).factored]
            zero = frozenset.intersection(*(route.idle for route in routes.values()))
            idle = [name for name, param in params.items() if param in zero and not training]
            layout = ranks.on_first(lambda: Layout(factored, idle))
        schema = Schema(params, *({params[n] for n in own if n in params} for own in layout))

        total = total_bytes(settings.memory, schema.like.device, ranks.local_size)
        # On a GPU, or with a budget of the user's own, it is worth a short pass to measure it.
        measure = settings.memory is not None or not schema.like.is_cpu
        found = [
            findings.recall((form, measure), partial(_footprint, routes[form], own, measure))
            for form, own in forms.items()
        ]
        totals, shared = zip(*ranks.all_gather(lambda: (total, found)), strict=True)
        footprint = Footprint(*map(max, zip(*(f for own in shared for f in own), strict=True)))
        sizes = Sizes.of(schema, everything)
        budget = Budget.of(min(totals), sizes, footprint, strict=settings.memory is not None)
        # What a shortcut keeps of a token is less than its activations.
        tokens, kept = budget.room // (4 * footprint.layers), 0
        for form, route in routes.items():
            own = [shortcut.for_job(forms[form], tokens) for shortcut in route.shortcuts]
            routes[form] = replace(route, shortcuts=own)
            kept = max(kept, sum(shortcut.kept_tokens for shortcut in own))
        if any(route.name == "autograd" for route in routes.values()):
            stack.enter_context(gramkernels.use_backend("reference"))  # A kernel may be at fault.
        retries = findings.recall("retries", lambda: Retries(batches.regime_of(model)))
        budget = budget.minus(kept * footprint.layers)
        yield Engine(loss, findings, retries, ranks, rows, cols, routes, layout, schema, budget)


def _route(
    loss: Loss, findings: Findings, params: dict[str, Tensor], docs: Sequence[Document]
) -> Route:
    """A model with no weights gets the route that the self-check would try first."""
    if loss.device.type == "meta":
        return next(candidate_routes(loss, docs[0].task))
    key = "route", docs[0].form, *(params if loss.whole else ())
    route = findings.recall(key, partial(choose_route, loss, params, docs))
    if route.name == "autograd":  # Other documents may give a probe that tells more.
        del findings[key]
    return replace(route, loss=loss)


def _whole_weights(loss: Loss, docs: Sequence[Document]) -> list[str]:
    """Return the names of the weights that the score reads, for these documents."""
    choose = loss.settings.scoring.layers
    assert choose
    probes = [Batch(probe_documents(own)[1:2], packed=False) for own in by_form(docs).values()]
    names = choose(loss.model, lambda: [loss(Setup(batch), own=True) for batch in probes])
    return [f"{name}.weight".lstrip(".") for name in names]


def _refuse_idle_options(loss: Loss, tasks: set[str]) -> None:
    """Raise an error for an option that would change no document's loss."""
    settings, interface = loss.settings, loss.caller.interface
    averaged = {"causal", "tokens"} | (
        {"model"} if interface.labels_tokens or interface.head == "module" else set()
    )
    for name, given, used, what in (
        ("reduction", not settings.averages, averaged, "loss that is a mean over tokens"),
        ("beta", settings.beta, {"preference"}, "preference pair"),
        ("query_loss_fn", settings.query_loss_fn, {"query_loss_fn"}, "query"),
    ):
        if given and not tasks & used:
            raise ValueError(f"{name}: expected a {what} for it to act on, got none. Leave it out.")


def _footprint(route: Route, docs: Sequence[Document], measure: bool) -> Footprint:
    """Estimate a route's memory. Eager attention and media are always measured, by a short pass."""
    model, fields = route.loss.model, docs[0].fields
    footprint = estimate(model, keeps_logits=not route.takes("head"))
    if route.loss.device.type == "meta":  # A pass through fused layers seldom shows more.
        return footprint.measured(0, 0, fused=True) if route.fast else footprint
    eager = attention_of(structure.text_config(model)) == "eager"
    media = any(value.is_floating_point() and value.ndim > 1 for value in fields.values())
    if not (measure or eager or (media and not route.loss.user_loss(docs[0].task))):
        return footprint
    probe = probe_documents(docs)[: 3 if route.batched else 1]
    saved, squares = route.saved_bytes(probe)
    pairs = len(probe) * max(doc.length for doc in probe) ** 2
    per_token = (saved - squares) // sum(doc.length for doc in probe)
    return footprint.measured(per_token, squares // pairs, fused=route.takes("fused layers"))
