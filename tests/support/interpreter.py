"""Changes to Triton's interpreter: a GPU's bfloat16, and less of its own overhead."""

import dataclasses
import functools

import numpy as np
import torch


def mend_interpreter(patch):
    """Give Triton's interpreter a GPU's bfloat16, so that the true 16-bit paths run in it."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from gramkernels.backends.gpu import launch

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def create_dot(self, a, b, *rest, original=InterpreterBuilder.create_dot):
        return original(self, widen(a), widen(b), *rest)

    def cast_impl(self, source, to, original=InterpreterBuilder.cast_impl):
        if to.scalar == tl.bfloat16 and source.dtype.scalar.is_floating():
            rounded = torch.tensor(widen(source).data).bfloat16()
            return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        return original(self, widen(source), to)

    patch.setattr(InterpreterBuilder, "create_dot", create_dot)
    patch.setattr(InterpreterBuilder, "cast_impl", cast_impl)
    patch.setattr(launch, "half_operands", True)
    _skip_idle_work(patch)


def _skip_idle_work(patch):
    """Leave out the half of the interpreter's time that has no effect on a kernel."""
    import triton.language as tl
    from triton.runtime import interpreter

    # It tests each integer operation for overflow, and throws the result away unless it debugs.
    builder = interpreter.interpreter_builder
    idle = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    patch.setattr(builder, "options", idle)
    # It patches the whole language again at each call of a device function.
    patched, patch_language = set(), interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__

    def once_per_module(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)
        return None

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    patch.setattr(interpreter, "_patch_lang", once_per_module)
    patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    # It makes and validates a new type for every intermediate value.
    block_type, known = tl.core.block_type, {}

    def initialise(self, element_ty, shape, original=block_type.__init__):
        key = str(element_ty), *(getattr(size, "value", size) for size in shape)
        if key not in known:
            original(self, element_ty, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key])

    patch.setattr(block_type, "__init__", initialise)
    # It builds its table of numpy's types at each operation.
    numpy_type = functools.cache(interpreter._get_np_dtype)
    pointer = np.dtype(np.uint64)
    patch.setattr(
        interpreter,
        "_get_np_dtype",
        lambda t: pointer if t.scalar.is_ptr() else numpy_type(t.scalar),
    )
