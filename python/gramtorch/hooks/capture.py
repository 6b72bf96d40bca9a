"""The Gram of a batch, from the backward pass that the user makes anyway."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import gramkernels
from gramtorch.hooks.running import RunningGram
from gramtorch.models import structure
from gramtorch.models.patching import replaced
from gramtorch.passes.gradients import Block, Factors, Schema, formed
from gramtorch.passes.watching import watch_output, weight_sides
from gramtorch.preconditioners import PrecondSource, resolve
from gramtorch.preconditioners.frozen import IDENTITY, transform


@contextmanager
def capture(
    model: nn.Module, *, precond: PrecondSource = "identity", cu_seqlens: Tensor | None = None
) -> Iterator["Capture"]:
    """Watch one forward and one backward pass. Afterwards, `.gram` is the batch's (B, B) Gram.

    g_i is example i's share of the gradient of whatever was differentiated, so the shares add up to
    it. Hooks only watch: gradients and random numbers are as they would have been. A compiled
    model runs eagerly.

    Args:
        precond: a fixed one, as `gram` takes them: none that is estimated from documents.
        cu_seqlens: the B + 1 bounds of the examples in a packed row. By default they are read
            from the model's `cu_seq_lens_q` or `position_ids`.
    """
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Code that is already compiled would skip the hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        found = Capture(structure.unwrap(model), precond, cu_seqlens, stack)
        yield found
    found.finish()


def _packed_bounds(arguments: dict[str, Any]) -> list[int] | None:
    """Return the bounds of the examples in a padding-free batch, as transformers finds them."""
    if (bounds := arguments.get("cu_seq_lens_q")) is not None:
        return bounds.tolist()
    positions = arguments.get("position_ids")
    if positions is None or arguments.get("attention_mask") is not None or positions.ndim != 2:
        return None
    rows = arguments.get("input_ids", positions)
    if len(positions) != 1 or (rows is not None and len(rows) != 1):
        return None
    starts = (positions[0].diff() != 1).nonzero()[:, 0] + 1
    return [0, *starts.tolist(), positions.shape[1]] if len(starts) else None


class Capture:
    """`inputs` has the arguments of the forward pass, and `gram` its Gram once that is known."""

    def __init__(
        self, model: nn.Module, precond: PrecondSource, cu_seqlens: Tensor | None, stack: ExitStack
    ) -> None:
        params = structure.trainable(model)
        source = resolve(model, precond, params)
        if isinstance(source, str):
            raise ValueError(
                f"precond: expected a fixed one, got {source!r}. Use fit_preconditioner."
            )
        self._schema = Schema(params, set(params.values()))
        self._device = self._schema.like.device
        self._roots = source.bind(self._schema)
        self._bounds = None if cu_seqlens is None else cu_seqlens.tolist()
        self.inputs: tuple[Any, dict[str, Any]] | None = None
        self._shape: tuple[int, ...] = ()
        self._uses: dict[Tensor, list[Factors | Tensor]] = defaultdict(list)
        self._norms: dict[str, Tensor] = {}
        self._sums = RunningGram(self._schema.like.new_empty(0, dtype=self._schema.dtype))
        self._splits: dict[tuple[int, ...], list[int] | None] = {}
        self._problem: str | None = None
        self._replaying = False
        self._narrow = False
        stack.enter_context(model.register_forward_pre_hook(self._on_model, with_kwargs=True))
        for module in model.modules():
            own = module._parameters
            if own and any(p is not None and p.requires_grad for p in own.values()):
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
        """Check that the examples' gradients add up, and raise any problem that was seen.

        Problems wait until now, so that the user's backward pass is never cut short.
        """
        self._uses.clear()
        if self._problem or self._norms:
            gram = self.gram
            total = (
                torch.cat([own.to(gram).flatten() for own in self._norms.values()]).square().sum()
            )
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
        if self._bounds is None:
            self._bounds = _packed_bounds(kwargs)
        leaves = pytree.tree_leaves((kwargs.get("input_ids"), args, kwargs))
        self._shape = next((tuple(t.shape) for t in leaves if isinstance(t, Tensor) and t.ndim), ())

    def _on_module(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if self._replaying:
            return
        x, rest = (args[0], args[1:]) if args else (None, ())
        others = (rest or kwargs) and any(isinstance(v, Tensor) for v in (*rest, *kwargs.values()))
        if isinstance(x, Tensor) and not others:
            watch_output(output, partial(self._on_signal, module, [x.detach()], rest, kwargs))

    def _on_signal(
        self, module: Any, kept: list[Tensor], rest: Any, kwargs: Any, dy: Tensor
    ) -> None:
        if not kept:
            self._problem = "expected one backward pass, got several"
            return
        x = kept.pop()
        self._narrow |= dy.itemsize < 4
        rows = x.shape[:-1] if x.is_floating_point() else x.shape
        if rows not in self._splits:
            self._splits[rows] = self._rows(rows)
        if (bounds := self._splits[rows]) is None:
            self._problem = (
                f"the examples cannot be told apart in a {type(module).__name__}'s input"
            )
        elif structure.is_stock_linear(module.__class__):
            sides = weight_sides(module, x.to(self._device), dy.to(self._device))
            weight, bias = module.weight, module.bias
            if weight.requires_grad:
                self._uses[weight].append(Factors(*sides, bounds))
            if bias is not None and bias.requires_grad:
                dy = dy.to(self._device).reshape(bounds[-1], -1)
                self._uses[bias].append(Factors(dy.new_ones(len(dy), 1), dy, bounds))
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
        """Run a norm, an embedding or a convolution again on each example alone."""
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
            stacked = torch.stack([grad.to_dense() for grad in grads])
            stacked = stacked.to(self._device, self._schema.dtype)
            self._uses[param].append(stacked.view(-1, *self._schema.blocks[param].shape))

    def _on_gradient(self, block: Block, gradient: Tensor | None) -> None:
        """Add a parameter's part of the Gram. All its uses have been differentiated by now."""
        uses = self._uses.pop(block.param, [])
        if self._problem or gradient is None:
            return
        if not uses or block.name in self._norms:
            self._problem = f"{block.name} gets a gradient from outside its own module, or twice"
            return
        held: Any = uses[0]
        if len(uses) > 1:
            factored = all(isinstance(use, Factors) for use in uses)
            held = Factors.total(uses) if factored else sum(map(formed, uses))  # type: ignore[arg-type]
        whole = (gradient.detach() if gradient.requires_grad else gradient).to(self._device)
        whole, root = whole.to_dense() if whole.is_sparse else whole, self._roots.of(block)
        if root is not IDENTITY:
            try:
                self._roots.check(block, held)
            except ValueError as error:
                self._problem = str(error)
            held, whole = transform(root, held), transform(root, whole.reshape(1, *block.shape))
            whole = whole if root.diag is None else whole * root.diag.sqrt()
        # By row: one norm over 50M entries is 1% off in float32.
        self._norms[block.name] = torch.linalg.vector_norm(whole, dim=-1, dtype=self._schema.dtype)
        if isinstance(held, Factors):
            self._sums.add_layer(held.right, held.left, held.bounds, root.diag)
        else:
            diag = None if root.diag is None else root.diag.flatten()
            self._sums.add(gramkernels.gram(held.flatten(1), precond=diag))
