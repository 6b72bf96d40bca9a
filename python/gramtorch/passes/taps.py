"""Chooses a tap for each module that holds a trainable parameter."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from gramtorch.compat import peft
from gramtorch.models.layers import is_plain_linear
from gramtorch.passes.collector import Collector, Receiver
from gramtorch.passes.linear import LinearTap
from gramtorch.passes.lora import LoraTap, is_plain_lora
from gramtorch.passes.projection import Projection
from gramtorch.passes.split import SplitTap
from gramtorch.shortcuts.interface import Setup

Tap = LinearTap | SplitTap

_SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


class Taps:
    """The taps of a model.

    Args:
        shortcuts: whether whole LoRA layers, and frozen linear ones, are tapped too.
        split: modules that must take the general tap, with all that is inside them.
    """

    def __init__(
        self, model: nn.Module, *, shortcuts: bool, split: Iterable[nn.Module] = ()
    ) -> None:
        self._model, self._shortcuts, self._split = model, shortcuts, set(split)
        self._trained = set[nn.Module]()
        self._note_trained(model)
        self._taps = {tap.module: tap for tap in self._choose(model, inside=False)}
        self._projections = list(self._group())

    def forwards(self, receiver: Receiver, setup: Setup) -> dict[nn.Module, Callable[..., Any]]:
        """Return each tapped module's new forward. Training needs no general taps."""
        found: dict[nn.Module, Callable[..., Any]] = {}
        for projection in self._projections:
            found |= projection.forwards(receiver, setup)
        if isinstance(receiver, Collector):
            found |= {
                m: partial(t, receiver) for m, t in self._taps.items() if isinstance(t, SplitTap)
            }
        return found

    def linear_weights(self) -> set[Tensor]:
        """Return the weights that only linear taps see, whose gradients are outer products."""
        weights, others = set[Tensor](), set[Tensor]()
        for tap in self._taps.values():
            for param in tap.params:
                linear = isinstance(tap, LinearTap) and param is tap.layer.weight
                (weights if linear else others).add(param)
        return weights - others

    def linear(self) -> list[LinearTap]:
        return [tap for tap in self._taps.values() if isinstance(tap, LinearTap)]

    @property
    def are_linear(self) -> bool:
        """Whether no module takes the general tap."""
        return len(self.linear()) == len(self._taps)

    def without_shortcuts(self) -> "Taps":
        return Taps(self._model, shortcuts=False, split=self._split)

    def generalised(self, ambiguous: set[nn.Module], bypassed: set[Tensor]) -> "Taps | None":
        """Return a copy with the general tap on each failed module, or None at the root.

        A module that has the general tap already passes it to its parent. A module has failed if
        its rows were `ambiguous`, or if a gradient `bypassed` its tap.
        """
        parents = {child: m for m in self._model.modules() for child in m.children()}
        failed = ambiguous | {
            module for module, tap in self._taps.items() if not bypassed.isdisjoint(tap.params)
        }
        split = set(self._split)
        for module in failed:
            if module not in self._trained:
                return None
            if isinstance(self._taps[module], SplitTap):
                module = parents.get(module, self._model)
                while not _is_called(module) and module in parents:
                    module = parents[module]
            split.add(module)
        if self._model in split or split == self._split:
            return None
        return Taps(self._model, shortcuts=self._shortcuts, split=split)

    def _note_trained(self, module: nn.Module) -> bool:
        """Collect the modules that have a trainable parameter anywhere inside them."""
        inside = [self._note_trained(child) for child in module.children()]
        if any(inside) or any(
            p is not None and p.requires_grad for p in module._parameters.values()
        ):
            self._trained.add(module)
        return module in self._trained

    def _group(self) -> Iterator[Projection]:
        """Group the layers whose names say that they read one input, such as q, k and v."""
        left = {module: tap for module, tap in self._taps.items() if isinstance(tap, LinearTap)}
        for parent in self._model.modules() if self._shortcuts else ():
            for names in _SIBLINGS if parent._modules else ():
                modules = dict.fromkeys(parent._modules.get(name) for name in names)
                taps = [left[module] for module in modules if module in left]
                weights = [(tap.layer.weight, tap.transposed) for tap in taps]
                if len({(w.shape[not flipped], w.dtype, w.device) for w, flipped in weights}) == 1:
                    yield Projection([left.pop(tap.module) for tap in taps])
        yield from (Projection([tap]) for tap in left.values())

    def _choose(self, module: nn.Module, *, inside: bool) -> Iterator[Tap]:
        """Yield the taps within a module. `inside` a general tap, only frozen layers get one."""
        frozen = module not in self._trained
        free = frozen or not (inside or module in self._split)
        if self._shortcuts and free and is_plain_lora(module):
            yield LoraTap(module)
        elif free and is_plain_linear(module):
            if self._shortcuts or not frozen:
                yield LinearTap(module)
        else:
            if not inside and not frozen and (module in self._split or _needs_general_tap(module)):
                inside = True
                if module is not self._model:
                    yield SplitTap(module)
            for child in module.children():
                yield from self._choose(child, inside=inside)


def _is_called(module: nn.Module) -> bool:
    """Return whether the module has a forward, which containers such as ModuleList lack."""
    return type(module).forward is not nn.Module.forward


def _needs_general_tap(module: nn.Module) -> bool:
    """Return whether the module itself uses a trainable parameter that no linear tap can see."""
    return peft.hides_its_parameters(module) or (_is_called(module) and _holds_trainable(module))


def _holds_trainable(module: nn.Module) -> bool:
    return any(param.requires_grad for param in module.parameters(recurse=False)) or any(
        _holds_trainable(child) for child in module.children() if not _is_called(child)
    )
