"""Registers ops under `torch.ops.gramkernels`, each with a fake kernel and a gradient."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gramkernels.backends.interface import Kernels
from gramkernels.backends.selection import kernels_for
from gramkernels.checks import check_float, check_memory, overlaps, result_dtype

_library = torch.library.Library("gramkernels", "DEF")
_TAGS = [torch.Tag.pt2_compliant_tag]


class Call(Protocol):
    """One call of an op. The constructor takes the arguments in the schema's order."""

    schema: ClassVar[str]

    def shape(self) -> Sequence[int]:
        """Check all that does not depend on values, and return the shape of the result."""

    def reference(self) -> Tensor:
        """The result in differentiable plain torch."""

    def run(self, kernels: Kernels) -> Tensor:
        """The result from a back end's kernels."""


_calls: dict[str, Callable[..., Call]] = {}


def register(call_type: Any) -> Callable[..., Tensor]:
    """Define the op that a `Call` class describes. Its only non-tensor argument may be a float."""
    name = call_type.schema.partition("(")[0]
    _calls[name] = call_type

    def run(*args: Any) -> Tensor:
        _check_memory(name, args)
        call = call_type(*args)
        kernels = _kernels(call.shape(), args[0])
        return call.run(kernels) if kernels else _reference(call, args[0]).contiguous()

    def fake(*args: Any) -> Tensor:
        return args[0].new_empty(call_type(*args).shape(), dtype=result_dtype(args[0]))

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.numbers = {i: value for i, value in enumerate(inputs) if isinstance(value, float)}
        ctx.save_for_backward(*(None if i in ctx.numbers else v for i, v in enumerate(inputs)))

    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad) if needed]
        grads = torch.ops.gramkernels._gradients(
            name, grad, ctx.saved_tensors, [*ctx.numbers], [*ctx.numbers.values()], wanted
        )
        found = dict(zip(wanted, grads, strict=True))
        return tuple(found.get(i) for i in range(len(ctx.needs_input_grad)))

    _library.define(call_type.schema, tags=_TAGS)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gramkernels::{name}", fake, lib=_library)
    torch.library.register_autograd(
        f"gramkernels::{name}", backward, setup_context=save, lib=_library
    )
    return getattr(torch.ops.gramkernels, name).default


def register_into(call_type: Any) -> Callable[..., None]:
    """Define an op's twin that writes to a first argument `out`, which its `run` also takes."""
    name, _, arguments = call_type.schema.removesuffix(" -> Tensor").partition("(")

    def check(out: Tensor, *args: Any) -> None:
        check_float("out", out, call_type(*args).shape(), args[0].device)
        if out.dtype != result_dtype(args[0]):
            raise ValueError(f"out: expected {result_dtype(args[0])}, got {out.dtype}")

    def run(out: Tensor, *args: Any) -> None:
        call, kernels = call_type(*args), _kernels(out.shape, args[0])
        if kernels and out.stride(1) == 1 and out.stride(0) >= out.shape[1]:
            call.run(kernels, out)
        else:
            out.copy_(call.run(kernels) if kernels else _reference(call, args[0]))

    return register_mutating(f"{name}_into(Tensor(a!) out, {arguments} -> ()", check, run)


def register_mutating(
    schema: str, check: Callable[..., None], write: Callable[..., None]
) -> Callable[..., None]:
    """Define an op that writes to its first argument, and has no gradient."""
    name = schema.partition("(")[0]

    def run(out: Tensor, *args: Any) -> None:
        check(out, *args)
        tensors = _check_memory(name, (out, *args))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise ValueError("out: expected tensors that need no gradient, got one that does")
        if any(overlaps(out, tensor) for tensor in tensors[1:]):
            raise ValueError("out: expected memory of its own, got that of another argument")
        write(out, *args)
        torch.autograd.graph.increment_version(out)

    _library.define(schema, tags=_TAGS)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gramkernels::{name}", check, lib=_library)
    return getattr(torch.ops.gramkernels, name).default


def _check_memory(name: str, args: Sequence[Any]) -> list[Tensor]:
    """Check an op's tensors, also those in lists, and return them."""
    values = (value for arg in args for value in (arg if isinstance(arg, list) else (arg,)))
    tensors = [value for value in values if isinstance(value, Tensor)]
    for tensor in tensors:
        check_memory(name, tensor)
    return tensors


def _kernels(shape: Sequence[int], first: Tensor) -> Kernels | None:
    """Empty results take the reference, so that no kernel sees them."""
    kernels = kernels_for(first)
    return kernels if all(shape) else None


def _reference(call: Call, first: Tensor) -> Tensor:
    with torch.autocast(first.device.type, enabled=False):
        return call.reference()


def _gradients(
    name: str,
    grad: Tensor,
    tensors: list[Any],
    positions: list[int],
    numbers: list[float],
    wanted: list[int],
) -> list[Tensor]:
    """Differentiate a reference. As an op, it hides from tracing the loops over `cu_seqlens`."""
    args = list(tensors)
    for position, number in zip(positions, numbers, strict=True):
        args[position] = number
    # Inside an op the dispatcher has switched autograd off.
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
        torch.autocast(grad.device.type, enabled=False),
    ):
        for i in wanted:
            args[i] = args[i].detach().requires_grad_()
        result = _calls[name](*args).reference()
        inputs = [args[i] for i in wanted]
        if not result.requires_grad:
            return [tensor.new_zeros(tensor.shape) for tensor in inputs]
        grads = torch.autograd.grad(result, inputs, grad, materialize_grads=True)
    return [g.clone(memory_format=torch.contiguous_format) for g in grads]


def _fake_gradients(name: str, grad: Tensor, tensors: list[Any], *rest: Any) -> list[Tensor]:
    return [tensors[i].new_empty(tensors[i].shape) for i in rest[-1]]


_library.define(
    "_gradients(str name, Tensor grad, Tensor?[] tensors, int[] positions, float[] numbers, "
    "int[] wanted) -> Tensor[]"
)
_library.impl("_gradients", _gradients, "CompositeExplicitAutograd")
torch.library.register_fake("gramkernels::_gradients", _fake_gradients, lib=_library)
