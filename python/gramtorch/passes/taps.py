"""Chooses a tap for each module that holds a trainable parameter."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from gramtorch.models import peft
from gramtorch.passes.collector import Collector, Receiver
from gramtorch.passes.linear import LinearTap, is_plain_linear
from gramtorch.passes.lora import LoraTap, is_plain_lora
from gramtorch.passes.projection import Projection
from gramtorch.passes.split import SplitTap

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

    def forwards(self, receiver: Receiver) -> dict[nn.Module, Callable[..., Any]]:
        """The general tap is left out unless gradients are wanted by document."""
        found: dict[nn.Module, Callable[..., Any]] = {}
        for projection in self._projections:
            found |= projection.forwards(receiver)
        if isinstance(receiver, Collector):
            found |= {
                m: partial(t, receiver) for m, t in self._taps.items() if isinstance(t, SplitTap)
            }
        return found

    def linear_weights(self) -> set[Tensor]:
        """The weights that only linear taps see: their gradients are sums of outer products."""
        weights, others = set[Tensor](), set[Tensor]()
        for tap in self._taps.values():
            for param in tap.params:
                linear = isinstance(tap, LinearTap) and param is tap.layer.weight
                (weights if linear else others).add(param)
        return weights - others

    def without_shortcuts(self) -> "Taps":
        return Taps(self._model, shortcuts=False, split=self._split)

    def generalised(self, ambiguous: set[nn.Module], bypassed: set[Tensor]) -> "Taps | None":
        """Taps with the general one a level further out wherever these failed, if there is room."""
        parents = {child: m for m in self._model.modules() for child in m.children()}
        failed = ambiguous | {
            module for module, tap in self._taps.items() if not bypassed.isdisjoint(tap.params)
        }
        split = set(self._split)
        for module in failed:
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
        """Layers whose names say that they read one input go together. The others stand alone."""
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
        """`inside` a general tap, only frozen layers have taps of their own."""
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
    """Containers such as ModuleList have no forward."""
    return type(module).forward is not nn.Module.forward


def _needs_general_tap(module: nn.Module) -> bool:
    """Whether the module itself uses a trainable parameter that no linear tap can see."""
    return peft.hides_its_parameters(module) or (_is_called(module) and _holds_trainable(module))


def _holds_trainable(module: nn.Module) -> bool:
    return any(param.requires_grad for param in module.parameters(recurse=False)) or any(
        _holds_trainable(child) for child in module.children() if not _is_called(child)
    )
