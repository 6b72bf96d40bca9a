"""The ops as torch sees them: opcheck, torch.compile and autograd."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gramkernels as gk
from tests.support.layers import error, psd

CU, CU2 = torch.tensor([0, 2, 2, 5]), torch.tensor([0, 1, 5])


def symmetric(matrix):
    return (matrix + matrix.mT) / 2


# name: (function, the shapes of its inputs). "p" marks a positive input, "k" a definite one.
CASES = {
    "gram": (lambda f, g, p: gk.gram(f, g, precond=p) + gk.gram(f), [(3, 4), (3, 4), ("p", 4)]),
    "lora_gram": (
        lambda x, dy, a, b, p, k: gk.lora_gram(
            x, dy, a, b, CU, scale=2.0, precond=(p, gk.Kron(symmetric(k))), other=(x, dy, CU2)
        ),
        [(5, 4), (5, 3), (2, 4), (3, 2), ("p", 2, 4), ("k", 3)],
    ),
    "lora_features": (
        lambda x, dy, a, b, k, p: gk.lora_features(
            x, dy, a, b, precond=(gk.Kron(right=symmetric(k)), p)
        ),
        [(2, 3, 4), (2, 3, 3), (2, 4), (3, 2), ("k", 4), ("p", 3, 2)],
    ),
    "linear_gram": (
        lambda x, dy, p, total: gk.linear_gram(x, dy, CU, precond=p, accumulate=total.clone()),
        [(5, 4), (5, 3), ("p", 3, 4), (3, 3)],
    ),
    "linear_features": (
        lambda x, dy, k: gk.linear_features(x, dy, CU, precond=gk.Kron(symmetric(k))),
        [(5, 4), (5, 3), ("k", 3)],
    ),
    "linear_diagonal": (lambda x, dy: gk.linear_diagonal(x, dy, CU), [(5, 4), (5, 3)]),
    "ridge_solve": (lambda k, p: gk.ridge_solve(symmetric(k)[None], p), [("k", 4), ("p", 2)]),
    "ridge_path": (
        lambda k, p: gk.ridge_path(symmetric(k), [[0, 3], [2]], p),
        [("k", 4), ("p", 2)],
    ),
}


def inputs(name, dtype):
    def make(first, *rest):
        if first == "k":
            return psd(*rest) + torch.eye(*rest)
        return torch.rand(rest) + 0.5 if first == "p" else torch.randn(first, *rest)

    torch.manual_seed(0)
    return [make(*shape).to(dtype).requires_grad_() for shape in CASES[name][1]]


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "gramkernels":
                calls.append((op, args))
            return op(*args, **(kwargs or {}))

    with Record():
        CASES[name][0](*inputs(name, torch.float32))
    op, args = calls[0]
    assert op == getattr(torch.ops.gramkernels, name).default
    args = [a.detach().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a for a in args]
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    assert torch.autograd.gradcheck(CASES[name][0], inputs(name, torch.float64))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole_with_gradients(name, dynamic):
    torch.compiler.reset()
    function, exact, single = (
        CASES[name][0],
        inputs(name, torch.float64),
        inputs(name, torch.float32),
    )
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    actual, expected = compiled(*single), function(*exact)
    assert error(actual, expected) < 1e-5
    actual.square().sum().backward()
    expected.square().sum().backward()
    assert max(error(a.grad, b.grad) for a, b in zip(single, exact, strict=True)) < 1e-4


def test_opcheck_with_out():
    args = torch.empty(3, 12), torch.randn(5, 4), torch.randn(5, 3), CU
    results = torch.library.opcheck(torch.ops.gramkernels.linear_features_into.default, args)
    assert set(results.values()) == {"SUCCESS"}


def test_compiles_with_inductor():
    function, args = CASES["lora_gram"][0], inputs("lora_gram", torch.float32)
    with torch.no_grad():
        assert error(torch.compile(function, fullgraph=True)(*args), function(*args)) < 1e-6


def test_gradients_at_repeated_eigenvalues():
    eye = torch.eye(3, dtype=torch.float64, requires_grad=True)
    x, dy, _ = inputs("linear_features", torch.float64)
    assert torch.autograd.gradcheck(lambda k: CASES["linear_features"][0](x, dy, k), [eye])
    assert torch.autograd.gradcheck(lambda k: gk.ridge_solve(symmetric(k)[None], 1.0), [eye])


def test_second_derivatives_are_refused():
    f = torch.randn(2, 3, requires_grad=True)
    (grad,) = torch.autograd.grad(gk.gram(f).square().sum(), f, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


def test_the_ops_import_torch_alone():
    code = (
        "import sys, torch, gramkernels; gramkernels.gram(torch.ones(2, 2));"
        "print(sorted({'triton', 'transformers', 'peft', 'gramtorch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("name", CASES)
def test_freed_storage_is_refused(name):
    """FSDP leaves its weights like this."""
    for i in range(len(CASES[name][1])):
        arguments = [tensor.detach() for tensor in inputs(name, torch.float32)]
        if CASES[name][1][i][0] != "k" and (name, i) != ("linear_gram", 3) and "ridge" not in name:
            arguments[i].untyped_storage().resize_(0)
            with pytest.raises(ValueError, match="whose storage was freed"):
                CASES[name][0](*arguments)
    (matrix := torch.eye(4)).untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="whose storage was freed"):
        gk.ridge_path(matrix, [[0]], 1.0)


def test_a_step_refuses_tensors_with_no_memory():
    shapes = [(2, 4), (3, 2)] * 3
    with torch._subclasses.FakeTensorMode():
        fakes = [torch.ones(shape) for shape in shapes]
    freed = [torch.ones(shape) for shape in shapes]
    freed[3].untyped_storage().resize_(0)
    for tensors in fakes, freed:
        with pytest.raises(ValueError, match=r"layers\[0\]: expected a tensor with memory"):
            gk.riemannion_step([gk.Layer(*tensors, 0.1)])


def test_out_may_lie_beside_an_argument_but_not_on_it():
    memory = torch.randn(2, 4, 128)
    x, dy = memory[0].view(4, 8, 16), torch.randn(4, 8, 8)
    assert error(gk.linear_features(x, dy, out=memory[1]), (dy.mT @ x).flatten(1)) < 1e-6
    with pytest.raises(ValueError, match="out: expected memory of its own"):
        gk.linear_features(x, dy, out=memory[0])


@pytest.mark.parametrize("name", CASES)
def test_forward_mode_is_refused(name):
    arguments = [tensor.detach() for tensor in inputs(name, torch.float32)]
    for i, own in enumerate(arguments):

        def of_one(tensor, i=i):
            return CASES[name][0](*arguments[:i], tensor, *arguments[i + 1 :])

        with pytest.raises(ValueError, match="no forward-mode tangent"):
            torch.func.jvp(of_one, (own,), (own,))
