import itertools

import pytest
import torch

from gramkernels import backend_for
from gramkernels.layers.attention import Packing, causal_attention, has_attention_kernel
from tests.support.layers import TOLERANCE, assert_same_gradients

BOUNDS = [0, 1, 1, 34, 50, 211]


def plain(q, k, v, scale, window=None, cap=None):
    """One dense mask over the whole row."""
    owners = torch.tensor(
        [i for i, (a, b) in enumerate(itertools.pairwise(BOUNDS)) for _ in range(a, b)]
    )
    gaps = torch.arange(len(q))[:, None] - torch.arange(len(q))
    seen = (owners[:, None] == owners) & (gaps >= 0) & (gaps < (window or len(q)))
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1).transpose(0, 1) for t in (k, v))
    scores = scale * q.transpose(0, 1) @ k.mT
    scores = cap * (scores / cap).tanh() if cap else scores
    return (scores.where(seen, -torch.inf).softmax(2) @ v).transpose(0, 1)


def check(device, dtype, heads, key_heads, size, scale, slack=1, **limits):
    inputs = [torch.randn(211, n, size).to(device, dtype) for n in (heads, key_heads, key_heads)]
    packing = Packing(torch.tensor(BOUNDS), 211)
    assert_same_gradients(
        lambda *qkv: causal_attention(*qkv, packing, scale, **limits),
        lambda *qkv: plain(*qkv, scale, **limits),
        inputs,
        slack * TOLERANCE[dtype],
    )
    return has_attention_kernel(*inputs[:2], **limits)


@pytest.mark.parametrize(("heads", "key_heads", "size"), [(1, 1, 1), (6, 2, 64), (3, 3, 21)])
@pytest.mark.parametrize("scale", [0.1, 5.0])
def test_matches_float64(device, heads, key_heads, size, scale):
    # Scores reach 150 here. The Triton kernels form them again, so their last bit, 2e-5, counts.
    again = scale > 1 and backend_for(torch.empty(0, device=device)) == "triton"
    check(device, torch.float32, heads, key_heads, size, scale, 3 if again else 1)


@pytest.mark.parametrize(
    ("dtype", "size", "limits"),
    [
        (torch.float32, 128, {"window": 40}),
        (torch.float32, 256, {"cap": 2.0}),
        (torch.bfloat16, 64, {"window": 70, "cap": 30.0}),
        (torch.bfloat16, 128, {}),
        (torch.bfloat16, 256, {"window": 2}),
        (torch.float16, 80, {"window": 300}),
    ],
)
def test_windows_caps_and_types(triton_device, dtype, size, limits):
    assert check(triton_device, dtype, 2, 1, size, size**-0.5, **limits)


def test_known_rows_may_be_filled_in_afterwards(isa):
    inputs = [torch.randn(211, n, 16) for n in (6, 2, 2)]
    packing, spans = Packing(torch.tensor(BOUNDS), 211), list(itertools.pairwise(BOUNDS))
    known = [2 * (end - start) // 3 for start, end in spans]

    def filled(*qkv):
        out, whole = causal_attention(*qkv, packing, 0.2, known=known), plain(*inputs, 0.2)
        for (start, _), count in zip(spans, known, strict=True):
            out.data[start : start + count] = whole[start : start + count]
        return out

    assert_same_gradients(filled, lambda *qkv: plain(*qkv, 0.2), inputs, TOLERANCE[torch.float32])
    with pytest.raises(ValueError, match="known: expected a count of rows for each document"):
        causal_attention(*inputs, packing, 0.2, known=[1])


def test_a_cpu_takes_plain_torch_for_a_window(isa):
    assert not check(isa, torch.float32, 2, 1, 8, 0.3, window=9, cap=2.0)


def test_bad_input():
    q, packing = torch.ones(4, 3, 2), Packing(torch.tensor([0, 4]), 4)
    with pytest.raises(ValueError, match="a multiple of k's heads"):
        causal_attention(q, q[:, :2], q[:, :2], packing, 1.0)
    with pytest.raises(ValueError, match=r"q: expected shape \(4, "):
        causal_attention(q[:3], q[:3], q[:3], packing, 1.0)
    with pytest.raises(ValueError, match="last entry of 4"):
        Packing(torch.tensor([0, 5]), 4)
