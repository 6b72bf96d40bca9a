"""A stand-in accelerator, "sim", whose tensors lie in host memory.

Like a GPU, it refuses to mix its tensors with the CPU's, and it takes the Triton kernels, which run
in the interpreter. It counts kernels, and the calls that would make the host wait. It has no
streams and no NCCL. torch cannot forget a device, so it is installed only in a process of its own.
"""

import contextlib
import functools
import traceback
from collections import Counter

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

aten = torch.ops.aten
kernels, waits = Counter(), Counter()
#: What the device lacks, as Apple's does: torch.float64, or the name of an op.
lacking = set()

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_linalg_eigh", "_linalg_svd"}
_INDEXING = {"index", "index_put_", "_index_put_impl_", "index_put"}
_FREE = {
    "empty",
    "empty_strided",
    "resize_",
    "_local_scalar_dense",
    "_unsafe_view",
    "_reshape_alias",
}
_libraries = []


class _Module(backend_registration._DummyBackendModule):
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    synchronize = staticmethod(lambda device=None: None)
    device = staticmethod(lambda device: contextlib.nullcontext())


def is_sim(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def on_host(tensor):
    """A CPU tensor on the same memory."""
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    storage = getattr(tensor.untyped_storage(), "host", view.untyped_storage())
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _point(tensor, host, storage=None):
    if host.dtype in lacking:
        raise TypeError(f"sim has no {host.dtype}")
    if storage is None:
        own = host.untyped_storage()
        place = own.data_ptr(), torch.device("sim", 0), own.nbytes()
        storage = torch._C._construct_storage_from_data_pointer(*place)
        storage.host = own
    layout = storage, host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, *layout)
    return tensor


def _wait(name):
    frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    caller = next(f for f in frames if "/torch/" not in f.filename and f.filename != __file__)
    waits[f"{name} at {caller.filename}:{caller.lineno}"] += 1


def _check_and_count(op, args, kwargs, values):
    name = op._schema.name.removeprefix("aten::")
    if name in lacking:
        raise NotImplementedError(f"sim has no {name}")
    if name == "copy_":
        if is_sim(args[0]) == is_sim(args[1]):
            kernels[name] += 1
        elif not (args[2:] == (True,) or kwargs.get("non_blocking")):
            _wait("a copy")
        return
    indices = [i for i in args[1] if i is not None] if name in _INDEXING else []
    for value in values:
        strays = isinstance(value, torch.Tensor) and not is_sim(value) and value.ndim
        if strays and not any(value is index for index in indices):
            raise RuntimeError(f"Expected all tensors on one device, got sim:0 and cpu in {op}")
    if name in _WAITS or any(not is_sim(i) or i.dtype == torch.bool for i in indices):
        _wait(name)
    if not op.is_view and name not in _FREE:
        kernels[name] += 1


def _run(op, *args, **kwargs):
    values, structure = pytree.tree_flatten((args, kwargs))
    _check_and_count(op, args, kwargs, values)
    # The dispatcher unwraps numbers that stand for tensors, and only the packet takes them back.
    pairs = zip(args, op._schema.arguments, strict=False)
    if any(isinstance(v, int | float) and str(a.type) == "Tensor" for v, a in pairs):
        call = op.overloadpacket
    else:
        call = op
    given, storages = {}, {}

    def down(value):
        if isinstance(value, torch.device) and value.type == "sim":
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        host = on_host(value) if is_sim(value) else value
        given[id(host)] = value
        if host is not value:
            storages[host.untyped_storage()._cdata] = value.untyped_storage()
        return host

    def up(host):
        if id(host) in given and op._schema.is_mutable:
            tensor = given[id(host)]
            layouts = [(t.shape, t.stride(), t.data_ptr()) for t in (tensor, host)]
            return tensor if layouts[0] == layouts[1] else _point(tensor, host)
        empty = torch._C._acc.create_empty_tensor((0,), host.dtype)
        return _point(empty, host, storages.get(host.untyped_storage()._cdata))

    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        args, kwargs = pytree.tree_unflatten([down(value) for value in values], structure)
        return pytree.tree_map_only(torch.Tensor, up, call(*args, **kwargs))


def _autocast(op, *args, **kwargs):
    dtype = torch.get_autocast_dtype("sim")
    with torch.autocast("sim", enabled=False):
        return op(
            *(a.to(dtype) if is_sim(a) and a.is_floating_point() else a for a in args), **kwargs
        )


def _launch(run, plan, kernel, grid, args, constants):
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if plan.device.type == "sim":
        assert all(map(is_sim, tensors)), f"a CPU tensor in a launch of {plan.name}"
        kernels[f"triton {plan.name}"] += 1
    with torch._C.DisableTorchFunction():
        run(plan, kernel, grid, [on_host(arg) if is_sim(arg) else arg for arg in args], constants)


def install():
    backend_registration._setup_privateuseone_for_python_backend("sim", _Module())
    ops, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([ops, fallbacks])
    names = {*torch._C._dispatch_get_registrations_for_dispatch_key("CPU"), "aten::copy_"}
    for full in sorted(name for name in names if name.startswith("aten::")):
        name, _, overload = full.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, name, None), overload or "default", None)
        if op is not None and name not in ("set_", "_fused_sdp_choice"):
            ops.impl(op, functools.partial(_run, op), "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in "linear", "matmul", "mm", "bmm", "addmm", "scaled_dot_product_attention":
        op = getattr(aten, name).default
        ops.impl(op, functools.partial(_autocast, op), "AutocastPrivateUse1")

    torch.accelerator.empty_cache = lambda: None

    from gramkernels.backends import selection
    from gramkernels.backends.gpu import launch

    selection._DEFAULTS["sim"] = "triton"
    launch.run = functools.partial(_launch, launch.run)
