import importlib.util

import pytest
import torch

import gramkernels
from bench import baselines

# documents, subsets, their size, ridges
CASES = [(1024, 96, 32, 13), (4096, 512, 32, 13), (2048, 4, 1024, 49), (1501, 40, 203, 25)]


def problem(n, count, size, ridges):
    """A Gram whose eigenvalues fall as a power law, over ten orders of magnitude of λ₀."""
    torch.manual_seed(0)
    gram = gramkernels.gram(torch.randn(n, n) * torch.arange(1, n + 1) ** -0.5)
    subsets = torch.stack([torch.randperm(n)[:size] for _ in range(count)])
    return gram, subsets, torch.logspace(-5, 5, ridges, dtype=torch.float64)


def himalaya(blocks, lambda0):
    """Its path solver takes one ridge a target, so each λ is a target of ones."""
    from himalaya.backend import set_backend
    from himalaya.kernel_ridge import solve_kernel_ridge_eigenvalues

    set_backend("torch")
    ones = torch.ones(blocks.shape[1], len(lambda0), dtype=torch.float64)
    paths = [
        solve_kernel_ridge_eigenvalues(b, ones, lambda0 * b.diag().mean()) for b in blocks.double()
    ]
    return torch.stack(paths).mT


WAYS = {
    "each": baselines.ridge_each,
    "batched solves": baselines.ridge_solves,
    "eigh": baselines.ridge_eigh,
}
if importlib.util.find_spec("himalaya"):
    WAYS["himalaya"] = himalaya


@pytest.mark.parametrize("case", CASES, ids=str)
def test_path(compare, case):
    gram, subsets, lambda0 = problem(*case)

    def through(solve):
        return lambda: baselines.ridge_scores(
            gram, subsets, solve(baselines.blocks_of(gram, subsets), lambda0)
        )

    others = {name: through(solve) for name, solve in WAYS.items()}
    exact = (
        baselines.ridge_solves(baselines.blocks_of(gram, subsets), lambda0) @ gram.double()[subsets]
    )
    name = "N{}-K{}-S{}-L{}".format(*case)
    compare(
        "ridge_path",
        name,
        lambda: gramkernels.ridge_path(gram, subsets, lambda0),
        others,
        exact=exact,
    )


@pytest.mark.parametrize("case", CASES[1::2], ids=str)
def test_solve(compare, case):
    gram, subsets, lambda0 = problem(*case)
    blocks = baselines.blocks_of(gram, subsets)
    others = {name: lambda solve=solve: solve(blocks, lambda0) for name, solve in WAYS.items()}
    name = "K{1}-S{2}-L{3}".format(*case)
    compare("ridge_solve", name, lambda: gramkernels.ridge_solve(blocks, lambda0), others)
