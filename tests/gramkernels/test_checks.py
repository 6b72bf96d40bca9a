"""Bad input gets an error with the argument, the expected value and the actual one."""

import re

import pytest
import torch

import gramkernels as gk
from gramkernels import Kron

X, DY, A, B = torch.ones(6, 4), torch.ones(6, 3), torch.ones(2, 4), torch.ones(3, 2)
GOOD = {"x": X, "dy": DY, "a": A, "b": B, "cu_seqlens": torch.tensor([0, 2, 6])}
NAN = torch.tensor([[1.0, 0, 0], [0, 1, torch.nan], [0, torch.nan, 1]])

LORA = [
    ({"dy": DY[:5]}, "dy: expected shape (6, d_out), got (5, 3)"),
    ({"dy": DY.half()}, "dy: expected torch.float32, like the first argument, got torch.float16"),
    ({"x": X.long()}, "x: expected float32, bfloat16, float16 or float64, got torch.int64"),
    ({"x": X.tolist()}, "x: expected a tensor, got list"),
    ({"a": A.T}, "a: expected shape (r, 4), got (4, 2)"),
    ({"b": B.T}, "b: expected shape (3, 2), got (2, 3)"),
    ({"b": B.to("meta")}, "b: expected a tensor on cpu, got one on meta"),
    ({"scale": torch.nan}, "scale: expected a finite number, got nan"),
    ({"cu_seqlens": None}, "x (without cu_seqlens): expected shape (N, T, d_in), got (6, 4)"),
    ({"cu_seqlens": torch.tensor([0, 4, 2, 6])}, "never fall, got 2 after 4 at index 2"),
    ({"cu_seqlens": torch.tensor([0, 2, 7])}, "cu_seqlens: expected a last entry of 6"),
    ({"cu_seqlens": torch.tensor([0, 2, 5])}, "(the number of tokens), got 5"),
    ({"cu_seqlens": torch.tensor([-1, 6])}, "cu_seqlens: expected a first entry of 0, got -1"),
    ({"cu_seqlens": torch.tensor([0.0, 6])}, "cu_seqlens: expected integers, got torch.float32"),
    ({"cu_seqlens": torch.zeros(0).long()}, "cu_seqlens: expected N + 1 entries, got none"),
    ({"precond": A}, "precond: expected a pair (for a, for b), got a Tensor"),
    ({"precond": (A, "adam")}, "precond[1]: expected a tensor, a Kron, a Root or None, got str"),
    ({"precond": (B, A)}, "precond[0]: expected shape (2, 4), got (3, 2)"),
    ({"precond": (A, -B)}, "precond[1]: expected finite values >= 0, got -1 (negative) at [0, 0]"),
    ({"precond": (A * torch.nan, B)}, "precond[0]: expected finite values >= 0, got NaN"),
    ({"precond": (Kron(torch.eye(4)), B)}, "precond[0].left: expected shape (2, 2), got (4, 4)"),
    ({"precond": (A, Kron(-torch.eye(3)))}, "semidefinite matrix, got the negative eigenvalue -1"),
    ({"precond": (A, Kron(torch.ones(3, 3).triu()))}, "precond[1].left: expected a symmetric"),
    ({"precond": (A, Kron(NAN))}, "precond[1].left: expected finite values, got NaN at [1, 2]"),
]
BLOCKS = [
    ({"other": X}, "other: expected (x2, dy2, cu_seqlens2), got Tensor"),
    ({"other": (DY, DY, GOOD["cu_seqlens"])}, "x2: expected shape (tokens, 4), got (6, 3)"),
    ({"other": (X, DY, torch.tensor([0, 9]))}, "cu_seqlens2: expected a last entry of 6"),
    ({"accumulate": torch.zeros(2, 3)}, "accumulate: expected shape (2, 2), got (2, 3)"),
    (
        {"accumulate": torch.zeros(2, 2).half()},
        "expected torch.float32 or wider, got torch.float16",
    ),
]
RIDGE = [
    ((torch.ones(2, 3), [[0]], 1), "gram: expected shape (2, 2), got (2, 3)"),
    ((NAN, [[0]], 1), "gram: expected finite values, got NaN at [1, 2]"),
    ((torch.eye(3), [[0], []], 1), "subsets[1]: expected at least one index, got an empty subset"),
    ((torch.eye(3), torch.zeros(1, 0).long(), 1), "subsets[0]: expected at least one index"),
    ((torch.eye(3), [[0], [1, 3]], 1), "subsets[1]: expected indices from 0 to 2, got 3"),
    ((torch.eye(3), [[-1]], 1), "subsets[0]: expected indices from 0 to 2, got -1"),
    ((torch.eye(3), [0, 1], 1), "subsets[0] (a list of indices): expected shape (S,), got ()"),
    ((torch.eye(3), [[0.5]], 1), "expected integers, got torch.float32"),
    ((torch.eye(3), torch.eye(3).bool(), 1), "subsets: expected integers, got torch.bool"),
    ((torch.eye(3), [[0]], [1, -2]), "lambda0: expected finite values >= 0, got -2"),
    ((-torch.eye(3), [[0]], 1), "gram: expected positive semidefinite blocks, got the eigenvalue"),
    ((torch.ones(3, 3).triu(), [[0, 1]], 1), "gram: expected symmetric blocks"),
]


@pytest.fixture(params=["cpu", "reference"], autouse=True)
def _backend(request):
    with gk.use_backend(request.param):
        yield


def raises(message):
    return pytest.raises((ValueError, TypeError), match=re.escape(message))


@pytest.mark.parametrize(("change", "message"), LORA)
@pytest.mark.parametrize("op", [gk.lora_gram, gk.lora_features])
def test_lora(op, change, message):
    with raises(message):
        op(**GOOD | change)


@pytest.mark.parametrize(("change", "message"), BLOCKS)
def test_blocks(change, message):
    with raises(message):
        gk.lora_gram(**GOOD | change)
    with raises(message):
        gk.linear_gram(X, DY, GOOD["cu_seqlens"], **change)


@pytest.mark.parametrize("op", [gk.linear_gram, gk.linear_features])
def test_linear(op):
    with raises("precond: expected shape (3, 4), got (4, 3)"):
        op(X[None], DY[None], precond=torch.ones(4, 3))
    with raises("precond: expected finite values >= 0, got -1"):
        op(X[None], DY[None], precond=-torch.ones(3, 4))


def test_gram():
    with raises("g: expected shape (M, 4), got (6, 3)"):
        gk.gram(X, DY)
    with raises("precond: expected finite values >= 0, got -1"):
        gk.gram(X, precond=-X[0])


@pytest.mark.parametrize(("args", "message"), RIDGE)
def test_ridge_path(args, message):
    with raises(message):
        gk.ridge_path(*args)


def test_ridge_solve():
    with raises("blocks: expected shape (K, S, 2), got (1, 2, 3)"):
        gk.ridge_solve(torch.ones(1, 2, 3), 1)
    with raises("blocks: expected finite values, got NaN at [0, 1, 2]"):
        gk.ridge_solve(NAN[None], 1)


def test_the_registered_op_checks_too():
    with raises("cu_seqlens: expected a last entry of 6"):
        torch.ops.gramkernels.lora_gram(X, DY, A, B, torch.tensor([0, 1 << 40]))
