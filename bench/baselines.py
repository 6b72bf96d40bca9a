"""The same results in plain torch, each written the way it runs fastest."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from bench.inputs import Layer


def padded(layer: Layer) -> tuple[Tensor, Tensor]:
    """x and dy as (N, T, d). Baselines that need this get it before their clock starts."""
    x, dy = (pad_sequence(t.split(layer.lengths), batch_first=True) for t in layer[:2])
    return x, dy


def lora_gradients(x: Tensor, dy: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    g_a = torch.einsum("ntr,nti->nri", dy @ b.to(x.dtype), x)
    g_b = torch.einsum("nto,ntr->nor", dy, x @ a.to(x.dtype).T)
    return g_a, g_b


def lora_einsum(x: Tensor, dy: Tensor, a: Tensor, b: Tensor, p_a: Tensor, p_b: Tensor) -> Tensor:
    """Forms both gradients of every padded document, and contracts them."""
    g_a, g_b = lora_gradients(x, dy, a, b)
    on_a = torch.einsum("nri,mri->nm", g_a * p_a.to(x.dtype), g_a)
    return on_a + torch.einsum("nor,mor->nm", g_b * p_b.to(x.dtype), g_b)


def lora_features_einsum(
    x: Tensor, dy: Tensor, a: Tensor, b: Tensor, p_a: Tensor, p_b: Tensor
) -> Tensor:
    g_a, g_b = lora_gradients(x, dy, a, b)
    g_a, g_b = g_a * p_a.sqrt().to(x.dtype), g_b * p_b.sqrt().to(x.dtype)
    return torch.cat([g_a.flatten(1), g_b.mT.flatten(1)], 1)


def onednn(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T on oneDNN, which is faster than torch's default on some processors."""
    return torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), None, "none", [], "")


def lora_loop(layer: Layer, linear: Callable[..., Tensor] = functional.linear) -> Tensor:
    """No padding: one mm a document and factor, straight into the features, then one matmul."""
    x, dy, a, b, _, (p_a, p_b) = layer
    lengths, rank = layer.lengths, len(a)
    features = x.new_empty(len(lengths), a.numel() + b.numel())
    for thin, wide, out in [
        (linear(dy, b.to(x.dtype).T), x, features[:, : a.numel()]),
        (linear(x, a.to(x.dtype)), dy, features[:, a.numel() :]),
    ]:
        rows = out.unflatten(1, (rank, -1))
        for u, v, row in zip(thin.split(lengths), wide.split(lengths), rows, strict=True):
            torch.mm(u.T, v, out=row)
    features *= torch.cat([p_a.flatten(), p_b.T.flatten()]).sqrt().to(x.dtype)
    return linear(features, features)


def linear_features_einsum(x: Tensor, dy: Tensor) -> Tensor:
    return torch.einsum("nto,nti->noi", dy, x).flatten(1)


def linear_einsum(x: Tensor, dy: Tensor) -> Tensor:
    features = linear_features_einsum(x, dy)
    return features @ features.T


def linear_token_pairs(x: Tensor, dy: Tensor) -> Tensor:
    docs, length = x.shape[:2]
    x, dy = x.flatten(0, 1), dy.flatten(0, 1)
    return (x @ x.T).mul_(dy @ dy.T).view(docs, length, docs, length).sum((1, 3))


def blocks_of(gram: Tensor, subsets: Tensor) -> Tensor:
    return gram[subsets[:, :, None], subsets[:, None]]


def _ridges(blocks: Tensor, lambda0: Tensor) -> Tensor:
    return blocks.diagonal(dim1=1, dim2=2).mean(1)[:, None] * lambda0


def ridge_each(blocks: Tensor, lambda0: Tensor) -> Tensor:
    """A float64 solve for each subset and λ: (K, L, S)."""
    return torch.cat([ridge_solves(block, lambda0) for block in blocks.split(1)])


def ridge_solves(blocks: Tensor, lambda0: Tensor) -> Tensor:
    """A batched float64 solve for each λ: (K, L, S)."""
    blocks = blocks.double()
    ones = torch.ones_like(blocks[:, 0])
    shifted = (
        blocks + (ridge[:, None] * ones).diag_embed() for ridge in _ridges(blocks, lambda0).T
    )
    return torch.stack([torch.linalg.solve(matrix, ones) for matrix in shifted], 1)


def ridge_eigh(blocks: Tensor, lambda0: Tensor) -> Tensor:
    """One batched float64 eigendecomposition for all λ: (K, L, S)."""
    values, vectors = torch.linalg.eigh(blocks.double())
    ridges = _ridges(blocks.double(), lambda0)
    return (vectors.sum(1, keepdim=True) / (values[:, None] + ridges[:, :, None])) @ vectors.mT


def ridge_scores(gram: Tensor, subsets: Tensor, x: Tensor) -> Tensor:
    """In float32, from rows of the symmetric Gram."""
    return x.float() @ gram[subsets]


class PerLayerRiemannion:
    """The usual form of the step: six QR and two SVD factorisations for each layer in turn."""

    def __init__(self, pairs: list[tuple[Tensor, Tensor]], lr: float, beta: float = 0.9) -> None:
        self.pairs, self.lr, self.beta = pairs, lr, beta
        self.momenta: dict[Tensor, tuple[Tensor, Tensor]] = {}  # each as left @ right.T

    @torch.no_grad()
    def step(self) -> None:
        for a, b in self.pairs:
            rank = len(a)
            (u, r_b), (v, r_a) = torch.linalg.qr(b), torch.linalg.qr(a.T)
            on_v = torch.linalg.solve_triangular(r_a, b.grad, upper=True, left=False)
            on_u = torch.linalg.solve_triangular(r_b, a.grad.T, upper=True, left=False)
            if a in self.momenta:
                old_on_v, old_on_u = _on_bases(*self.momenta[a], u, v)
                on_v, on_u = on_v + self.beta * old_on_v, on_u + self.beta * old_on_u
            self.momenta[a] = _tangent(on_v, on_u, u, v)
            left, _, right = _factored_svd(*self.momenta[a])
            on_v, on_u = _on_bases(-self.lr * left, right, u, v)
            left, values, right = _factored_svd(*_tangent(on_v, on_u + a.T @ r_b.T, u, v))
            b.copy_(left[:, :rank] * values[:rank])
            a.copy_(right[:, :rank].T)


def _on_bases(left: Tensor, right: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Z v and Zᵀ u, for Z = left @ right.T."""
    return left @ (right.T @ v), right @ (left.T @ u)


def _tangent(on_v: Tensor, on_u: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([u, on_v - u @ (u.T @ on_v)], 1), torch.cat([on_u, v], 1)


def _factored_svd(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (q_left, r_left), (q_right, r_right) = torch.linalg.qr(left), torch.linalg.qr(right)
    u, values, vt = torch.linalg.svd(r_left @ r_right.T, full_matrices=False)
    return q_left @ u, values, q_right @ vt.T
