"""Random layer signals, and their Grams from float64 autograd on the layer's own formula."""

import itertools

import torch

from gramkernels import Kron, Root

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 1e-2, torch.float64: 1e-12}
KINDS = ["none", "diag", "kron", "left", "right", "root"]


def error(actual, expected):
    """Relative Frobenius error. NaN stays NaN, and so fails every comparison."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))


def assert_close(actual, expected, dtype):
    assert actual.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert error(actual, expected) <= TOLERANCE[dtype]


def signals(lengths, d_in, d_out, dtype=torch.float32, device="cpu"):
    x, dy = (torch.randn(sum(lengths), d).to(device, dtype) for d in (d_in, d_out))
    return x, dy, torch.tensor([0, *itertools.accumulate(lengths)], device=device)


def adapter(rank, d_in, d_out, dtype=torch.float32, device="cpu"):
    dtype = torch.promote_types(dtype, torch.float32)
    return torch.randn(rank, d_in).to(device, dtype), torch.randn(d_out, rank).to(device, dtype)


def psd(size, dtype=torch.float32, device="cpu", rank=None):
    factor = torch.randn(size, rank or 2 * size, dtype=torch.float64)
    return (factor @ factor.T / factor.shape[1]).to(device, dtype)


def preconditioner(kind, rows, cols, dtype=torch.float32, device="cpu"):
    dtype = torch.promote_types(dtype, torch.float32)
    if kind == "none":
        return None
    if kind == "diag":
        return torch.rand(rows, cols).to(device, dtype)
    if kind == "root":
        basis = torch.linalg.qr(torch.randn(rows, rows // 2)).Q
        parts = torch.rand(rows, cols), torch.randn(rows, rows), torch.randn(cols, cols), basis
        return Root(*(part.to(device, dtype) for part in parts))
    return Kron(
        psd(rows, dtype, device) if kind != "right" else None,
        psd(cols, dtype, device) if kind != "left" else None,
    )


def gradients(layer, weights, x, dy, cu_seqlens):
    """For each weight, the (N, *shape) gradients of sum(dy * layer(x, *weights)) by document."""
    x, dy = x.detach().double().cpu(), dy.detach().double().cpu()
    weights = [weight.detach().double().cpu().requires_grad_() for weight in weights]
    by_document = [
        torch.autograd.grad((layer(x[start:end], *weights) * dy[start:end]).sum(), weights)
        for start, end in itertools.pairwise(cu_seqlens.tolist())
    ]
    return [torch.stack(parts) for parts in zip(*by_document, strict=True)]


def lora_gradients(x, dy, cu_seqlens, a, b, scale=1.0):
    return gradients(lambda x, a, b: scale * x @ a.T @ b.T, [a, b], x, dy, cu_seqlens)


def linear_gradients(x, dy, cu_seqlens):
    weight = torch.zeros(dy.shape[1], x.shape[1])
    return gradients(lambda x, w: x @ w.T, [weight], x, dy, cu_seqlens)


def precondition(g, precond):
    if isinstance(precond, Root):
        return with_root(g, precond)
    if isinstance(precond, Kron):
        g = g if precond.left is None else precond.left.double().cpu() @ g
        return g if precond.right is None else g @ precond.right.double().cpu()
    return g if precond is None else g * precond.double().cpu()


def expected_gram(grads, preconds=(None, None), others=None):
    parts = zip(grads, others or grads, preconds, strict=False)
    return sum(torch.einsum("imn,jmn->ij", g, precondition(h, p)) for g, h, p in parts)


def assert_same_gradients(ours, plain, inputs, tolerance):
    """The result and its gradients, against those of `plain` in float64 on the CPU."""
    inputs = [t.detach().requires_grad_() for t in inputs]
    exact = [t.detach().double().cpu().requires_grad_() for t in inputs]
    actual, expected = ours(*inputs), plain(*exact)
    grad = torch.randn(actual.shape).to(actual)
    actual.backward(grad)
    expected.backward(grad.double().cpu())
    grads = ((ours.grad, theirs.grad) for ours, theirs in zip(inputs, exact, strict=True))
    errors = [error(*pair) for pair in ((actual, expected), *grads)]
    assert all(own < tolerance for own in errors), errors


def with_root(g, root):
    """P g for a `Root`, from its definition, in float64."""
    diag, left, right, without = (p if p is None else p.double().cpu() for p in root)
    rows = torch.eye(g.shape[1]).double()
    rows = rows if without is None else rows - without @ without.T
    rows = rows if left is None else left.T @ rows
    cols = torch.eye(g.shape[2]).double() if right is None else right
    return rows.T @ (rows @ g @ cols * (1 if diag is None else diag)) @ cols.T
