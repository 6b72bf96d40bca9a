"""Each estimated preconditioner against its definition, in dense float64."""

import copy

import pytest
import torch

import gramtorch
from gramtorch.models import structure
from tests.support.layers import error
from tests.support.models import (
    base_model,
    documents,
    inner_products,
    loop_gradients,
    lora_model,
    mean_loss,
)

DOCS, QUERIES = documents((9, 30, 12, 17, 24, 17, 28, 21)), documents((6, 11, 4), seed=2)


def adam(g, h):
    return h / (g.square().mean(0).sqrt() + 1e-8)


def muon(g, h):
    if g.shape[1] > g.shape[2]:
        return muon(g.mT, h.mT).mT
    moment = (g @ g.mT).mean(0)
    if not moment.any():
        return 0 * h
    values, vectors = torch.linalg.eigh(
        moment + 1e-6 * moment.diag().mean() * torch.eye(len(moment))
    )
    return vectors @ values.rsqrt().diag() @ vectors.T @ h


def damped(g, h):
    squares = g.square().mean(0)
    return h / (squares + 0.1 * squares.mean()) if squares.any() else 0 * h


def signals(model, docs):
    """{weight's name: (row-side signals, column-side signals)} over all tokens."""
    model, seen = copy.deepcopy(model), {}

    def keep(name, module, args, output):
        output.retain_grad()
        seen.setdefault(f"{name}.weight", (module, []))[1].append((args[0], output))

    for name, module in model.named_modules():
        if structure.is_linear(module) and module.weight.requires_grad:
            module.register_forward_hook(lambda *args, name=name: keep(name, *args))
    for doc in docs:
        mean_loss(model, doc).backward()
    found = {}
    for name, (module, calls) in seen.items():
        x = torch.cat([x.detach().flatten(0, -2) for x, _ in calls]).double()
        dy = torch.cat([y.grad.flatten(0, -2) for _, y in calls]).double()
        found[name] = (x, dy) if structure.is_conv1d(module) else (dy, x)
    return found


def expected_gram(model, kind, docs, queries):
    grads, others = loop_gradients(model, docs), loop_gradients(model, queries)
    sides = signals(model, docs) if kind == "ekfac" else {}
    embedding = model.get_input_embeddings().weight
    pushed = {}
    for name, g in grads.items():
        h, param = others[name], model.get_parameter(name)
        matrix = g.ndim == 3 and param is not embedding and "wpe" not in name
        if kind == "ekfac" and matrix:
            left, right = (torch.linalg.eigh(s.T @ s)[1] for s in sides[name])
            pushed[name] = left @ damped(left.T @ g @ right, left.T @ h @ right) @ right.T
        elif kind == "ekfac":
            pushed[name] = damped(g, h)
        else:
            pushed[name] = muon(g, h) if kind == "muon" and matrix else adam(g, h)
    return inner_products(grads, pushed)


def fresh_adapter():
    model = lora_model()
    for name, param in model.named_parameters():
        if "lora_B" in name:
            param.data.zero_()
    return model


MODELS = {
    "lora": lambda: lora_model(modules_to_save=["norm"]),
    "fresh": fresh_adapter,
    "full": base_model,
    "conv1d_tied": lambda: base_model("gpt2"),
    "padded": lambda: lora_model("bloom"),
}


@pytest.mark.parametrize("kind", ["adam", "muon", "ekfac"])
@pytest.mark.parametrize("name", MODELS)
def test_definition(kind, name):
    model = MODELS[name]()
    assert (
        error(gramtorch.gram(model, DOCS, precond=kind), expected_gram(model, kind, DOCS, DOCS))
        < 1e-4
    )


@pytest.mark.parametrize("kind", ["adam", "muon", "ekfac"])
def test_estimates_come_from_docs_alone(kind):
    model = lora_model()
    expected = expected_gram(model, kind, DOCS, QUERIES)
    assert error(gramtorch.gram(model, DOCS, QUERIES, precond=kind), expected) < 1e-4


def projected_gradients(model):
    """Π G for each adapter. The gradient G at the product is that at the base weight."""
    model = copy.deepcopy(model).requires_grad_(False)
    layers = {name: m for name, m in model.named_modules() if hasattr(m, "lora_A")}
    for layer in layers.values():
        layer.base_layer.weight.requires_grad_()
    grads, projected = loop_gradients(model, DOCS), {}
    for name, layer in layers.items():
        g = grads[f"{name}.base_layer.weight"]
        g = g.mT if layer.fan_in_fan_out else g
        a, b = layer.lora_A.default.weight.double(), layer.lora_B.default.weight.double()
        on_columns, on_rows = b @ b.pinverse(), a.pinverse() @ a
        projected[name] = on_columns @ g + (g - on_columns @ g) @ on_rows
    return projected


@pytest.mark.parametrize("make", [lora_model, fresh_adapter, lambda: lora_model("gpt2", r=40)])
def test_riemannion(make):
    model = make()
    expected = inner_products(projected_gradients(model))
    assert error(gramtorch.gram(model, DOCS, precond="riemannion"), expected) < 1e-5


def test_riemannion_ignores_the_factoring_and_leaves_the_rest_to_adam():
    model = lora_model()
    tangent = inner_products(projected_gradients(model))
    for a, b, _ in gramtorch.lora_pairs(model):
        change = torch.randn(4, 4) + 3 * torch.eye(4)
        a.data, b.data = torch.linalg.solve(change, a.data), b.data @ change
    model.base_model.model.model.norm.weight.requires_grad_()
    g = loop_gradients(model, DOCS)["base_model.model.model.norm.weight"]
    assert (
        error(gramtorch.gram(model, DOCS, precond="riemannion"), tangent + g @ adam(g, g).T) < 1e-5
    )


def test_ekfac_refuses_a_layer_too_wide_to_factorise():
    with pytest.raises(ValueError, match=r"at most 20000 wide, got lm_head\.weight"):
        gramtorch.gram(base_model(vocab_size=20_001), DOCS, precond="ekfac")
