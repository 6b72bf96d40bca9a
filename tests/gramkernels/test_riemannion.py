import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gramkernels import Layer, riemannion_step
from gramkernels.backends import cpu
from gramkernels.riemannion.algebra import normal_form
from tests.support.layers import error
from tests.support.manifold import Dense, product

SHAPES = [
    (40, 30, 4),
    (6, 50, 4),
    (50, 6, 4),
    (5, 5, 4),
    (3, 20, 4),
    (20, 3, 4),
    (9, 7, 1),
    (150, 131, 19),
]


def start(m, n, r, dtype=torch.float64, device="cpu", zero=False):
    a, b = torch.randn(r, n) / n**0.5, torch.randn(m, r) / m**0.5 * (not zero)
    a, b = (t.to(device, dtype).contiguous() for t in normal_form(a, b) or (a, b))
    zeros = [torch.zeros_like(t) for t in (a, b, a, b)]
    return Layer(a, b, *zeros, lr=0.05, scale=1.7, weight_decay=0.1)


def feed(layer, gradient):
    gradient = layer.scale * gradient.to(layer.a)
    layer.grad_a.copy_(layer.b.T @ gradient)
    layer.grad_b.copy_(gradient @ layer.a.T)


def follow(layers, steps, tolerance):
    """Each layer descends on a quadratic with noise, beside its dense twin."""
    twins = [Dense(layer.a, layer.b, layer.scale) for layer in layers]
    for _ in range(steps):
        for layer, twin in zip(layers, twins, strict=True):
            gradient = twin.x + torch.randn_like(twin.x)
            feed(layer, gradient)
            twin.step(gradient, layer.lr, layer.momentum, layer.weight_decay)
        riemannion_step(layers)
    for layer, twin in zip(layers, twins, strict=True):
        assert error(product(layer.a, layer.b, layer.scale), twin.x) < tolerance


@pytest.mark.parametrize("zero", [False, True])
def test_float64_matches_the_dense_steps(zero):
    follow([start(*shape, zero=zero) for shape in SHAPES], 20, 1e-9)


@pytest.mark.parametrize("zero", [False, True])
def test_float32_on_every_back_end(device, zero):
    follow([start(*shape, torch.float32, device, zero) for shape in SHAPES], 2, 1e-5)


@given(m=st.integers(1, 24), n=st.integers(1, 24), r=st.integers(1, 8), zero=st.booleans())
def test_any_shape(m, n, r, zero):
    torch.manual_seed(0)
    follow([start(m, n, r, zero=zero)], 6, 1e-9)
    follow([start(m, n, r, torch.float32, zero=zero)], 6, 1e-4)


@pytest.mark.parametrize(("size", "rank"), [(1, 1), (2, 2), (9, 0), (32, 32), (38, 5), (130, 129)])
def test_the_cpu_eigensolver(isa, size, rank):
    factors = torch.randn(3, size, rank).double() * torch.logspace(0, -9, rank).double()
    matrices = torch.cat([1e-40 * factors @ factors.mT, torch.eye(size)[None]])
    values, vectors = cpu.eigh(matrices)
    for matrix, own, basis in zip(matrices, values, vectors, strict=True):
        assert error(own, torch.linalg.eigvalsh(matrix)) < 1e-13
        assert error((basis * own) @ basis.T, matrix) < 1e-13
        assert error(basis.T @ basis, torch.eye(size)) < 1e-13


def test_many_layers_on_several_threads(threads):
    threads(3)
    follow([start(10 + i, 45 - i, 4, torch.float32) for i in range(31)], 3, 1e-5)


def test_the_factoring_and_the_scale_of_the_loss_do_not_matter():
    plain, change = start(30, 20, 4), torch.randn(4, 4).double()
    copies = [Layer(*(t.clone() for t in plain[:6]), *plain[6:]) for _ in range(3)]
    copies[0].a.copy_(torch.linalg.solve(change, plain.a))
    copies[0].b.copy_(plain.b @ change)
    for _ in range(10):
        gradient = torch.randn(30, 20).double()
        for layer, size in zip([plain, *copies], [1, 1, 1e-20, 1e20], strict=True):
            feed(layer, size * gradient)
        riemannion_step([plain, *copies])
    assert max(error(product(*copy[:2]), product(*plain[:2])) for copy in copies) < 1e-10


def test_no_drift_in_3000_float32_steps():
    layer, target = start(48, 7, 4, torch.float32, zero=True)._replace(lr=1e-2), torch.randn(48, 7)
    for _ in range(3000):
        feed(layer, product(*layer[:2], layer.scale) - target + torch.randn(48, 7))
        riemannion_step([layer])
    assert error(layer.a @ layer.a.T, torch.eye(4)) < 1e-5
    assert normal_form(layer.a, layer.b) is None
    assert torch.linalg.matrix_rank(product(*layer[:2]), rtol=1e-3) == 4
    u, values, vt = torch.linalg.svd(target, full_matrices=False)
    assert error(product(*layer[:2], layer.scale), (u[:, :4] * values[:4]) @ vt[:4]) < 0.4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"grad_a": torch.ones(4, 5)},
            r"layers\[1\].grad_a: expected shape \(4, 20\), got \(4, 5\)",
        ),
        ({"grad_b": torch.ones(4, 30).T}, "expected contiguous"),
        ({"grad_b": torch.full((30, 4), torch.inf)}, r"layers\[1\]: expected finite factors"),
        ({"scale": 0.0}, "non-zero scale"),
    ],
)
def test_bad_input_changes_no_layer(change, message):
    good = start(9, 8, 2, torch.float32)
    feed(good, torch.randn(9, 8))
    before = [tensor.clone() for tensor in good[:6]]
    with pytest.raises(ValueError, match=message):
        riemannion_step([good, start(30, 20, 4, torch.float32)._replace(**change)])
    assert all(map(torch.equal, good[:6], before))
