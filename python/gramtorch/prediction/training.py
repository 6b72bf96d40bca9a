"""Fine-tuning on a subset, after which the model's weights are put back."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gramkernels.memory import to_float64
from gramtorch.compat import peft
from gramtorch.data.documents import Docs, Picked, listed
from gramtorch.data.encoding import Encoding
from gramtorch.models import structure
from gramtorch.models.precision import can_upcast
from gramtorch.models.weights import restoring
from gramtorch.optim.muon import FlatMuon
from gramtorch.optim.riemannion import Riemannion
from gramtorch.passes.budget import Budget
from gramtorch.passes.collector import Receiver
from gramtorch.passes.options import Settings
from gramtorch.prediction.arguments import Arguments
from gramtorch.prediction.trainer import Step, TrainerRun
from gramtorch.preparation.engine import Engine
from gramtorch.preparation.opening import open_engine

OPTIMIZERS = ("sgd", "adam", "muon", "riemannion")
_MOST_STEPS = 10_000_000


@dataclass(frozen=True)
class Recipe:
    """`steps` steps of an optimizer with torch's default settings, but no weight decay."""

    optimizer: str
    lr: float
    steps: int

    def __post_init__(self) -> None:
        if self.optimizer not in OPTIMIZERS:
            raise ValueError(f"optimizer: expected one of {OPTIMIZERS}, got {self.optimizer!r}")
        check_rate("lr", self.lr)
        if not hasattr(self.steps, "__index__") or operator.index(self.steps) < 0:
            raise ValueError(f"steps: expected a whole number >= 0, got {self.steps!r}")
        if self.steps > _MOST_STEPS:
            raise ValueError(f"steps: expected at most {_MOST_STEPS:,}, got {self.steps:,}")


def check_rate(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name}: expected a finite number >= 0, got {value}")


class FineTuner:
    """Trains a model on subsets of its documents, and treats its weights as one vector."""

    def __init__(self, engine: Engine, recipe: Recipe | Arguments) -> None:
        self.engine, self.params = engine, [block.param for block in engine.schema]
        self._sizes = [param.numel() for param in self.params]
        #: The documents and then the queries. `targets` are those whose losses are wanted.
        self.docs = engine.docs + (engine.queries or [])
        self.places = {doc: place for place, doc in enumerate(self.docs)}
        self.targets = range(len(engine.docs) if engine.queries else 0, len(self.docs))
        self.trainer = None
        if isinstance(recipe, Arguments):
            self.trainer = TrainerRun(engine, recipe, self.flatten)
            recipe = Recipe("adam", recipe.learning_rate, 0)
        self.recipe = recipe
        self.optimizers()  # Riemannion puts each pair in its own form, with the same product.
        self.start = self.weights()

    def steps(self, subset: Sequence[int], leave_out: bool = False) -> Iterable[Step]:
        """Return the steps of a run on a subset, or with `leave_out` on all other documents."""
        if self.trainer is None:
            return itertools.repeat(Step(_shares(subset), self.recipe.lr), self.recipe.steps)
        if leave_out:
            return self.trainer.steps(range(len(self.engine.docs)), set(subset))
        return self.trainer.steps(subset)

    def stepper(self) -> Callable[[Step], None]:
        """Go to the run's start, and return a function that takes a step from `.grad`."""
        self.move_to(self.start)
        flat, optimizers = self.trainer and self.trainer.optimizer(), self.optimizers()

        def take(step: Step) -> None:
            if flat:
                flat.step(self.gradient(), step.rate)
                self.move_to(flat.weights)
            for optimizer in () if flat else optimizers:
                optimizer.step()

        return take

    def restrict(self, budget: Budget) -> None:
        """Run later passes within this budget."""
        self.engine = self.engine.within(budget)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """Return new optimizers for the recipe. Muon leaves some parameters to Adam."""
        name, lr, model = self.recipe.optimizer, float(self.recipe.lr), self.engine.model
        if name == "sgd":
            return [torch.optim.SGD(self.params, lr, foreach=True)]
        if name == "riemannion":
            return [Riemannion(model, lr)]
        matrices = dict.fromkeys(structure.muon_weights(model) if name == "muon" else ())
        others = [param for param in self.params if param not in matrices]
        found: list[torch.optim.Optimizer] = []
        if matrices:
            found.append(FlatMuon(list(matrices), lr))
        if others:
            found.append(torch.optim.Adam(others, lr, foreach=True))
        return found

    def flatten(self, tensors: Iterable[Tensor]) -> Tensor:
        like, dtype = self.engine.schema.like, self.engine.schema.dtype
        return torch.cat([tensor.detach().reshape(-1).to(like.device, dtype) for tensor in tensors])

    def split(self, vector: Tensor) -> list[Tensor]:
        """Split a vector into views with the parameters' shapes."""
        parts = vector.split(self._sizes)
        return [part.view(param.shape) for part, param in zip(parts, self.params, strict=True)]

    def weights(self) -> Tensor:
        return self.flatten(self.params)

    @torch.no_grad()
    def move_to(self, weights: Tensor) -> None:
        for param, part in zip(self.params, self.split(weights), strict=True):
            param.copy_(part)

    def backward(self, batch: Sequence[int] | Step, receiver: Receiver | None = None) -> float:
        """Set `.grad` to the gradient of a step's loss or a subset's mean loss, and return that."""
        torch.clear_autocast_cache()  # It holds copies of the weights before the last step.
        weights = batch.weights if isinstance(batch, Step) else _shares(batch)
        return self.engine.backward(
            {self.docs[i]: w for i, w in weights.items()}, receiver or Receiver()
        )

    def gradient(self) -> Tensor:
        return self.flatten(torch.zeros_like(p) if p.grad is None else p.grad for p in self.params)

    def set_gradient(self, gradient: Tensor) -> None:
        for param, part in zip(self.params, self.split(gradient), strict=True):
            param.grad = part.to(param, copy=True)

    def losses(self, indices: Iterable[int] | None = None) -> Tensor:
        docs = self.docs
        torch.clear_autocast_cache()
        return self.engine.losses(docs if indices is None else [docs[i] for i in indices])

    def starting_losses(self, indices: Sequence[int] | None = None) -> Tensor:
        self.move_to(self.start)
        losses, indices = self.losses(indices), indices or range(len(self.docs))
        if not losses.isfinite().all():
            doc = self.docs[indices[int((~losses.isfinite()).nonzero()[0])]]
            raise doc.error("expected a finite loss, got a non-finite one (NaN or inf)")
        return losses

    def move(self, origin: Tensor, target: Tensor) -> Tensor:
        """Return the change of the weights that leads from `origin` to `target`, to first order.

        Riemannion may factor a product anew at each step, so its pairs are compared as products.
        """
        change = target - origin
        if self.recipe.optimizer == "riemannion":
            own, old, new = (
                dict(zip(self.params, self.split(v), strict=True)) for v in (change, origin, target)
            )
            for a, b, _ in peft.lora_pairs(self.engine.model):
                moves = _tangent(*(side[p].flatten(1) for side in (old, new) for p in (a, b)))
                for param, part in zip((a, b), moves, strict=True):
                    own[param].copy_(part.view(param.shape).to(change.dtype))
        return change


def _shares(members: Sequence[int]) -> dict[int, float]:
    return {i: count / len(members) for i, count in Counter(members).items()}


def _tangent(a: Tensor, b: Tensor, new_a: Tensor, new_b: Tensor) -> tuple[Tensor, Tensor]:
    """Return δa and δb for which δb a + b δa is the tangent part of new_b new_a - b a."""
    a, b, new_a, new_b = (to_float64(factor) for factor in (a, b, new_a, new_b))
    turn = new_a @ torch.linalg.pinv(a)
    return torch.linalg.pinv(b, rtol=1e-6) @ new_b @ (new_a - turn @ a), new_b @ turn - b


@contextmanager
def open_fine_tuner(
    model: nn.Module,
    docs: Docs,
    recipe: Recipe | Arguments,
    settings: Settings,
    queries: Docs | None = None,
) -> Iterator[FineTuner]:
    """Yield a fine-tuner, and afterwards put the model's weights back."""
    model, settings = structure.unwrap(model), replace(settings, progress=None)
    if isinstance(recipe, Arguments):
        _refuse_narrow_weights(model, settings)
        pairs = Encoding(beta=recipe.beta, loss_type=recipe.loss_type)
        docs, queries = (
            _finished(pairs, "docs", docs),
            queries and _finished(pairs, "queries", queries),
        )
    # A 16-bit loss has too few digits for the changes that a short run makes.
    if can_upcast(model) and any(param.itemsize == 2 for param in model.parameters()):
        settings = replace(settings, precision="float32")
    opening = open_engine(model, docs, queries, settings, training=True)
    with opening as engine, restoring(block.param for block in engine.schema):
        yield FineTuner(engine, recipe)


def _finished(encoding: Encoding, source: str, docs: Docs) -> Docs:
    """Give the run's own loss to the pairs among the documents."""
    if (encoding.beta or 0.1, encoding.loss_type or "sigmoid") == (0.1, "sigmoid"):
        return docs
    items = listed(source, docs)
    return Picked(lambda i: encoding.finished(dict(items[i])), range(len(items)))


def _refuse_narrow_weights(model: nn.Module, settings: Settings) -> None:
    narrow = [name for name, param in structure.trainable(model).items() if param.itemsize < 4]
    if narrow and not settings.precision:
        raise ValueError(
            f"model: expected trainable weights in float32, got {narrow[0]} in 16 bits. Trainer "
            "rounds its small steps away, which is not modelled. For the run of a float32 copy, "
            "pass precision='float32'."
        )
