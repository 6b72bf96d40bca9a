import logging
import tempfile

import pytest
import torch

import gramtorch
from gramtorch.data import documents as reading
from gramtorch.files import space
from gramtorch.files.gramfile import GramFile
from gramtorch.job import run
from gramtorch.passes import available, budget
from tests.support.layers import error
from tests.support.models import base_model, documents, inner_products, loop_gradients, lora_model

DOCS, QUERIES = documents([9, 30, 2, 17, 24, 17, 5, 11, 8, 13]), documents([7, 12, 3, 9, 6], 5)
MODELS = {"lora": (lora_model, "0.1MB"), "full": (base_model, "0.4MB")}


@pytest.mark.parametrize("keep", ["device", "host", "disk", "recompute"])
@pytest.mark.parametrize("queries", [None, QUERIES])
@pytest.mark.parametrize("kind", MODELS)
def test_every_plan_gives_the_loops_gram(force, keep, queries, kind):
    make, memory = MODELS[kind]
    model, done = make(), []
    force(keep)
    found = gramtorch.gram(model, DOCS, queries, memory=memory, progress=done.append)
    others = queries and loop_gradients(model, queries)
    assert error(found, inner_products(loop_gradients(model, DOCS), others)) < 1e-5
    assert (sum(done) > len(DOCS) + len(queries or ())) == (keep == "recompute")
    assert queries or torch.equal(found, found.T)


@pytest.mark.parametrize("keep", ["device", "disk", "recompute"])
@pytest.mark.parametrize("precond", ["adam", "muon", "ekfac"])
@pytest.mark.parametrize("kind", MODELS)
def test_every_plan_takes_every_option(force, keep, precond, kind):
    make, memory = MODELS[kind]
    model, options = make().double(), {"precond": precond, "cosine": True, "by": "layer"}
    expected = gramtorch.gram(model, DOCS, **options)
    force(keep)
    found = gramtorch.gram(model, DOCS, memory=2 * available.parse_bytes(memory), **options)
    assert list(found) == list(expected)
    assert all(error(found[key], expected[key]) < 1e-5 for key in expected)


def test_what_spills_is_removed_also_after_an_error(force, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    force("disk")
    seen = []

    def watch(count):
        seen.extend(tmp_path.glob("*/features-*"))
        if seen:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gramtorch.gram(lora_model(), DOCS, progress=watch)
    gramtorch.gram(lora_model(), DOCS)
    assert not list(tmp_path.glob("gramkernels*"))


@pytest.mark.parametrize("keep", ["queries", "disk", "recompute"])
def test_reductions_of_the_gram(force, keep, tmp_path):
    model, options = lora_model(), {"precond": "adam"}
    whole, block = (
        gramtorch.gram(model, DOCS, **options),
        gramtorch.gram(model, DOCS, QUERIES, **options),
    )
    force(keep)
    options["memory"] = "0.1MB" if keep == "recompute" else "1MB"
    for largest in True, False:
        found = gramtorch.top_k(model, DOCS, QUERIES, 3, largest=largest, **options)
        expected = block.T.topk(3, largest=largest)
        assert torch.equal(found.indices, expected.indices)
        assert error(found.values, expected.values) < 1e-5
    with pytest.raises(ValueError, match="k: expected 1 to 10, the number of documents, got 11"):
        gramtorch.top_k(model, DOCS, QUERIES, 11, **options)

    subsets = [[8, 0, 3], [3, 3, 9, 5]]
    for lambda0 in 40.0, [0.1, 10]:
        found = gramtorch.ridge_scores(model, DOCS, subsets, lambda0, **options)
        assert error(found, gramtorch.RidgePath(lambda0)(whole, subsets)) < 1e-5

    for queries, expected in [(QUERIES, block), (None, whole)][: 1 + (keep != "queries")]:
        file = tmp_path / f"{len(queries or ())}"
        gramtorch.write_gram(file, model, DOCS, queries, facts={"note": "é"}, **options)
        gram, facts = GramFile.load(file)
        assert error(gram, expected) < 1e-5
        assert (facts["note"], "queries" in facts) == ("é", queries is not None)
    with pytest.raises(FileExistsError):
        gramtorch.write_gram(file, model, DOCS)


@pytest.mark.parametrize("kind", MODELS)
def test_rounding_and_projection_come_on_request(force, kind):
    model = MODELS[kind][0]()
    exact = gramtorch.gram(model, DOCS, precond="adam")
    a, b, c, wide = (
        gramtorch.gram(model, DOCS, precond="adam", project=width, seed=seed)
        for width, seed in [(256, 0), (256, 0), (256, 1), (65536, 0)]
    )
    assert torch.equal(a, b)
    assert not torch.equal(a, c)
    assert error(wide, exact) < 0.03 < error(a, exact) < 0.4
    force("disk")
    assert error(gramtorch.gram(model, DOCS, precond="adam", project=256), a) < 1e-5
    assert (
        1e-5 < error(gramtorch.gram(model, DOCS, precond="adam", storage="bfloat16"), exact) < 2e-3
    )


def test_a_large_corpus_is_read_again_and_not_copied(monkeypatch):
    model, docs = lora_model(), documents()
    expected = gramtorch.gram(model, docs)
    monkeypatch.setattr(reading, "_KEPT_BYTES", 0)
    assert torch.equal(gramtorch.gram(model, docs), expected)

    def meddle(count):
        docs[2]["input_ids"][0] += 1

    with pytest.raises(ValueError, match=r"document 2 .* same fields each time"):
        gramtorch.gram(model, docs, memory="0.5MB", progress=meddle)


def test_plans_follow_the_budget():
    model = lora_model()
    assert gramtorch.plan(model, DOCS)[:2] == ("memory", 1)
    assert gramtorch.plan(model, DOCS, QUERIES)[:2] == ("queries", 1)
    assert gramtorch.plan(model, DOCS * 20, QUERIES, precond="adam", memory="1MB")[:2] == (
        "queries",
        2,
    )
    plan = gramtorch.plan(model, DOCS * 20, memory="1MB")
    assert (plan.keep, plan.disk) == ("disk", 200 * 14848)
    assert plan.memory <= 1e6


def test_activations_that_no_linear_layer_shows_are_measured():
    model, done = torch.nn.Sequential(torch.nn.Conv1d(1, 50, 1), torch.nn.Tanh()), []
    docs = [{"x": torch.randn(1, 1000)} for _ in range(12)]  # 200 kB each after the tanh
    options = {"loss_fn": lambda model, batch: model(batch["x"]).sum((1, 2)), "memory": "4MB"}
    gramtorch.gram(model, docs, progress=done.append, **options)
    assert done == [4] * 3


def test_a_long_job_shows_its_plan(caplog, monkeypatch):
    caplog.set_level(logging.WARNING, "gramtorch")
    gramtorch.gram(lora_model(), DOCS)
    assert not caplog.records
    monkeypatch.setattr(run, "_LONG_SECONDS", 0)
    gramtorch.gram(lora_model(), DOCS)
    assert caplog.record_tuples[0][1] == logging.WARNING
    assert "of memory, 0 bytes of disk, and 1 × a pass" in caplog.text


def test_a_job_that_cannot_fit_is_refused_before_any_batch(tmp_path, monkeypatch):
    model, done = lora_model(), []
    with pytest.raises(MemoryError, match="4,000,000,000,000 bytes for the result"):
        gramtorch.gram(model, DOCS * 100_000, precond="adam", memory="3MB", progress=done.append)
    monkeypatch.setattr(space, "free_disk", lambda path: 300)
    with pytest.raises(OSError, match=r"expected 148,680 bytes of free disk space .* got 300"):
        gramtorch.gram(model, DOCS, store=tmp_path / "store", progress=done.append)
    with pytest.raises(OSError, match="expected 400 bytes of free disk space"):
        gramtorch.write_gram(tmp_path / "gram", model, DOCS, progress=done.append)
    assert gramtorch.plan(model, DOCS * 20, memory="1MB").keep == "recompute"
    monkeypatch.setattr(budget, "_SLACK", 0)
    with pytest.raises(MemoryError, match="the longest document's activations"):
        gramtorch.gram(model, DOCS, memory="0.1MB", progress=done.append)
    assert (done, list(tmp_path.iterdir())) == ([], [])


def test_a_batch_that_fails_late_counts_once_in_ekfac():
    model = lora_model()
    expected, failures = gramtorch.gram(model, DOCS, precond="ekfac"), []

    def fail(grad):
        failures.append(1)
        raise torch.OutOfMemoryError

    def watch(module, args, output):
        hooked = model.base_model.model.model.layers[1].mlp.up_proj.lora_A.default._forward_hooks
        if hooked and output.shape[1] > 40:
            output.register_hook(fail)

    model.base_model.model.model.layers[0].mlp.register_forward_hook(watch)
    assert error(gramtorch.gram(model, DOCS, precond="ekfac"), expected) < 1e-4
    assert failures
