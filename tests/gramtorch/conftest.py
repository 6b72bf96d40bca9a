import pytest
import torch


@pytest.fixture(autouse=True)
def _on_the_gpu(request):
    """With a GPU, it is the default device, so the tests' models and tensors lie on it."""
    if not torch.cuda.is_available() or request.node.get_closest_marker("cpu"):
        yield
        return
    with torch.device("cuda", 0):
        yield
