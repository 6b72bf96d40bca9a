"""Every entry point gives the CPU's result, wherever the model lies."""

import copy

import pytest
import torch
from accelerate.hooks import attach_align_device_hook_on_blocks

import gramkernels
import gramtorch
from gramkernels import memory
from gramtorch.job import planner
from tests.support.layers import error, psd
from tests.support.models import base_model, documents, with_lora

DOCS = documents((7, 12, 3, 9))
RUN = {"lr": 1e-3, "steps": 2}


def captured(model, precond="identity"):
    ids = torch.arange(3, 15, device=model.device).view(2, 6)
    with gramtorch.capture(model, precond=precond) as found:
        model(input_ids=ids).logits.square().mean().backward()
    return found.gram


def kept(model, keep):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "choose", lambda *arguments: planner.Plan(keep, 1, 0, 0, 0, 0))
        return gramtorch.gram(model, DOCS)


def written(model, folder):
    gramtorch.write_gram(folder / "gram", model, DOCS, store=folder / "store", precond="muon")
    return gramtorch.gram(model, DOCS, store=folder / "store", precond="muon")


def optimized(model):
    optimizer = gramtorch.Riemannion(model, 1e-2)
    ids = torch.arange(3, 15, device=model.device)[None]
    model(input_ids=ids).logits.square().mean().backward()
    optimizer.step()
    return gramtorch.gram(model, DOCS[:2], precond=optimizer)


def ridges(model):
    gram = (psd(6, device="cpu") + torch.eye(6, device="cpu")).to(model.device)
    return gramtorch.RidgePath([0.1, 40])(gram, [[0, 2], [1, 3, 4]])


def own_loss(model, batch):
    return model(input_ids=batch["input_ids"]).logits[:, :3].square().mean((1, 2))


ENTRY_POINTS = {
    "gram": lambda m, _: gramtorch.gram(m, DOCS, DOCS[:2], precond="adam", cosine=True),
    "ekfac": lambda m, _: gramtorch.gram(m, DOCS, precond="ekfac"),
    "projected": lambda m, _: gramtorch.gram(m, DOCS, precond="riemannion", project=16),
    "loss_fn": lambda m, _: gramtorch.gram(m, DOCS, loss_fn=own_loss),
    "host": lambda m, _: kept(m, "host"),
    "store": written,
    "index": lambda m, path: gramtorch.gram(
        m, gramtorch.build_index(path / "i", m, DOCS), DOCS[:2]
    ),
    "shortlist": lambda m, path: (
        gramtorch.top_k(
            m, gramtorch.build_index(path / "i", m, DOCS, project=32), DOCS[:2], 1
        ).values
    ),
    "select": lambda m, _: gramtorch.select(m, DOCS, DOCS[:2], 2, lambda0=1, score="step").float(),
    "select by tracing": lambda m, _: gramtorch.select(m, DOCS, DOCS[1:2], 3, lambda0=1).float(),
    "trace": lambda m, _: gramtorch.trace(m, DOCS, DOCS[:2], 2).values,
    "trace from an index": lambda m, path: (
        gramtorch.trace(
            m, gramtorch.build_index(path / "i", m, DOCS, score="trace", project=64), DOCS[:1], 2
        ).values
    ),
    "self_influence": lambda m, _: gramtorch.self_influence(m, DOCS, details=True).scores,
    "top_k": lambda m, _: gramtorch.top_k(m, DOCS, DOCS[:2], 2).values,
    "ridge_scores": lambda m, _: gramtorch.ridge_scores(m, DOCS, [[0, 2], [1]]),
    "token_scores": lambda m, _: torch.cat(gramtorch.token_scores(m, DOCS, DOCS[0])),
    "capture": lambda m, _: captured(m, gramtorch.fit_preconditioner(m, DOCS, "ekfac")),
    "retrain": lambda m, _: gramtorch.retrain(m, DOCS, [[0, 1]], optimizer="sgd", lr=0.1, steps=1),
    "predict": lambda m, _: gramtorch.predict(m, DOCS, [[0]], optimizer="sgd", budget=0.5, **RUN),
    "trainer": lambda m, _: gramtorch.predict(
        m, DOCS, [[0, 1]], args={"learning_rate": 3e-3}, budget=1
    ),
    "Riemannion": lambda m, _: optimized(m),
    "RidgePath": lambda m, _: ridges(m),
}


def small_model():
    model = base_model(hidden_size=16, intermediate_size=24, num_attention_heads=2)
    return with_lora(model, r=2, target_modules=["q_proj", "v_proj", "down_proj"])


def split(model, device):
    """The last block and the head stay on the CPU, with the hooks of a device map."""
    names = ["model.embed_tokens", "model.layers.0", "model.rotary_emb"]
    places = dict.fromkeys(names, device)
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], torch.device("cpu"))
    inner = model.base_model.model
    for name, place in places.items():
        inner.get_submodule(name).to(place)
    attach_align_device_hook_on_blocks(inner, places, dict.fromkeys(places, False))
    return model


def compare(name, folder, place, context):
    (folder / "cpu").mkdir()
    model = small_model()
    with torch.random.fork_rng([]):
        expected = ENTRY_POINTS[name](copy.deepcopy(model), folder / "cpu")
    model = place(model)
    with context:
        found = ENTRY_POINTS[name](model, folder)
    assert error(found, expected) < (2e-3 if name in ("retrain", "predict", "trainer") else 1e-4)


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_under_a_default_device(accelerator, name, tmp_path):
    compare(name, tmp_path, lambda model: model.to(accelerator), accelerator)


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_split_over_two_devices(accelerator, name, tmp_path, routes):
    # The stand-in device has no streams, which a backward pass across threads would ask for.
    threads = torch.autograd.set_multithreading_enabled(accelerator.type == "cuda")
    compare(name, tmp_path, lambda model: split(model, accelerator), threads)
    assert all(route.batched for route in routes)


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_on_a_device_like_apples(accelerator, standin, name, tmp_path):
    standin.lacking.update([torch.float64, "segment_reduce"])
    memory.float64_device.cache_clear()
    context = gramkernels.use_backend("reference")
    try:
        compare(name, tmp_path, lambda model: model.to(accelerator), context)
    finally:
        memory.float64_device.cache_clear()
