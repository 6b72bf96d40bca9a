"""Measures the ridge that training has given a linear head, and steers it to a target."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gramkernels import Spectrum
from gramtorch.effective_ridge.head import Head
from gramtorch.effective_ridge.state import State, is_finite

_WIDEST_FULL = 2048
_LEAD = 4  # fits over which a drift is expected to last


class EffectiveRidge(nn.Module):
    """Noisy or adversarial training settles a head near w(λ) = c (Σ + λ I)⁻¹. This fits that λ.

    Call `observe` with each batch, and `correct` between `backward` and the optimizer's step.
    It adds k · w to the gradient, with k ← k - rate · (estimate - target) after each good fit.
    It assumes half the squared error, summed over outputs and averaged over the batch.

    Args:
        linear: an nn.Linear, or one with LoRA adapters. Its bias is not penalised.
        target: the ridge to reach. With None it only monitors.
        rate: the share of the error that each fit corrects.
        every: steps between fits. The default is 25, or 50 beyond 128 features.
        window: about how many steps the averages of Σ and c remember.
        warmup: steps before the first correction.
        smoothing: the share of the old estimate in a new one.
        tolerance: k stays while ‖w - w(λ̂)‖ / ‖w‖ is larger, or while λ̂ jumps.
        diagonal: keep Σ's diagonal alone. The default is to do so beyond 2,048 features.
        distributed: average over all ranks, if torch.distributed is initialised.
    """

    def __init__(
        self,
        linear: nn.Module,
        target: float | None = None,
        *,
        rate: float = 0.4,
        every: int | None = None,
        window: int = 500,
        warmup: int = 100,
        smoothing: float = 0.5,
        tolerance: float = 0.5,
        diagonal: bool | None = None,
        distributed: bool = True,
    ) -> None:
        super().__init__()
        self._head = head = Head(linear)
        every = (25 if head.inputs <= 128 else 50) if every is None else every
        limits = {
            "rate": (rate, 0, 2),
            "smoothing": (smoothing, 0, 1),
            "every": (every, 1, math.inf),
        }
        limits |= {"window": (window, 1, math.inf), "warmup": (warmup, 0, math.inf)}
        for name, (value, low, high) in (limits | {"tolerance": (tolerance, 0, math.inf)}).items():
            if not low <= value < high:
                raise ValueError(
                    f"{name}: expected a number from {low} to below {high}, got {value}"
                )
        self.rate, self.every, self.window, self.warmup = rate, every, window, warmup
        self.smoothing, self.tolerance, self.distributed = smoothing, tolerance, distributed
        d = head.inputs
        diagonal = d > _WIDEST_FULL if diagonal is None else diagonal
        # A wider head is sampled and factorised less often, to keep the cost of a step down.
        self._stride = min(4 if diagonal else -(-d // 8), every)
        self._period = every * (1 if diagonal else max(d * d // (40 * every), 1))
        self._state = State.empty(head.weight(), diagonal)
        self._spectrum: Spectrum | None = None
        self.target = target

    @property
    def target(self) -> float | None:
        return None if math.isnan(self._state.target) else self._state.target

    @target.setter
    def target(self, target: float | None) -> None:
        if target is not None and not 0 <= target < math.inf:
            raise ValueError(f"target: expected a finite ridge >= 0, not negative, got {target}")
        self._state.target = math.nan if target is None else float(target)

    @property
    def estimate(self) -> float:
        """λ̂, smoothed. NaN before the first batch."""
        return self._state.estimate

    @property
    def misfit(self) -> float:
        """‖w - w(λ̂)‖ / ‖w‖ at the last fit."""
        return self._state.misfit

    @property
    def strength(self) -> float:
        """k, the multiple of the weight that `correct` adds to the gradient."""
        return 0.0 if self.target is None else self._state.strength

    def observe(self, h: Tensor, y: Tensor) -> None:
        """Take in a batch: the head's inputs (..., d), and targets (..., k) or class labels.

        Integer labels enter one-hot, and -100 is ignored. Bad shapes or values raise an error and
        change nothing.
        """
        state, head = self._state, self._head
        h, labels = h.detach(), head.check(h, y)
        self._check_values(h, y, labels)
        if state.steps % self._stride == 0 or not state.samples:
            with torch.no_grad(), torch.autocast(h.device.type, enabled=False):
                share = self._stride / self.window
                state.add(*head.rows(h, y, labels), head, share, self._shared)
        state.steps += 1
        if state.weights and (state.steps % self.every == 0 or math.isnan(state.estimate)):
            self._fit()

    def correct(self) -> None:
        """Add k · w to the gradient. With a GradScaler, call it after `unscale_`."""
        if strength := self.strength:
            self._head.penalise(strength)

    def pick_target(
        self,
        loss: Callable[[Tensor, Tensor], float | Tensor],
        candidates: Iterable[float] | None = None,
    ) -> float:
        """Set the target to the ridge whose solution has the least validation `loss(weight, bias)`.

        The default candidates go from 1e-4 to 10 mean eigenvalues of Σ, four to a decade.
        """
        state = self._state
        if not state.samples:
            raise ValueError("expected some batches to be observed before a sweep, got none")
        spectrum, losses = Spectrum(*state.centred(self._head)), {}
        if candidates is None:
            candidates = (spectrum.mean * 10 ** (i / 4) for i in range(-16, 5))
        for ridge in map(float, candidates):
            weight = spectrum.solution(ridge).to(state.cross)
            bias = state.mean_y - weight @ (state.mean_h + state.origin)
            losses[ridge] = float(loss(weight, bias * (self._head.base.bias is not None)))
        if not (finite := [ridge for ridge, value in losses.items() if math.isfinite(value)]):
            raise ValueError("loss: expected a finite value for some candidate, got none")
        self.target = best = min(finite, key=losses.__getitem__)
        return best

    @property
    def _shared(self) -> bool:
        return self.distributed and dist.is_available() and dist.is_initialized()

    def _check_values(self, h: Tensor, y: Tensor, labels: bool) -> None:
        fine = [is_finite(h), self._head.are_labels(y) if labels else is_finite(y.detach())]
        if self._shared:  # All ranks raise together, and so stay in step.
            dist.all_reduce(flags := torch.tensor(fine, device=h.device).int(), dist.ReduceOp.MIN)
            fine = flags.tolist()
        if not fine[0]:
            raise ValueError("h: expected finite features, got a non-finite one (NaN or inf)")
        if not fine[1]:
            wanted = f"labels from 0 to {self._head.outputs - 1}" if labels else "finite targets"
            raise ValueError(f"y: expected {wanted}, got others")

    def _fit(self) -> None:
        state, before = self._state, self._state.estimate
        warm = state.steps - self.every < self.warmup <= state.steps
        if state.steps % self._period == 0 or warm or math.isnan(before):
            (state.path_cov, state.path_cross), self._spectrum = state.centred(self._head), None
        self._spectrum = self._spectrum or Spectrum(state.path_cov, state.path_cross)
        weight, state.weights = state.weight / state.weights, 0
        state.weight.zero_()
        ridge, state.misfit = self._spectrum.fit(weight, rounds=2)
        size = max(min(ridge, before), self.target or 0, 1e-3 * self._spectrum.mean)
        steady = abs(ridge - before) <= size / 2
        state.estimate = ridge + self.smoothing * (before - ridge) if steady else ridge
        if self.target is None or state.steps < self.warmup:
            return
        if not state.misfit <= self.tolerance:
            # A negative k that has spoilt the fit would make the weight grow without end.
            state.strength = max(state.strength, state.strength / 2)
        elif steady:
            state.strength = self.next_strength(
                state.estimate - self.target, state.estimate - before
            )

    def next_strength(self, error: float, drift: float) -> float:
        """Return k after a good fit. It does not correct what λ̂'s own `drift` will soon close."""
        ahead = error + _LEAD * drift
        return self._state.strength - self.rate * (
            min(ahead, error, key=abs) if ahead * error > 0 else 0
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The state is in no buffer, which `.half()` would round and DDP would broadcast."""
        destination.update({prefix + name: value for name, value in self._state.saved().items()})

    def _load_from_state_dict(
        self, saved: Any, prefix: str, _: Any, strict: bool, missing: list[str], *lists: Any
    ) -> None:
        keys = {name: prefix + name for name in self._state.saved()}
        if absent := [key for key in keys.values() if key not in saved]:
            missing += absent
        else:
            own = {name: saved[key] for name, key in keys.items()}
            self._state, self._spectrum = self._state.loaded(own), None
