"""A shortened retraining: a few long strides, each from one gradient on the subset's own path.

A stride of h steps at h times the rate is unstable along the sharp directions of the loss. Two
things hold it, both read from the changes of the gradient between strides. The sharpest directions
are stepped implicitly, and momentum is raised as far as the sharpness asks.

The constants were chosen on a small model and subsets that no published figure uses.
"""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gramkernels.memory import to_float64
from gramtorch.compat import peft
from gramtorch.passes.budget import Needs
from gramtorch.passes.collector import Receiver
from gramtorch.prediction.training import FineTuner

_FIRST_STRIDE, _GROWTH = 0.58, 1.18  # The first strides are short: they set Adam's scale.
_MOST_PARTS = 8
_SECANTS = 2
_SAFETY, _FORGETTING = 1.13, 0.8  # on the sharpness
_IMPLICIT = 0.57  # the share of a stride at which the curvature acts
_LOOK = 0.15  # Gradients are taken this far into a stride.

#: How many vectors of the weights' size a replay holds.
VECTORS = 20


def strides(steps: int, count: int) -> list[float]:
    """Return `count` lengths that add up to `steps`."""
    shape = [_FIRST_STRIDE * _GROWTH ** min(k, 4) for k in range(count)]
    return [1 + (steps - count) * share / sum(shape) for share in shape]


def replay_needs(tuner: FineTuner, subsets: Sequence[Sequence[int]]) -> Needs:
    """Riemannion's replay holds x and dy of every adapted layer for a whole subset."""
    if tuner.recipe.optimizer != "riemannion":
        return Needs()
    engine = tuner.engine
    width = sum(a[0].numel() + len(b) for a, b, _ in peft.lora_pairs(engine.model))
    tokens = max(sum(engine.docs[i].length for i in set(own)) for own in subsets)
    nbytes = tokens * width * engine.schema.dtype.itemsize
    return Needs("the signals of the largest subset's replay", nbytes * 5 // 4)


def replay(
    tuner: FineTuner, members: Sequence[int], gradient: Tensor, count: int
) -> Iterator[float]:
    """Move the model to about where the run ends, from its first `gradient` and `count` more.

    For each of those it yields the gradient's relative change, were it to go on to the run's end.
    """
    tuner.move_to(tuner.start)
    name, steps = tuner.recipe.optimizer, tuner.recipe.steps
    if name == "riemannion":
        _replay_products(tuner, members, strides(steps, min(count, steps)))
        return
    stabilised, optimizers = _Stabilised(tuner), tuner.optimizers()
    lengths, first = strides(steps, min(count + 1, steps)), gradient
    for k, (length, following) in enumerate(itertools.pairwise([*lengths, 1])):
        if k or count >= steps:  # A whole budget repeats the run's own arithmetic.
            if not math.isfinite(tuner.backward(members)):
                return
            gradient = tuner.gradient()
        if k:
            yield float((gradient - first).norm() / first.norm()) * steps / sum(lengths[:k])
        if name == "muon":  # Its steps have a fixed size, so they cannot blow up.
            tuner.set_gradient(gradient)
            _long_step(optimizers, length)
        else:
            with torch.autocast(gradient.device.type, enabled=False):
                stabilised.stride(length, gradient, following)


def _long_step(optimizers: Sequence[torch.optim.Optimizer], length: float) -> None:
    for optimizer in optimizers:
        group, defaults = optimizer.param_groups[0], optimizer.defaults
        group["lr"] = defaults["lr"] * length
        if "momentum" in group:
            group["momentum"] = defaults["momentum"] ** length
        for key in group.keys() & {"betas", "adamw_betas"}:
            group[key] = tuple(beta**length for beta in defaults[key])
        optimizer.step()


def _replay_products(tuner: FineTuner, members: Sequence[int], lengths: list[float]) -> None:
    """Replay Riemannion, whose small products turn with each step even under a fixed gradient.

    So a stride holds the gradient at the product, G = dyᵀ x, and takes several steps on it.
    """
    optimizers, pairs = tuner.optimizers(), list(peft.lora_pairs(tuner.engine.model))
    for length in lengths:
        signals = _Signals()
        if not math.isfinite(tuner.backward(members, signals)):
            return
        products = [signals.of(pair, tuner.engine.loss.scale) for pair in pairs]
        parts = min(round(length), _MOST_PARTS) if all(products) else 1
        for part in range(parts):
            for (a, b, scale), (dy, x) in zip(pairs, products, strict=True) if part else ():
                a.grad = (scale * (dy @ b.detach().to(dy)).T @ x).to(a)
                b.grad = (scale * dy.T @ (x @ a.detach().to(x).T)).to(b)
            _long_step(optimizers, length / parts)
        del products  # The next stride's signals need the room.


class _Signals(Receiver):
    """A receiver that also keeps each linear layer's x and dy."""

    def __init__(self) -> None:
        self._seen: dict[Tensor, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def forget(self) -> None:
        self._seen.clear()

    def add_factors(self, param: Tensor, left: Tensor, right: Tensor, bounds: list[int]) -> None:
        super().add_factors(param, left, right, bounds)
        self._seen[param].append((left, right))

    def of(self, pair: peft.LoraPair, loss_scale: float) -> tuple[Tensor, ...]:
        """Return a pair's dy and x, or nothing if no linear tap sees it."""
        sides = (
            [dy for dy, _ in self._seen.pop(pair.b, [])],
            [x for _, x in self._seen.pop(pair.a, [])],
        )
        dtype = torch.promote_types(pair.a.dtype, torch.float32)
        if not all(sides):
            return ()
        dy, x = (torch.cat(side).to(dtype) for side in sides)
        return dy.div_(loss_scale), x


class _Mean:
    """A moving average with Adam's correction, whose decay may change."""

    def __init__(self, like: Tensor) -> None:
        self.value, self._mass = torch.zeros_like(like), 0.0

    def add(self, term: Tensor, decay: float) -> float:
        """Returns the share that `term` got."""
        self._mass = decay * self._mass + 1 - decay
        share = (1 - decay) / self._mass
        self.value.lerp_(term, share)
        return share


class _Stabilised:
    """Long strides of SGD and Adam that stay stable along the sharp directions of the loss."""

    def __init__(self, tuner: FineTuner) -> None:
        self._trainee, self._lr = tuner, tuner.recipe.lr
        self._adam = tuner.recipe.optimizer == "adam"
        self._weights, self._point = tuner.start, tuner.start
        self._momentum, self._squares = _Mean(tuner.start), _Mean(tuner.start)
        self._last: tuple[Tensor, Tensor] | None = None
        self._secants: deque[tuple[Tensor, Tensor]] = deque(maxlen=_SECANTS)
        self._sharpness = 0.0

    def stride(self, length: float, gradient: Tensor, following: float) -> None:
        """Take a stride of `length` steps. For one step, it is the optimizer's own."""
        rates, decay = gradient.new_tensor(self._lr), 0.0
        if self._adam:
            self._squares.add(gradient.square(), 0.999**length)
            rates, decay = self._lr / (self._squares.value.sqrt() + 1e-8), 0.9**length
        root = self._curvature(gradient)
        coupling = (root * rates) @ root.T
        if len(root) and coupling.isfinite().all():
            top = float(torch.linalg.eigvalsh(coupling)[-1])
            self._sharpness = max(top, _FORGETTING * self._sharpness)
        # Momentum β is stable for (1 + β) / (1 - β) times the stride that none is.
        gain = min(_SAFETY * self._sharpness * length / 2, length)
        share = self._momentum.add(gradient, max(decay, (gain - 1) / (gain + 1)))

        pull, momentum = _IMPLICIT * (1 - 1 / length) * share, self._momentum.value
        system = (
            torch.eye(len(root), dtype=root.dtype, device=root.device) + pull * length * coupling
        )
        reach = root @ (self._weights - length * rates * momentum - self._point)
        momentum += pull * torch.linalg.solve_ex(system, reach).result @ root
        velocity = rates * momentum
        self._weights = self._weights - length * velocity
        self._point = self._weights - _LOOK * (following - 1) * velocity
        self._trainee.move_to(self._point)

    def _curvature(self, gradient: Tensor) -> Tensor:
        """Return R, where RᵀR is Nyström's estimate of the Hessian from the last few moves."""
        if self._last and (distance := (move := self._point - self._last[0]).norm()) > 0:
            self._secants.append((move / distance, (gradient - self._last[1]) / distance))
        self._last = self._point, gradient
        if not self._secants:
            return gradient.new_zeros(0, len(gradient))
        moves, changes = (torch.stack(side) for side in zip(*self._secants, strict=True))
        products = to_float64(changes @ moves.T).nan_to_num(0, 0, 0)
        values, vectors = torch.linalg.eigh((products + products.T) / 2)
        # A quadratic loss would make the products symmetric. What they lack is their error.
        doubt = (products - products.T).abs().max() / 2 + 1e-4 * values.abs().max()
        weights = torch.where(values > 0, (values + doubt).rsqrt(), 0)  # Only these can blow up.
        return (vectors * weights).T.to(changes.dtype).to(changes.device) @ changes
