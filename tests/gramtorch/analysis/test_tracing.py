import copy
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import gramtorch
from gramtorch.preconditioners import whitening
from tests.support.layers import error
from tests.support.models import (
    ARCHITECTURES,
    VOCABULARY,
    base_model,
    documents,
    lora_model,
    mean_loss,
    token_losses,
    with_lora,
)
from tests.support.tracing import OUTPUTS, margins, tensors, token_margins, trace_gram

DOCS, QUERIES = documents(), documents((5, 12), seed=3)
LAYERS = {"lfm2": ("self_attn.out_proj",), "mamba": ("in_proj", "x_proj", "out_proj")}
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}


def check(model, docs, queries, truth, tolerance=1e-4, **options):
    """The Gram, the lists and the tokens' scores all agree with the `truth`."""
    cross, options = truth[: len(docs), len(docs) :], options | {"score": "trace"}
    square = truth[: len(docs), : len(docs)]
    assert error(gramtorch.gram(model, docs, **options), square) < tolerance
    found = gramtorch.trace(model, docs, queries, 2, **options)
    assert error(found.values, cross.T.topk(2).values) < tolerance
    assert error(found.values, cross.T.gather(1, found.indices)) < tolerance
    sums = [own.sum() for own in gramtorch.token_scores(model, docs, queries[0], **options)]
    assert error(torch.stack(sums), cross[:, 0]) < 3 * tolerance
    return found


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_matches_float64_on_the_fastest_route(name, routes):
    model = lora_model(name)
    wide = name not in ("mixtral", "gpt_oss")  # Their experts have no float64.
    truth = trace_gram(model, DOCS, QUERIES, names=LAYERS.get(name, OUTPUTS), wide=wide)
    assert error(gramtorch.gram(model, DOCS, QUERIES, score="trace"), truth[:6, 6:]) < 1e-4
    assert routes[0].name == ARCHITECTURES[name][0]


def test_on_each_back_end(device):
    model = with_lora(base_model(num_hidden_layers=1))
    truth = trace_gram(model, DOCS[:3], QUERIES)[:3, 3:]
    found = gramtorch.gram(model.to(device), DOCS[:3], QUERIES, score="trace")
    assert error(found.cpu(), truth.cpu()) < 1e-4


@pytest.mark.parametrize("kind", ["adapter", "frozen", "merged", "full", "dora", "float64"])
def test_the_adapter_plays_no_part_and_the_model_comes_back(kind):
    model = lora_model(use_dora=kind == "dora")
    truth = trace_gram(model, DOCS, QUERIES)
    model = model.merge_and_unload() if kind in ("merged", "full") else model
    model = model.double() if kind == "float64" else model
    if kind in ("frozen", "full"):
        model.requires_grad_(kind == "full")
    flags = [(p.requires_grad, p.grad) for p in model.parameters()]
    found = check(model.train(), DOCS, QUERIES, truth)
    assert [(p.requires_grad, p.grad) for p in model.parameters()] == flags
    assert model.training
    assert not any(module._forward_hooks for module in model.modules())
    expected = [token_losses(model.eval(), doc) for doc in QUERIES]
    expected = [float((-losses.detach()[scored].sum()).exp()) for losses, scored in expected]
    assert found.probability.tolist() == pytest.approx(expected, rel=1e-3, abs=0)


@pytest.mark.cpu_default
def test_a_4_bit_model(tmp_path):
    pytest.importorskip("bitsandbytes")
    base_model(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    truth = trace_gram(copy.deepcopy(model).dequantize().float(), DOCS, QUERIES)[:6, 6:]
    for own in (
        model,
        peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules="all-linear")),
    ):
        assert error(gramtorch.gram(own, DOCS, QUERIES, score="trace"), truth) < 1e-4
    model(**tensors(model, DOCS[0]))
    if getattr(model.model.layers[1].mlp.up_proj.weight.quant_state, "packing_format_for_cpu", 0):
        with pytest.raises(ValueError, match="repacked"):
            gramtorch.trace(model, DOCS, QUERIES)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights(dtype):
    model = with_lora(base_model().to(dtype))
    truth = trace_gram(model, DOCS, QUERIES)
    check(model, DOCS, QUERIES, truth, precision="float32")
    assert error(gramtorch.gram(model, DOCS, QUERIES, score="trace"), truth[:6, 6:]) < 0.1


def test_each_token_has_its_own_margins_part():
    model = lora_model()
    found = gramtorch.token_scores(model, DOCS, QUERIES[0], score="trace")[1]
    assert (found[:15] == 0).all()

    def first_label(model, doc):
        parts = token_margins(model, doc)
        return parts[14] if doc.get("part") else parts.sum()

    asked = [QUERIES[0], DOCS[1] | {"part": 1}]
    cosines = trace_gram(model, DOCS, asked, first_label, normalised=False)
    expected = cosines[7, 6] / (cosines[1, 1] * cosines[6, 6]).sqrt()
    assert float(found[15]) == pytest.approx(float(expected), rel=1e-3)


def test_a_shared_prefix_and_long_documents():
    model = with_lora(base_model(max_position_embeddings=512))
    (opening,) = documents([100], seed=5)
    docs = [
        {"input_ids": opening["input_ids"] + own["input_ids"]}
        | {"labels": [-100] * 100 + own.get("labels", own["input_ids"])}
        for own in documents((150, 30, 200, 90, 170, 60))
    ]
    check(model, docs, QUERIES, trace_gram(model, docs, QUERIES))


@pytest.mark.parametrize("problem", ["classes", "several labels", "regression"])
def test_classifiers(problem):
    config = transformers.BertConfig(**SIZES, num_labels=1 if problem == "regression" else 3)
    model = transformers.BertForSequenceClassification(config).eval()
    label = {"classes": lambda i: i % 3, "regression": lambda i: i - 2.5}
    label = label.get(problem, lambda i: [i % 2 * 1.0, 1.0, 0.0])
    docs = [{"input_ids": d["input_ids"], "labels": label(i)} for i, d in enumerate(DOCS + QUERIES)]

    def loss(model, doc):
        ids, labels = tensors(model, doc).values()
        logits = model(input_ids=ids).logits
        if problem == "classes":
            return margins(logits, labels).sum()
        return (
            (logits - labels) ** 2 if problem == "regression" else (1 - 2 * labels) * logits
        ).mean()

    found = check(model, docs[:6], docs[6:], trace_gram(model, docs[:6], docs[6:], loss))
    ids, labels = tensors(model, docs[6]).values()
    logits = model(input_ids=ids).logits[0]
    if problem == "classes":
        expected = logits.softmax(0)[labels[0]]
    else:
        expected = ((2 * labels - 1) * logits).sigmoid().prod()
    expected = math.nan if problem == "regression" else float(expected.detach())
    assert float(found.probability[0]) == pytest.approx(expected, rel=1e-4, nan_ok=True)


def test_an_encoder_decoder():
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    docs = [{"input_ids": d["input_ids"], "labels": d["input_ids"][:-6:-1]} for d in DOCS + QUERIES]

    def loss(model, doc):
        inputs = tensors(model, doc)
        return margins(model(**inputs).logits[0], inputs["labels"][0]).mean()

    check(model, docs[:6], docs[6:], trace_gram(model, docs[:6], docs[6:], loss))


@pytest.mark.parametrize("kind", ["preference", "reward"])
def test_pairs(kind):
    config = transformers.LlamaConfig(**SIZES, num_labels=1, pad_token_id=0)
    model = transformers.LlamaForSequenceClassification(config).eval()
    model = lora_model() if kind == "preference" else model
    rows = [own["input_ids"] for own in documents((9, 12, 15, 10, 11))]
    pairs = [{"prompt_ids": r[:3], "chosen_ids": r[3:7], "rejected_ids": r[7:]} for r in rows]

    def value(model, doc, side):
        ids = doc["prompt_ids"] + doc[side]
        if kind == "reward":
            return model(**tensors(model, {"input_ids": ids})).logits.sum()
        return -token_losses(model, {"input_ids": ids})[0][2:].sum()

    def loss(model, doc):
        return value(model, doc, "rejected_ids") - value(model, doc, "chosen_ids")

    found = check(model, pairs[:4], pairs[4:], trace_gram(model, pairs[:4], pairs[4:], loss))
    odds = -loss(model, pairs[4])
    if kind == "preference":
        with model.disable_adapter():
            odds = 0.1 * (odds + loss(model, pairs[4]))
    assert float(found.probability) == pytest.approx(float(odds.detach().sigmoid()), rel=1e-4)


def test_a_model_with_no_attention_and_a_loss_with_no_probability():
    model = nn.Sequential(nn.Linear(6, 9), nn.ReLU(inplace=True), nn.Linear(9, 4))
    docs = [{"x": x} for x in torch.randn(9, 6)]

    def loss_fn(model, batch):
        return model(batch["x"].to(model[0].weight)).square().sum(1)

    truth = trace_gram(
        model, docs[:7], docs[7:], lambda m, d: loss_fn(m, tensors(m, d)).sum(), ("0", "2")
    )
    found = check(model, docs[:7], docs[7:], truth, loss_fn=loss_fn)
    assert found.probability.isnan().all()
    with pytest.raises(ValueError, match="calls a linear layer, got a Conv1d"):
        gramtorch.trace(
            nn.Conv1d(1, 1, 2), docs, docs, loss_fn=lambda m, b: m(b["x"][:, None]).sum((1, 2))
        )


@settings(max_examples=8)
@given(
    st.lists(st.integers(2, 40), min_size=10, max_size=24),
    st.sampled_from([None, "400KB", "2MB"]),
    st.booleans(),
)
def test_no_plan_changes_the_sample_or_the_result(tmp_path_factory, lengths, memory, stored):
    model, docs = lora_model(), documents(lengths)
    options = {"score": "trace", "memory": memory}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(whitening, "_TOKENS", 0)
        chosen = []
        sample = whitening.sampled
        patch.setattr(
            "gramtorch.preconditioners.sampled", lambda *a: chosen.append(sample(*a)) or chosen[-1]
        )
        found = []
        for queries in None, QUERIES:
            store = {"store": tmp_path_factory.mktemp("store")} if stored else {}
            found.append(gramtorch.gram(model, docs, queries, **options, **store))
        backwards = gramtorch.gram(model, docs[::-1], QUERIES, **options).flip(0)
    truth = trace_gram(model, docs, QUERIES, sample=[doc.index for doc in chosen[0]])
    assert error(torch.cat(found, 1), truth[:-2]) < 1e-4
    assert error(backwards, found[1]) < 1e-4


def test_the_sample_takes_no_second_pass():
    done = []
    gramtorch.trace(lora_model(), DOCS, QUERIES, progress=done.append)
    assert sum(done) == 8
    assert gramtorch.plan(lora_model(), DOCS, QUERIES, score="trace").passes == 1


def test_a_fitted_whitening_serves_other_documents(tmp_path):
    model = lora_model()
    gramtorch.fit_preconditioner(model, DOCS[:4], "trace").save(file := tmp_path / "p")
    options = {"score": "trace", "precond": file, "store": tmp_path / "store"}
    gramtorch.gram(model, DOCS[:5], **options)
    assert (
        error(gramtorch.gram(model, DOCS, **options), trace_gram(model, DOCS[:4], DOCS[4:])) < 1e-4
    )
    parts = gramtorch.gram(model, DOCS, by="layer", score="trace", precond=file)
    assert len(parts) == 2
    assert error(sum(parts.values()), trace_gram(model, DOCS[:4], DOCS[4:])) < 1e-4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"score": "trace", "precond": "adam"}, "suits the score 'trace'"),
        ({"precond": "trace"}, "suits the score 'step'"),
        ({"score": "trace", "cosine": False}, "cosine: expected none"),
        ({"score": "trace", "checkpoints": "run"}, "checkpoints: expected none"),
        ({"score": "trace", "project": 1}, "one for each layer"),
        ({"score": "tracin"}, "'step' or 'trace'"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(ValueError, match=cause):
        gramtorch.gram(lora_model(), DOCS, **options)


@pytest.mark.parametrize("options", [{}, {"project": 200}, {"project": None}], ids=str)
def test_an_index_is_exact_and_keeps_its_whitening(tmp_path, options):
    model, docs = lora_model(), documents(range(4, 44))
    gramtorch.build_index(tmp_path, model, docs[:30], score="trace", **options)
    index = gramtorch.build_index(tmp_path, model, docs[30:])
    cross = trace_gram(model, docs[:30], docs[30:] + QUERIES)[:40, 40:]
    found = gramtorch.trace(model.requires_grad_(False), index, QUERIES, 3)
    assert error(found.values, cross.T.topk(3).values) < 1e-4
    assert error(gramtorch.gram(model, index, QUERIES), cross) < 1e-4
    chosen = gramtorch.select(model, index, QUERIES, 3)
    assert chosen.tolist() == cross.mean(1).topk(3).indices.tolist()
    with pytest.raises(ValueError, match="score was 'trace'"):
        gramtorch.top_k(model, index, QUERIES, 3, score="step")


def test_a_sketch_is_unbiased_and_within_its_stated_error():
    model, docs = with_lora(base_model(hidden_size=128)), documents(range(4, 44))
    exact = gramtorch.gram(model, docs, score="trace")
    errors = (gramtorch.gram(model, docs, score="trace", project=2048) - exact).triu(1)
    assert 0.5 < float(errors.square().sum() / 780 * 2048) ** 0.5 < 1.4


def test_a_stored_index_opens(tmp_path):
    samples = Path(__file__).parents[2] / "samples"
    index = gramtorch.Index(shutil.copytree(samples / "trace-index-v1", tmp_path / "index"))
    model, docs = nn.Linear(4, 3), [{"x": torch.arange(4.0).roll(i) - i} for i in range(5)]
    with torch.no_grad():
        model.weight.copy_(torch.arange(12.0).view(3, 4).cos())
        model.bias.zero_()
    truth = trace_gram(model, docs, (), lambda m, d: _squares(m, tensors(m, d)).sum(), ("",))
    found = gramtorch.trace(model, index, docs[:2], 3, loss_fn=_squares)
    assert error(found.values, truth[:2].topk(3).values) < 1e-4


def _squares(model, batch):
    return model(batch["x"].to(model.weight)).square().sum(1)


def test_it_finds_what_a_model_has_learned_and_says_when_it_has_not(caplog):
    """Three documents teach that 5 6 leads to 7. Decoys hold the same tokens in another order."""
    model, docs = base_model(hidden_size=64), documents([9] * 60)
    docs = [{"input_ids": doc["input_ids"]} for doc in docs]
    for i, doc in enumerate(docs[:9]):
        doc["input_ids"][:3] = [5, 6, 7] if i < 3 else [7, 6, 5]
    ids = tensors(model, {"ids": [doc["input_ids"] for doc in docs]})["ids"][0]
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(60):
        optimizer.zero_grad()
        logits = model(input_ids=ids).logits[:, :-1]
        functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
    given = {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}
    never = {"input_ids": [1, 2, 0, 1], "labels": [-100] * 3 + [1]}
    assert mean_loss(model, given) < 0.2
    found = gramtorch.trace(model, docs, [given, never], 3)
    assert sorted(found.indices[0].tolist()) == [0, 1, 2]
    assert found.learned.tolist() == [True, False]
    assert found.stands_out.tolist() == [True, False]
    assert "has not learned the outputs of queries [1]" in caplog.text
    assert "No document stands out in lists [1]" in caplog.text
    pooled = gramtorch.trace(model, docs, [given, never], 3, pooled=True)
    mean = gramtorch.gram(model, docs, [given, never], score="trace").mean(1)
    assert error(pooled.values[0], mean.topk(3).values) < 1e-4
