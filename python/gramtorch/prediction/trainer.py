"""What Trainer does at each step: which documents it takes, their weights, and AdamW's update."""

import copy
import itertools
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from gramtorch.compat import peft
from gramtorch.compat.transformers import decayed_names, has_causal_loss_type
from gramtorch.data.batches import Batch
from gramtorch.data.documents import Document
from gramtorch.data.fields import IGNORED
from gramtorch.models import structure
from gramtorch.passes.token_losses import counts_of, targets_of
from gramtorch.preconditioners.checkpoints import check_weights, read_states, state_file
from gramtorch.prediction.arguments import Arguments
from gramtorch.preparation.engine import Engine
from gramtorch.recorded.encodings import auxiliary_weight


class Step(NamedTuple):
    """One step of an optimizer, on a weighted sum of the losses of some documents, by index."""

    weights: dict[int, float]
    rate: float


class FlatOptimizer:
    """Trainer's clipping and its AdamW or SGD, on all the weights as one vector."""

    def __init__(self, weights: Tensor, decays: Tensor | None, args: Arguments) -> None:
        self.weights, self.decays, self.args = weights, decays, args
        self.mean, self.squares = torch.zeros_like(weights), torch.zeros_like(weights)
        self.count = torch.zeros((), device="cpu")
        self.betas, self.eps = (args.adam_beta1, args.adam_beta2), args.adam_epsilon

    def copy(self) -> "FlatOptimizer":
        other = copy.copy(self)
        vars(other).update(
            (k, vars(self)[k].clone()) for k in ("weights", "mean", "squares", "count")
        )
        return other

    def clipping(self, gradient: Tensor) -> Tensor:
        """Return what a gradient is multiplied by."""
        limit = self.args.max_grad_norm
        return (
            (limit / (gradient.norm() + 1e-6)).clamp(max=1) if limit > 0 else gradient.new_ones(())
        )

    def step(self, gradient: Tensor, rate: float) -> None:
        gradient = gradient * self.clipping(gradient)
        if self.decays is not None:
            self.weights.addcmul_(self.weights, self.decays, value=-rate)
        if self.args.optimizer == "sgd":
            self.weights.add_(gradient, alpha=-rate)
            return
        tensors: Any = [self.weights], [gradient], [self.mean], [self.squares], [], [self.count]
        (beta1, beta2), fused = self.betas, gradient.is_cpu
        settings: Any = {"lr": rate, "eps": self.eps, "weight_decay": 0.0, "fused": fused}
        adamw(*tensors, amsgrad=False, maximize=False, beta1=beta1, beta2=beta2, **settings)


class TrainerRun:
    """The run that `args` describe, for any subset of an engine's documents as its data set."""

    def __init__(self, engine: Engine, args: Arguments, flatten: Callable[..., Tensor]) -> None:
        self._engine, self.args, self._done = engine, args, 0
        self._peak, self._next_rate = args.learning_rate, None
        settings = {"trainer": args.trainer, "router_aux_loss_coef": args.router_aux_loss_coef}
        config = structure.text_config(engine.model)
        if (weight := auxiliary_weight(settings, config)) and (
            args.per_device_train_batch_size > 1 or not config.output_router_logits
        ):
            raise ValueError(
                f"args: expected no router_aux_loss_coef, got {weight}. The experts' balancing "
                "loss depends on the whole batch, which is not modelled. Set it to 0."
            )
        if (
            args.max_length
            and (doc := max(engine.docs, key=lambda d: d.reach)).reach > args.max_length
        ):
            raise doc.error(
                f"expected at most max_length={args.max_length} tokens, got {doc.reach}"
            )
        decayed, blocks = decayed_names(engine.model), list(engine.schema)
        decays = [args.weight_decay * (block.name in decayed) for block in blocks]
        states: Sequence[Any] = []
        if args.checkpoint is not None:
            groups, states = zip(*self._saved(state_file(args.checkpoint)), strict=True)
            decays = [group["weight_decay"] for group in groups]
            if len({group["initial_lr"] for group in groups}) > 1:
                raise ValueError(
                    f"args: expected one learning rate in {args.checkpoint}, got several"
                )
            self._peak, self._next_rate = groups[0]["initial_lr"], groups[0]["lr"]
        each = (torch.full_like(b.param, own) for b, own in zip(blocks, decays, strict=True))
        weights = flatten(block.param for block in blocks)
        self._start = FlatOptimizer(weights, flatten(each) if any(decays) else None, args)
        if states and args.optimizer == "adamw":
            for key, moment in ("exp_avg", self._start.mean), ("exp_avg_sq", self._start.squares):
                pairs = zip(blocks, states, strict=True)
                moment.copy_(flatten(own.get(key, torch.zeros_like(b.param)) for b, own in pairs))
            self._start.count += max(float(own.get("step", 0)) for own in states)
            self._start.betas, self._start.eps = groups[0]["betas"], groups[0]["eps"]
        self._tokens, self._rates = cache(self._count_tokens), cache(args.rates)
        self._pools, self._averages = self._accumulation()
        self._counts_first = self._pools and args.trainer != "SFT" and _counts_first_label(engine)

    def optimizer(self) -> FlatOptimizer:
        """Return the optimizer at the run's start."""
        return self._start.copy()

    def steps(self, members: Sequence[int], without: Collection[int] = ()) -> list[Step]:
        """Return the run's steps. Documents that it goes `without` drop out of their batches."""
        if self.args.trainer:  # TRL's trainers drop a row that `max_length` leaves nothing of.
            members = [i for i in members if self._engine.docs[i].terms.weight] or members
        epoch, total = self.args.count_steps(len(members))
        if total <= self._done:
            raise ValueError(
                f"args: expected steps after the checkpoint's {self._done}, got {total}"
            )
        rates = self._rates(total, self._peak)[self._done :]
        rates[0] = rates[0] if self._next_rate is None else self._next_rate
        first, skipped = divmod(self._done, epoch)
        skipped *= not self.args.ignore_data_skip
        batches = itertools.islice(self._batches(members, first), skipped, None)
        kept = ([[i for i in batch if i not in without] for batch in own] for own in batches)
        return list(map(Step, map(self._weights, itertools.islice(kept, len(rates))), rates))

    def _batches(self, members: Sequence[int], first: int) -> Iterator[list[list[int]]]:
        """Yield each step's batches, from the epoch `first` on, in Trainer's order."""
        args = self.args
        size, count = args.per_device_train_batch_size, args.gradient_accumulation_steps
        for epoch in itertools.count(first):
            order = list(members)
            if args.train_sampling_strategy == "random":
                seed = (args.seed if args.data_seed is None else args.data_seed) + epoch
                generator = torch.Generator().manual_seed(seed)
                places = torch.randperm(len(order), generator=generator, device="cpu")
                order = [members[i] for i in places.tolist()]
            end = len(order) - len(order) % size * args.dataloader_drop_last
            batches = [order[i : i + size] for i in range(0, end, size)]
            yield from (batches[i : i + count] for i in range(0, len(batches), count))

    def _weights(self, batches: list[list[int]]) -> dict[int, float]:
        """Return each document's share of a step's loss, in which scored tokens count alike."""
        weights, summed = Counter[int](), not self._engine.loss.settings.averages
        groups = [[i for batch in batches for i in batch]] if self._pools else batches
        for group in groups:
            total = sum(map(self._counted, group)) * (len(groups) if self._averages else 1)
            for i in group:
                weights[i] += (1 if summed else self._tokens(i)) / total  # type: ignore[assignment]
        return dict(weights)

    def _counted(self, index: int) -> int:
        """Return what a document adds to the count that a step's loss is divided by."""
        extra = self._counts_first and self._engine.docs[index].fields["labels"][0] != IGNORED
        return self._tokens(index) + bool(extra)

    def _count_tokens(self, index: int) -> int:
        doc = self._engine.docs[index]
        if not self._is_by_token(doc):
            return 1
        return counts_of(targets_of(self._engine.loss.caller, Batch([doc], packed=False)))[0]

    def _is_by_token(self, doc: Document) -> bool:
        labels = self._engine.loss.caller.interface.labels_tokens
        return doc.task in ("causal", "tokens") or (doc.task == "model" and labels)

    def _accumulation(self) -> tuple[bool, bool]:
        """Return whether a step's batches pool their tokens, and if not whether they are averaged.

        Trainer tells a model that takes `**kwargs` how many tokens there are, and then leaves the
        division to it. Some such models ignore that number.
        """
        engine, doc = self._engine, min(self._engine.docs, key=lambda doc: doc.size)
        caller, inner = engine.loss.caller, peft.without_wrapper(engine.model)
        told = getattr(inner, "accepts_loss_kwargs", caller.interface.takes_any)
        own = doc.task in ("causal", "tokens", "model") and caller.interface.head != "module"
        if not (told and own and "labels" in doc.fields):
            return False, True
        if self.args.gradient_accumulation_steps == 1 and not _counts_first_label(engine):
            return False, True
        with torch.no_grad():
            batch, counts = Batch([doc], packed=False), ({"num_items_in_batch": n} for n in (1, 4))
            whole, quarter = (caller(batch, count, labelled=True).loss for count in counts)
        return bool(quarter < 0.5 * whole), False

    def _saved(self, file: Any) -> list[tuple[Any, Any]]:
        """Return each parameter's group and state in the checkpoint, and note its step."""
        entries = list(read_states(self._engine.model, file)[1].values())
        check_weights(self._engine.model, file)
        is_adam = all("betas" in group and "state1" not in state for group, state in entries)
        if is_adam != (self.args.optimizer == "adamw") or "initial_lr" not in entries[0][0]:
            raise ValueError(f"args: expected the state of Trainer's {self.args.optim} in {file}")
        self._done = json.loads(file.with_name("trainer_state.json").read_bytes())["global_step"]
        return entries


def _counts_first_label(engine: Engine) -> bool:
    """Return whether Trainer counts a causal model's first label, which nothing predicts.

    It does so for a model whose class has no known kind of loss, such as GPT-2.
    """
    causal = engine.loss.caller.interface.head == "causal"
    return causal and not has_causal_loss_type(structure.transformer_of(engine.model))
