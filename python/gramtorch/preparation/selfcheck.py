"""Picks the fastest route that agrees with plain autograd on the user's own model.

The probe is one short document in a batch with others, whose losses are left out. Its gradient must
match that of the model's own loss, and theirs must be zero. Anything else has leaked between
documents.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import gramkernels
from gramkernels import LinearSignals, SlowPathWarning
from gramkernels.layers import allows_tf32
from gramtorch.data.batches import Batch
from gramtorch.data.documents import Document
from gramtorch.models import layers, structure
from gramtorch.models.patching import forwards, hooks, in_gradient_mode
from gramtorch.models.precision import at_precision, float32_copies
from gramtorch.passes import attribution
from gramtorch.passes.calling import Caller
from gramtorch.passes.gradients import Gradients, Products, Schema, formed
from gramtorch.passes.losses import Loss, LossShapeError
from gramtorch.passes.own_loss import InseparableError
from gramtorch.passes.route import Outcome, Route, candidate_routes, warn_slow
from gramtorch.preparation.probes import probe_documents
from gramtorch.shortcuts.interface import Setup, ShortcutError

_GENERALISATIONS = 6
_TOLERANCE, _SLICE = 2e-4, 4096
_MOST_NOISE = 0.15
_LARGEST_SAMPLE = 1 << 20  # entries of one gradient
_DESCRIPTIONS = {
    "packed": "packed batches",
    "padded": "padded batches",
    "single": "one document at a time",
    "autograd": "plain autograd, one document at a time",
}


class _MismatchError(Exception):
    pass


def choose_route(loss: Loss, params: dict[str, Tensor], docs: Sequence[Document]) -> Route:
    """Return the fastest route that passes the check, for documents of one form."""
    probe, general = _Probe(loss, params, docs), Route("autograd", loss)
    probe.refuse_a_loss_of_the_batch()
    if not probe.is_informative():
        return general
    failures = []
    for route in candidate_routes(loss, docs[0].task):
        try:
            chosen = probe.verify(route)
            break
        except (LossShapeError, torch.OutOfMemoryError, SlowPathWarning):
            raise
        except Exception as error:  # A model may reject a shortcut in any way it likes.
            reason = (
                str(error)
                if isinstance(error, _MismatchError | InseparableError)
                else f"{error!r:.200}"
            )
            failures.append(f"{_describe(route)}: {reason}")
    else:
        chosen = general
    if failures:
        warn_slow(
            f"The self-check failed for a fast path ({'; '.join(failures)})", _describe(chosen)
        )
    return chosen


def _describe(route: Route) -> str:
    return _DESCRIPTIONS[route.name] + " with fused layers" * route.fast


class _Probe:
    def __init__(self, loss: Loss, params: dict[str, Tensor], docs: Sequence[Document]) -> None:
        self._loss, self._params, self._given = loss, params, docs
        self._docs, self._task = probe_documents(docs), docs[0].task
        self._mean_length = sum(doc.length for doc in docs) / len(docs)
        self._plain = Schema(params, loss.whole.params.values())
        alone = self._autograd()
        self._truth, self._truth_loss = alone.gradients, alone.losses[0]
        self._norms = torch.stack([formed(self._truth.held(b)).norm() for b in self._plain])

    def is_informative(self) -> bool:
        """Return whether the probe's gradient can show a fault: it is finite and not zero."""
        return bool(0 < self._norms.norm() < torch.inf)

    def refuse_a_loss_of_the_batch(self) -> None:
        """Refuse a loss that needs the other documents of its batch, as in-batch negatives do."""
        loss, count = self._loss, len(self._docs)
        if not (function := loss.user_loss(self._task)) or getattr(function, "unbatched", False):
            return
        mixes = False
        # A loss that cannot take a batch at all is tried one document at a time.
        with attribution.watching_outputs(loss.model, count) as reached, suppress(Exception):
            with loss.whole.watching(lambda layer, x: lambda dy: None):
                own = loss(Setup(Batch(self._docs, packed=False)))[1]
            if loss.whole:
                own.backward()
            else:
                torch.autograd.grad(own, [*self._params.values()], allow_unused=True)
            alone = self._truth_loss.to(own)
            differs = (own - alone).abs() > max(1e-3, 16 * loss.rounding) * alone.abs()
            mixes = bool(differs) and (max(reached, default=0) > 1 or not self._norms.any())
        if mixes:
            raise ValueError(
                "loss_fn: expected a loss of one document alone, got one that uses the others in "
                "its batch, as in-batch negatives do. Give each document its own negatives."
            )

    def verify(self, route: Route) -> Route:
        """Return the route, made more general where this model needs it, or raise if it fails."""
        docs, own = (self._docs, 1) if route.batched else (self._docs[1:2], 0)
        for _ in range(_GENERALISATIONS):
            schema = route.schema(self._params, self._mean_length)
            try:
                outcome = route.run(schema, docs, schema.allocate(len(docs)), only=own, shared={})
            except (ShortcutError, RuntimeError, IndexError):
                if not route.takes("head"):
                    raise
                route = route.without("head")  # The model may do more to its logits.
                continue
            if outcome.attributed:
                _check_kernels(outcome)
                self._compare(outcome.gradients, own, route)
                return route
            taps = route.taps and route.taps.generalised(
                outcome.collector.ambiguous, outcome.collector.bypassed
            )
            if taps is None:
                break
            route = replace(route, taps=taps).with_shortcuts(self._task, map(type, route.shortcuts))
        raise _MismatchError("a trainable parameter's uses cannot be told apart by document")

    def _autograd(self) -> Outcome:
        route, head = Route("autograd", self._loss), layers.frozen_head(self._loss.model)
        sliced = head is not None and self._loss.rounding < 1e-5 and not structure.is_conv1d(head)
        with forwards({head: partial(_in_slices, head)} if sliced else {}):
            return route.run(self._plain, self._docs[1:2], self._plain.allocate(1))

    def _compare(self, found: Gradients, own: int, route: Route) -> None:
        (gram,) = Products(found.schema, {}, lambda block: "")(found).values()
        squares = gram.diagonal().tolist()
        kept = squares.pop(own)
        if not all(square <= 1e-12 * kept for square in squares):
            raise _MismatchError("documents in one batch affect each other")
        gap = max(self._gap(found, own), abs(kept**0.5 / float(self._norms.norm()) - 1))
        if gap <= max(_TOLERANCE, 8 * self._loss.rounding):
            return
        # The model's own rounding noise is worth a pass to measure, but it excuses only so much.
        if gap <= _MOST_NOISE and gap <= 8 * self._noise:
            return
        if not (self._loss.rounding > 1e-5 and gap < math.inf and self._holds_in_float32(route)):
            raise _MismatchError(f"the gradient is {gap:.1e} away from autograd's")

    def _holds_in_float32(self, route: Route) -> bool:
        """Verify the same route where rounding hides nothing. Quantised weights rule that out."""
        model, old = self._loss.model, self._loss
        with ExitStack() as stack:
            try:
                stack.enter_context(at_precision(model, float32_copies(model)))
            except ValueError:
                return False
            stack.enter_context(in_gradient_mode(model))
            loss = Loss(Caller(model), old.settings)
            loss.whole, params = old.whole, old.whole.params or structure.trainable(model)
            routes = candidate_routes(loss, self._task)
            same = next(own for own in routes if (own.name, own.fast) == (route.name, route.fast))
            _Probe(loss, params, self._given).verify(same)
        return True

    def _gap(self, found: Gradients, own: int) -> float:
        """Return the gradient's relative error, or a tenth of its worst parameter's if larger.

        A preconditioner may give a small parameter much weight, unless it is all but zero.
        """
        errors = []
        for block in found.schema:
            held = found.held(block)
            ours = held[own] if isinstance(held, Tensor) else formed(held.part(own, own + 1))[0]
            truth = formed(self._truth.held(self._plain.blocks[block.param]))[0]
            errors.append((ours - truth).norm())
        each, floor = torch.stack(errors), 0.01 * self._norms.square().mean().sqrt()
        return max(
            float(each.norm() / self._norms.norm()),
            float((each / (self._norms + floor)).max()) / 10,
        )

    @cached_property
    def _noise(self) -> float:
        """How far autograd's own answer moves when every layer's output is rounded differently."""
        generator = torch.Generator().manual_seed(0)

        def shake(module: nn.Module, args: Any, output: Any) -> Any:
            if not isinstance(output, Tensor) or not output.is_floating_point():
                return output
            noise = torch.randn(output.shape, generator=generator, device="cpu").to(output)
            return output + output.detach() * noise * self._loss.rounding

        owners = (m for m in self._loss.model.modules() if [*m.parameters(recurse=False)])
        with hooks(dict.fromkeys(owners, shake)):
            return self._gap(self._autograd().gradients, 0)


def _in_slices(head: Any, x: Tensor) -> Tensor:
    """Apply a plain head a slice at a time, so that its backward pass makes no long float32 sum.

    On distilgpt2, one sum over the vocabulary puts autograd itself up to 3e-4 from float64.
    """
    logits = torch.cat([functional.linear(x, part) for part in head.weight.split(_SLICE)], -1)
    return logits if head.bias is None else logits + head.bias


def _check_kernels(outcome: Outcome) -> None:
    """Compare the kernels with float32 products of the same signals, free of the model's noise."""
    device, errors = outcome.gradients.dense.device, []
    with torch.autocast(device.type, enabled=False):
        for block, factors in (outcome.collector.samples or {}).values():
            if factors.left.shape[1] * factors.right.shape[1] > _LARGEST_SAMPLE:
                factors = factors._replace(left=factors.left[:, :64], right=factors.right[:, :4096])
            signals = LinearSignals(factors.right, factors.left, None, block.flipped)
            found = gramkernels.grouped_features([signals], factors.cu_seqlens)
            with gramkernels.use_backend("reference"):
                expected = gramkernels.grouped_features([signals], factors.cu_seqlens)
                # Rounding scales with the terms of a sum, however much of them cancels.
                sizes = signals._replace(x=signals.x.abs(), dy=signals.dy.abs())
                size = gramkernels.grouped_features([sizes], factors.cu_seqlens).norm()
            tolerance = 1e-5 if signals.x.itemsize == signals.dy.itemsize >= 4 else 1e-2
            errors.append(
                (found - expected).norm() - max(tolerance, 4e-3 * allows_tf32(device)) * size
            )
    if errors and not torch.stack(errors).max() <= 0:
        raise _MismatchError("the kernel's outer products are away from autograd's")
