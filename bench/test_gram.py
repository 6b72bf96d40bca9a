import pytest
import torch

import gramkernels


@pytest.mark.parametrize(("n", "width"), [(32, 4_000_000), (257, 300_001), (2048, 8192)])
def test_gram(compare, n, width):
    f = torch.randn(n, width)
    einsum = {"einsum": lambda: torch.einsum("nd,md->nm", f, f)}
    compare(
        "gram",
        f"N{n}-D{width}",
        lambda: gramkernels.gram(f),
        einsum,
        exact=f.double() @ f.double().T,
    )
