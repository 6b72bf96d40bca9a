"""One loss per document, by the document's task."""

import torch
from torch import Tensor
from torch.nn import functional

from gramkernels.memory import to_device
from gramtorch.data.batches import Batch
from gramtorch.data.fields import Rules
from gramtorch.models import adapters
from gramtorch.passes import preferences
from gramtorch.passes import token_losses as tokens
from gramtorch.passes.calling import Caller, logits_of
from gramtorch.passes.options import LossFn, Settings
from gramtorch.passes.own_loss import own_losses
from gramtorch.passes.preferences import Pair
from gramtorch.passes.whole import WholeWeights
from gramtorch.shortcuts.interface import Setup

_FLOAT16_SCALE, _SCALE_STEP = 4096.0, 8


class Loss:
    def __init__(self, caller: Caller, settings: Settings) -> None:
        self.model, self.caller, self.settings = caller.model, caller, settings
        self.limits, self.device = self.caller.limits, self.caller.device
        self.scale = self.reset_scale()
        #: The weights that it is differentiated by, if those are not the trainable parameters.
        self.whole = WholeWeights(self.model)

    def rules(self, source: str) -> Rules:
        """Return what "docs" or "queries" are checked against."""
        names = ["query_loss_fn", "loss_fn"] if source == "queries" else ["loss_fn"]
        task = next(filter(self.user_loss, names), None)
        return Rules(self.limits, self.caller.interface, self.settings.truncate, task)

    def user_loss(self, task: str) -> LossFn | None:
        """Return the user's function for a task, or None if the task is not of that kind."""
        return {"loss_fn": self.settings.loss_fn, "query_loss_fn": self.settings.query_loss_fn}.get(
            task
        )

    @property
    def rounding(self) -> float:
        return self.caller.rounding

    def reset_scale(self) -> float:
        """float16 gradients would underflow, so the loss is multiplied by `scale` for them."""
        self.scale = _FLOAT16_SCALE if torch.float16 in self.caller.dtypes else 1.0
        return self.scale

    def lower_scale(self) -> bool:
        """Make room after an overflow. Returns whether there was any left to make."""
        before, self.scale = self.scale, max(self.scale / _SCALE_STEP, 1.0)
        return self.scale < before

    def __call__(self, setup: Setup, *, own: bool = False) -> Tensor:
        """Run the model, and return each document's loss.

        With `own`, that is the loss that the model returns, also where there is a shortcut to it.
        """
        batch, margins = setup.batch, self.settings.scoring.margins
        task, has_loss = batch.task, self.caller.interface.head != "module"
        if function := self.user_loss(task):
            losses = self._from_user(function, batch)
        elif task == "reward":
            chosen, rejected = (
                logits_of(self.caller(s, {}, labelled=False)) for s in batch.sides()
            )
            dtype = torch.promote_types(chosen.dtype, torch.float32)
            log_odds = chosen.to(dtype) - rejected.to(dtype)
            losses = -(log_odds if margins else functional.logsigmoid(log_odds))
        elif task == "model" or (own and has_loss and task != "preference"):
            losses = own_losses(self.caller, batch, self.settings.averages, margins)
        else:
            reference = self.reference(setup)
            losses = self.combine(batch, self.by_token(setup), reference)
        return self.weighted(batch, losses.reshape(-1).to(self.device))

    def by_token(self, setup: Setup) -> Tensor:
        """Run the model, and return the loss of each labelled token, in order."""
        # A pair has one probability, which is made of its tokens' cross-entropies.
        paired = setup.batch.task == "preference"
        if not paired or setup.arguments:
            margins = self.settings.scoring.margins and not paired
            return tokens.token_losses(self.caller, setup, margins)
        # Unless the batch is packed, the chosen and the rejected texts take a pass each.
        runs = [
            tokens.token_losses(self.caller, setup._replace(batch=side), False).split(
                self._counts(side)
            )
            for side in setup.batch.sides()
        ]
        return torch.cat([run for pair in zip(*runs, strict=True) for run in pair])

    def reference(self, setup: Setup) -> Tensor | None:
        """Return the reference model's log probabilities (pairs, 2) of each pair's two texts."""
        batch = setup.batch
        if batch.task != "preference":
            return None
        if "reference" in batch.fields[0]:
            return torch.stack([own["reference"] for own in batch.fields])
        with torch.no_grad(), adapters.as_reference(self.model):
            by_token = self.by_token(setup)
            return -tokens.sum_runs(by_token, self._pair_counts(batch)).view(-1, 2)

    def combine(self, batch: Batch, by_token: Tensor, reference: Tensor | None) -> Tensor:
        """Return each document's loss, before its weight, from `by_token` and `reference`."""
        if reference is not None:
            return self._of_pair(batch, self._pair(batch, by_token, reference))
        counts = self._counts(batch)
        sums = tokens.sum_runs(by_token, counts)
        return sums / to_device(counts, sums.device) if self.settings.averages else sums

    def weighted(self, batch: Batch, losses: Tensor) -> Tensor:
        weights = [doc.terms.weight for doc in batch.docs]
        if all(weight == 1 for weight in weights):
            return losses
        return losses * to_device(
            weights, losses.device, torch.promote_types(losses.dtype, torch.float32)
        )

    def _pair(self, batch: Batch, by_token: Tensor, reference: Tensor) -> Pair:
        counts, device = self._pair_counts(batch), by_token.device
        gains = -tokens.sum_runs(by_token, counts).view(-1, 2)
        gains = gains - to_device(reference, device, gains.dtype)
        per_token = gains / to_device(counts, device).view(-1, 2)
        betas = [
            self.settings.beta or doc.terms.beta or self.settings.dpo_beta for doc in batch.docs
        ]
        return Pair(
            to_device(betas, device, gains.dtype), gains[:, 0], gains[:, 1], -per_token.diff()[:, 0]
        )

    def _of_pair(self, batch: Batch, pair: Pair) -> Tensor:
        if self.settings.scoring.margins:
            return -pair.log_odds
        return preferences.LOSSES[batch.docs[0].terms.loss_type](pair)

    def _pair_counts(self, batch: Batch) -> list[int]:
        return [n for pair in zip(*map(self._counts, batch.sides()), strict=True) for n in pair]

    def _counts(self, batch: Batch) -> list[int]:
        return tokens.counts_of(tokens.targets_of(self.caller, batch))

    def _from_user(self, function: LossFn, batch: Batch) -> Tensor:
        keys, pad_id = batch.fields[0], self.limits.pad_id
        losses = function(
            self.model, {k: to_device(batch.field(k, pad_id), self.device) for k in keys}
        )
        if not isinstance(losses, Tensor) or losses.numel() != len(batch):
            got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses)
            raise LossShapeError(
                f"{batch.task}: expected one loss per document, ({len(batch)},), got {got}"
            )
        return losses


class LossShapeError(ValueError):
    """`loss_fn` did not return one loss per document."""
