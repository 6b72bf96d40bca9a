import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gramkernels as gk
from tests.support.layers import (
    DTYPES,
    KINDS,
    TOLERANCE,
    adapter,
    error,
    expected_gram,
    linear_gradients,
    lora_gradients,
    preconditioner,
    signals,
)

LENGTHS = [5, 0, 40, 1]


def lora_layer(d_in, d_out, rank, kind, dtype, device, lengths=LENGTHS):
    """Its signals, the bounds and its Gram."""
    x, dy, cu_seqlens = signals(lengths, d_in, d_out, dtype, device)
    a, b = adapter(rank, d_in, d_out, dtype, device)
    precond = tuple(preconditioner(kind, *factor.shape, dtype, device) for factor in (a, b))
    xa, dyb = (1.5 * x.to(a) @ a.T).to(dtype), (1.5 * dy.to(b) @ b).to(dtype)
    expected = expected_gram(lora_gradients(x, dy, cu_seqlens, a, b, 1.5), precond)
    return gk.LoraSignals(x, dy, xa, dyb, precond), cu_seqlens, expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [[(32, 272, 8), (48, 16, 16)], [(13, 7, 3), (9, 70, 67)]])
def test_every_preconditioner_in_one_call(device, dtype, sizes):
    made = [lora_layer(*sizes[i % 2], kind, dtype, device) for i, kind in enumerate(KINDS)]
    layers, bounds, grams = zip(*made, strict=True)
    features = gk.grouped_features(layers, bounds[0])
    assert error(features.double() @ features.double().T, sum(grams)) < TOLERANCE[dtype]


@pytest.mark.parametrize("kind", KINDS)
def test_the_layout_is_that_of_lora_features(device, kind):
    x, dy, cu_seqlens = signals(LENGTHS, 9, 14, device=device)
    a, b = adapter(3, 9, 14, device=device)
    precond = tuple(preconditioner(kind, *factor.shape, device=device) for factor in (a, b))
    found = gk.grouped_features([gk.LoraSignals(x, dy, x @ a.T, dy @ b, precond)], cu_seqlens)
    assert error(found, gk.lora_features(x, dy, a, b, cu_seqlens, precond=precond)) < 1e-5


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 40), st.integers(0, 40), st.booleans(), st.sampled_from(DTYPES[:3])
        ),
        min_size=1,
        max_size=4,
    )
)
def test_layers_go_to_their_own_columns(device, shapes):
    layers, parts = [], []
    for d_in, d_out, transposed, dtype in shapes:
        x, dy, cu_seqlens = signals(LENGTHS, d_in, d_out, device=device)
        layers.append(gk.LinearSignals(x.to(dtype), dy.T.contiguous().T, None, transposed))
        (g,) = linear_gradients(x.to(dtype), dy, cu_seqlens)
        parts += (g.mT if transposed else g).flatten(1), torch.full((4, 3), 7.0)
    expected = torch.cat(parts[::-1], 1)
    starts = [sum(part.shape[1] for part in parts[i + 1 :]) for i in range(0, len(parts), 2)]
    out = torch.full(expected.shape, 7.0, device=device)
    assert gk.grouped_features(layers, cu_seqlens, out=out, starts=starts) is out
    assert error(out, expected) < 1e-5


def test_a_bfloat16_layer_does_not_round_the_others(device):
    made = [signals(LENGTHS, 20, 9, dtype, device) for dtype in (torch.bfloat16, *DTYPES[:3])]
    features = gk.grouped_features([gk.LinearSignals(x, dy) for x, dy, _ in made], made[0][2])
    for part, own in zip(features.chunk(4, 1), made, strict=True):
        assert error(part, linear_gradients(*own)[0].flatten(1)) < 1e-5


def test_forty_layers_take_one_launch(triton_device, monkeypatch):
    from gramkernels.backends.gpu import launch

    made = [
        lora_layer(8 * i, 8, 8, "diag", torch.bfloat16, triton_device, [3]) for i in range(1, 41)
    ]
    layers, bounds, grams = zip(*made, strict=True)
    gk.grouped_features(layers[:1], bounds[0])
    launches, run = [], launch.run
    monkeypatch.setattr(launch, "run", lambda *arguments: launches.append(run(*arguments)))
    features = gk.grouped_features(layers, bounds[0])
    assert len(launches) == 1
    assert error(features @ features.T, sum(grams)) < 1e-2


def test_gradients_and_tracing():
    layer, cu_seqlens, _ = lora_layer(3, 2, 2, "root", torch.float64, "cpu", [2, 1])

    def features(*tensors):
        return gk.grouped_features([gk.LoraSignals(*tensors, layer.precond)], cu_seqlens)

    expected = features(*layer[:4])
    assert torch.autograd.gradcheck(features, [t.clone().requires_grad_() for t in layer[:4]])
    assert error(features(layer.x.clone().requires_grad_(), *layer[1:4]), expected) < 1e-12
    layer = layer._replace(precond=(layer.precond[0].diag, None))
    compiled = torch.compile(features, fullgraph=True, backend="aot_eager")
    assert error(compiled(*layer[:4]), features(*layer[:4])) < 1e-12


def test_bad_input():
    x, dy, cu_seqlens = signals([2, 3], 4, 3)
    layer, out = gk.LinearSignals(x, dy), torch.zeros(2, 30)
    for layers, options, message in [
        ([], {}, "at least one layer"),
        ([layer._replace(dy=dy[:4])], {}, r"dy: expected shape \(5, "),
        ([layer._replace(precond=-torch.ones(3, 4))], {}, "finite values >= 0"),
        ([layer._replace(precond=gk.Root(left=torch.eye(4)))], {}, r"precond.left: expected shape"),
        ([gk.LoraSignals(x, dy, x, dy)], {}, r"layers\[0\].dyb"),
        ([layer], {"starts": [0]}, "starts: expected `out`"),
        ([layer, layer], {"out": out, "starts": [0, 11]}, "each layer's own columns"),
        ([layer], {"out": out, "starts": [19]}, "each layer's own columns"),
        ([layer], {"out": out, "starts": [-1]}, "each layer's own columns"),
        ([layer._replace(x=out.view(-1, 4)[:5])], {"out": out}, "memory of its own"),
        ([layer._replace(x=x.clone().requires_grad_())], {"out": out}, "need no gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            gk.grouped_features(layers, cu_seqlens, **options)
    with pytest.raises(ValueError, match="last entry of 5"):
        gk.grouped_features([layer], torch.tensor([0, 2, 6]))
    with pytest.raises(TypeError, match="expected LoraSignals or LinearSignals"):
        gk.grouped_features([(x, dy)], cu_seqlens)
