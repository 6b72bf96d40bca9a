"""Every function stays within 1.25 budgets on every plan, or refuses before it starts."""

import random
import weakref

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import gramtorch
from gramtorch.files import space
from tests.support.models import base_model, documents, with_lora

pytestmark = pytest.mark.cpu_default
MIB = 1 << 20


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside it have held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.now, self.most = set(), 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or op._schema.is_mutable):
            for tensor in pytree.tree_leaves(result):
                if isinstance(tensor, torch.Tensor):
                    self._note(tensor.untyped_storage())
        return result

    def _note(self, storage):
        if storage._cdata not in self.live:
            self.live.add(storage._cdata)
            self.now += storage.nbytes()
            self.most = max(self.most, self.now)
            weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())

    def _free(self, key, nbytes):
        self.live.discard(key)
        self.now -= nbytes


def peak(work, budget):
    """The peak in budgets, or None for a refusal, which must come before the work."""
    done = []
    with Peak() as meter:
        try:
            work(memory=budget, progress=done.append)
        except MemoryError:
            assert not done
            assert meter.most < 1.25 * budget
            return None
    return meter.most / budget


RUN = {"lr": 1e-2, "steps": 8}
FUNCTIONS = {
    "gram": lambda m, d, _, **o: gramtorch.gram(m, d, precond="adam", **o),
    "queries": lambda m, d, _, **o: gramtorch.gram(m, d, d[:5], cosine=True, **o),
    "ekfac": lambda m, d, _, **o: gramtorch.gram(m, d, precond="ekfac", **o),
    "top_k": lambda m, d, _, **o: gramtorch.top_k(m, d, d[:30], 3, precond="muon", **o),
    "ridge_scores": lambda m, d, _, **o: gramtorch.ridge_scores(m, d, [[0, 5], [7]], **o),
    "write_gram": lambda m, d, path, **o: gramtorch.write_gram(path / "g", m, d, store=path, **o),
    "token_scores": lambda m, d, _, **o: gramtorch.token_scores(m, d[:9], d[0], **o),
    "retrain": lambda m, d, _, **o: gramtorch.retrain(m, d, [[0]], optimizer="adam", **RUN, **o),
    "sgd": lambda m, d, _, **o: gramtorch.predict(m, d, [range(9)], optimizer="sgd", **RUN, **o),
    "riemannion": lambda m, d, _, **o: gramtorch.predict(
        m, d, [range(9)], optimizer="riemannion", **RUN, **o
    ),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.filterwarnings("ignore::gramtorch.NotLearnedWarning")
def test_any_function_on_any_plan(name, seed, tmp_path, monkeypatch):
    draw = random.Random(f"{name} {seed}")
    width, budget = draw.choice([128, 256]), draw.randint(24, 64) * MIB
    model = base_model(hidden_size=width, intermediate_size=2 * width, max_position_embeddings=999)
    model.set_attn_implementation(draw.choice(["sdpa", "eager"]))
    model = with_lora(model, r=draw.choice([16, 48]))
    docs = documents([draw.randint(100, 400), *(draw.randint(4, 24) for _ in range(50))])
    if seed:  # With no disk, gradients that do not fit are computed again.
        monkeypatch.setattr(space, "is_memory", lambda path: True)
    found = peak(lambda **options: FUNCTIONS[name](model, docs, tmp_path, **options), budget)
    assert found is None or found <= 1.25
    if name == "gram" and found:
        planned = gramtorch.plan(model, docs, precond="adam", memory=budget).memory
        assert found * budget <= 1.25 * planned


def test_a_large_gram_is_never_held_whole(tmp_path):
    model, docs = torch.nn.Linear(8, 8), [{"x": x} for x in torch.randn(4000, 8)]
    options = {"loss_fn": lambda model, batch: model(batch["x"]).square().sum(1)}
    run = {"optimizer": "sgd", "lr": 1e-3, "steps": 16} | options
    for work in (
        lambda **o: gramtorch.write_gram(tmp_path / "gram", model, docs, **options, **o),
        lambda **o: gramtorch.predict(model, docs, [[0, 1, 2]], **run, **o),
    ):
        assert peak(work, 32 * MIB) <= 1.25


@pytest.mark.parametrize(
    ("attention", "fused", "fits"),
    [("eager", False, False), ("eager", True, True), ("sdpa", False, True)],
)
def test_attentions_square_counts(attention, fused, fits, monkeypatch):
    if not fused:
        monkeypatch.setattr("gramtorch.passes.route.backend_for", lambda like: "reference")
    model = base_model(num_hidden_layers=1, max_position_embeddings=4096)
    model.set_attn_implementation(attention)
    model, docs = with_lora(model), documents([4096])
    found = peak(lambda **options: gramtorch.gram(model, docs, **options), 100 * MIB)
    assert found <= 1.25 if fits else found is None
