"""What a job asks of the device and of the host, which sets its speed on a GPU."""

from unittest import mock

import peft
import pytest
import torch
import transformers

import gramkernels
import gramtorch
from gramkernels.backends import split, trials
from gramkernels.backends.gpu import launch, tiles
from gramkernels.ops import pairs
from gramtorch.data.documents import Document
from gramtorch.data.fields import Example
from gramtorch.files.digests import checksum
from gramtorch.passes import budget, footprint
from gramtorch.passes.gradients import Schema
from tests.support.models import base_model, documents, with_lora


def counts_per_batch(standin, monkeypatch, model, *queries, **options):
    """The kernels and the waits between the ends of the last two batches."""
    monkeypatch.setattr(budget, "_GPU_BATCH_TOKENS", 16)
    marks = []

    def mark(done):
        marks.append((standin.kernels.copy(), standin.waits.copy()))

    gramtorch.gram(model.to("sim"), documents([5] * 9), *queries, progress=mark, **options)
    return [after - before for before, after in zip(*marks[-2:], strict=True)]


def llama(layers, dtype=torch.bfloat16):
    model = base_model(num_hidden_layers=layers, num_attention_heads=2, num_key_value_heads=1)
    return with_lora(model.to(dtype), r=8)


def test_kernels_per_block(standin, monkeypatch):
    few, many = (counts_per_batch(standin, monkeypatch, llama(n))[0] for n in (1, 3))
    assert (many - few).total() / 2 <= 80, many - few
    assert many["triton grouped16"] == 3 + 1  # The last MLP has rows of its own.


@pytest.mark.parametrize("queries", [(), (documents([4]),)], ids=["all pairs", "queries"])
def test_waits_per_batch(standin, monkeypatch, queries):
    waits = counts_per_batch(standin, monkeypatch, llama(2), *queries)[1]
    assert 1 <= waits.total() <= 3, waits


def test_the_tracing_scores_covariances_take_the_grams_kernel(standin):
    before = standin.kernels.copy()
    gramtorch.fit_preconditioner(llama(2).to("sim"), documents([5] * 3), "trace")
    assert (standin.kernels - before)["triton dot32"] >= 2 * 2


def test_the_tracing_scores_whitening_and_pairs_per_block(standin, monkeypatch):
    monkeypatch.setattr(split, "_THINNEST", 1)
    monkeypatch.setattr(pairs, "is_cheaper", lambda batches: True)

    def counts(layers):
        docs, model = documents([5] * 3), llama(layers).to("sim")
        options = {"score": "trace", "precond": gramtorch.fit_preconditioner(model, docs, "trace")}
        return counts_per_batch(standin, monkeypatch, model, documents([4]), **options)

    kernels, waits = (many - few for few, many in zip(counts(1), counts(2), strict=True))
    assert kernels["triton split"] == 2 * 2  # x and dy, and the matrix that whitens each
    assert kernels["triton dot32"] >= 2 * 2  # their pairs, for the norms and for the scores
    assert kernels.total() <= 200, kernels
    assert waits.total() <= 6, waits


def test_a_prepared_model_sees_a_change_on_the_device_with_one_wait(standin):
    weights = [param.detach() for param in llama(2).to("sim").parameters()]
    waits, before = standin.waits.total(), checksum(weights)
    assert standin.waits.total() - waits == 1
    weights[3][0, 1] += 1
    assert checksum(weights) != before


def test_tokens_per_batch_for_llama_3_8b_on_80_gb(accelerator, routes):
    """The bytes that a token saves are measured on a model with a 64th of the 8B one's widths."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    small = {"hidden_size": 64, "intermediate_size": 224, "head_dim": 16}
    ids, saved = torch.arange(3, 12), []
    for layers in 1, 2:
        model = base_model(**small, num_hidden_layers=layers, num_key_value_heads=1).bfloat16()
        gramtorch.plan(with_lora(model, r=1).to(accelerator), documents([9]))
        doc = Document("docs", 0, Example("causal", {"input_ids": ids, "labels": ids}, (), 9))
        saved.append(routes[-1].saved_bytes([doc])[0])
    per_token = 64 * (saved[0] + 31 * (saved[1] - saved[0])) // 9

    config = transformers.LlamaConfig(**sizes, **heads, vocab_size=128256, num_hidden_layers=32)
    with torch.device("meta"):
        large = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        large = peft.get_peft_model(large, peft.LoraConfig(r=16, target_modules="all-linear"))
    needs = footprint.estimate(large, keeps_logits=False).measured(per_token, 0, fused=True)
    schema = Schema({n: p for n, p in large.named_parameters() if p.requires_grad})
    doc = Document("docs", 0, Example("causal", {}, (), 512))
    corpus = budget.Sizes.of(schema, [doc] * 1000)
    planned = budget.Budget.of(int(0.7 * (80 * 2**30 - 16.2e9)), corpus, needs)
    planned = planned.favouring_batches(8 * schema.nbytes(doc), 1)
    assert min(planned.batch_tokens, 512 * planned.batch_docs) >= 6000


def test_launches_for_a_gram_of_1024_documents_at_8b(standin):
    features = torch.empty(1, device="sim").expand(1024, 41_943_040)
    with (
        mock.patch.object(launch, "run") as run,
        mock.patch.object(launch, "chip_of", return_value=tiles.Chip("sm_90", 132)),
        mock.patch.object(trials, "_problem", return_value=None),
        mock.patch.dict(trials.verdicts),
    ):
        gramkernels.gram(features)
    assert 1 <= run.call_count <= 200
    assert run.call_args_list[0].args[4]["PRECISION"] == launch.SPLIT
