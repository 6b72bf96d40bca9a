"""The Gram of a batch, from the backward pass that the user makes anyway."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import gramkernels
from gramkernels.checks import result_dtype
from gramtorch import anatomy
from gramtorch.gradients import Block, Factors, Schema
from gramtorch.passes.patching import replaced
from gramtorch.preconditioners import Precond, resolve

_PANEL_ENTRIES = 2_000_000  # They stay in the last-level cache.
_STOCK = ("Linear.forward", "Conv1D.forward")


@contextmanager
def capture(
    model: nn.Module, *, precond: Precond = "identity", cu_seqlens: Tensor | None = None
) -> Iterator["Capture"]:
    """Around one forward and one backward pass. Afterwards, `.gram` is the batch's (B, B) Gram.

    g_i is example i's share of the gradient of whatever was differentiated, so the shares add up to
    it. Hooks only watch: gradients and random numbers are as they would have been.

    Args:
        precond: a fixed one, as `gram` takes them: none that is estimated from documents.
        cu_seqlens: the B + 1 bounds of the examples in a packed row.
    """
    with ExitStack() as stack:
        found = Capture(anatomy.unwrap(model), precond, cu_seqlens, stack)
        yield found
    found.finish()


class Capture:
    """`inputs` has the arguments of the forward pass, and `gram` its Gram once that is known."""

    def __init__(
        self, model: nn.Module, precond: Precond, cu_seqlens: Tensor | None, stack: ExitStack
    ) -> None:
        source, params = resolve(model, precond), anatomy.trainable(model)
        if isinstance(source, str):
            raise ValueError(
                f"precond: expected a fixed one, got {source!r}. Use fit_preconditioner."
            )
        self._schema = Schema(params, set(params.values()))
        self._roots = source.bind(self._schema)
        self._bounds = None if cu_seqlens is None else cu_seqlens.tolist()
        self.inputs: tuple[Any, dict[str, Any]] | None = None
        self._shape: tuple[int, ...] = ()
        self._uses: dict[Tensor, list[Factors | Tensor]] = defaultdict(list)
        self._norms: dict[Tensor, Tensor] = {}
        self._sums = _Sums(self._schema)
        self._problem: str | None = None
        self._replaying = False
        self._narrow = False
        stack.enter_context(model.register_forward_pre_hook(self._on_model, with_kwargs=True))
        for module in model.modules():
            if any(p is not None and p.requires_grad for p in module._parameters.values()):
                stack.enter_context(module.register_forward_hook(self._on_module, with_kwargs=True))
        for block in self._schema:
            stack.enter_context(block.param.register_hook(partial(self._on_gradient, block)))

    @property
    def gram(self) -> Tensor:
        if self._problem:
            raise self._refusal()
        if (gram := self._sums.total()) is None:
            raise ValueError("capture: expected a forward and a backward pass, got no gradient")
        return gram

    def finish(self) -> None:
        """Problems wait until now, so that the user's backward pass is never cut short."""
        self._uses.clear()
        if self._problem or self._norms:
            gram = self.gram
            total = torch.stack([norm.to(gram) for norm in self._norms.values()]).sum()
            slack = (0.05 if self._narrow else 2e-3) * gram.diagonal().sqrt().sum() ** 2
            if (gram.sum() - total).abs() > slack:
                self._problem = "the examples' gradients do not add up to the batch's"
                raise self._refusal()

    def _refusal(self) -> ValueError:
        return ValueError(
            f"capture: {self._problem}. The gradients are whole. gram() takes any model."
        )

    def _on_model(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled():
            return
        if self.inputs is not None:
            self._problem = "expected one forward pass with gradients, got several"
        self.inputs = args, kwargs
        leaves = pytree.tree_leaves((kwargs.get("input_ids"), args, kwargs))
        self._shape = next((tuple(t.shape) for t in leaves if isinstance(t, Tensor) and t.ndim), ())

    def _on_module(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if self._replaying or not (isinstance(output, Tensor) and output.requires_grad):
            return
        x, rest = (args[0], args[1:]) if args else (None, ())
        if isinstance(x, Tensor) and not any(
            isinstance(v, Tensor) for v in (*rest, *kwargs.values())
        ):
            # A hook on a view is lost if the model then changes it in place.
            base = output._base
            whole = base is not None and base.numel() == output.numel() and output.is_contiguous()
            hook = partial(self._on_signal, module, [x.detach()], rest, kwargs, output.shape)
            (base if whole and base.requires_grad else output).register_hook(hook)  # type: ignore[union-attr]

    def _on_signal(
        self, module: Any, kept: list[Tensor], rest: Any, kwargs: Any, shape: Any, dy: Tensor
    ) -> None:
        if not kept:
            self._problem = "expected one backward pass, got several"
            return
        x, dy = kept.pop(), dy.detach().reshape(shape)
        self._narrow |= dy.itemsize < 4
        bounds = self._rows(x.shape[:-1] if x.is_floating_point() else x.shape)
        if bounds is None:
            self._problem = (
                f"the examples cannot be told apart in a {type(module).__name__}'s input"
            )
        elif anatomy.is_linear(module) and type(module).forward.__qualname__ in _STOCK:
            x, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
            sides = (x, dy) if anatomy.is_conv1d(module) else (dy, x)
            if module.weight.requires_grad:
                self._uses[module.weight].append(Factors(*sides, bounds))
            if module.bias is not None and module.bias.requires_grad:
                self._uses[module.bias].append(Factors(dy.new_ones(len(dy), 1), dy, bounds))
        else:
            self._replay(module, x, dy, rest, kwargs, bounds)

    def _rows(self, shape: tuple[int, ...]) -> list[int] | None:
        rows = math.prod(shape)
        if self._bounds is not None:
            return self._bounds if rows == self._bounds[-1] else None
        count = (self._shape or shape or (0,))[0]
        flattened = len(shape) == 1 and rows == math.prod(self._shape[:2])
        if not rows or not (shape[:1] == (count,) or flattened):
            return None
        return list(range(0, rows + 1, rows // count))

    def _replay(
        self, module: Any, x: Tensor, dy: Tensor, rest: Any, kwargs: Any, bounds: list[int]
    ) -> None:
        """A norm, an embedding or a convolution runs again on each example alone."""
        params = [p for p in module.parameters(recurse=False) if p.requires_grad]
        if self._bounds is None:
            pieces = zip(x.chunk(len(bounds) - 1), dy.chunk(len(bounds) - 1), strict=True)
        else:
            axis = int(len(x) != bounds[-1])
            pieces = zip(*(t.tensor_split(bounds[1:-1], axis) for t in (x, dy)), strict=True)
        if module.training and any(True for _ in module.buffers()):
            self._problem = f"a {type(module).__name__} has state, which mixes the examples"
            return
        copies = {param: nn.Parameter(param.detach()) for param in params}
        slots = [
            (module._parameters, n, copies[p]) for n, p in module._parameters.items() if p in copies
        ]
        dtype, rows = dy.dtype, []
        autocast = torch.autocast(x.device.type, dtype, enabled=dtype.itemsize < 4)
        devices = [x.device] if x.is_cuda else []
        watching = replaced([*slots, (vars(self), "_replaying", True)])
        with watching, torch.enable_grad(), autocast, torch.random.fork_rng(devices):
            for own, signal in pieces:
                output = module.forward(own, *rest, **kwargs)
                rows.append(
                    torch.autograd.grad(output, [*copies.values()], signal, materialize_grads=True)
                )
        for param, grads in zip(params, zip(*rows, strict=True), strict=True):
            stacked = torch.stack([grad.to_dense() for grad in grads]).to(self._schema.dtype)
            self._uses[param].append(stacked.view(-1, *self._schema.blocks[param].shape))

    def _on_gradient(self, block: Block, gradient: Tensor | None) -> None:
        """All uses of the parameter have been differentiated by now."""
        uses = self._uses.pop(block.param, [])
        if self._problem or gradient is None:
            return
        if not uses or block.param in self._norms:
            self._problem = f"{block.name} gets a gradient from outside its own module, or twice"
            return
        held: Any = uses[0]
        if all(isinstance(use, Factors) for use in uses):
            held = Factors.total(uses)  # type: ignore[arg-type]
        elif len(uses) > 1:
            held = sum(use.formed() if isinstance(use, Factors) else use for use in uses)
        root = self._roots.of(block)
        held = root.transform(held)
        whole = root.transform(gradient.detach().to_dense().reshape(1, *block.shape))
        diag = None if root.diag is None else root.diag.flatten()
        if isinstance(held, Factors):
            self._sums.add_factors(held, root.diag)
        else:
            self._sums.add(gramkernels.gram(held.flatten(1), precond=diag))
        whole = whole.flatten().to(self._schema.dtype)
        self._norms[block.param] = whole @ (whole if diag is None else whole * diag)


class _Sums:
    """A running Gram. Small gradients gather in a panel, and share one product."""

    def __init__(self, schema: Schema) -> None:
        self._like = schema.like.new_empty(0, dtype=schema.dtype)
        self._gram: Tensor | None = None
        self._panel: Tensor | None = None
        self._used = 0

    def add(self, term: Tensor) -> None:
        self._gram = term if self._gram is None else self._gram.add_(term.to(self._gram.device))

    def add_factors(self, held: Factors, diag: Tensor | None) -> None:
        x, dy, cu_seqlens = held.arguments()
        count, width = len(held.bounds) - 1, x.shape[1] * dy.shape[1]
        room, like = _PANEL_ENTRIES // count, self._like
        if width > room or x.device != like.device or result_dtype(x) != like.dtype:
            self.add(gramkernels.linear_gram(x, dy, cu_seqlens, precond=diag))
            return
        if self._used + width > room:
            self.total()
        if self._panel is None:
            self._panel = like.new_empty(count, room)
        out = self._panel[:, self._used : self._used + width]
        gramkernels.linear_features(x, dy, cu_seqlens, precond=diag, out=out)
        self._used += width

    def total(self) -> Tensor | None:
        if self._panel is not None and self._used:
            self.add(gramkernels.gram(self._panel[:, : self._used]))
            self._panel, self._used = None, 0
        return self._gram
