"""With no `loss_fn`, a document's loss is what `model(**doc).loss` gives for it alone."""

import copy
import re

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import gramtorch
from tests.support.layers import error
from tests.support.models import (
    VOCABULARY,
    base_model,
    documents,
    loop_gram,
    lora_model,
    own_loss,
    with_lora,
)

SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.1}
ROWS = [doc["input_ids"] for doc in documents((9, 13, 17, 12, 4))]


def bert(task, **settings):
    config = transformers.BertConfig(vocab_size=VOCABULARY, **SIZES, **settings)
    return getattr(transformers, f"BertFor{task}")(config)


def classified(labels, **settings):
    model = with_lora(bert("SequenceClassification", **settings), task_type="SEQ_CLS")
    return model, [{"input_ids": row, "labels": labels(i)} for i, row in enumerate(ROWS)]


def decoder_classifier():
    """It has no padding token, without which transformers refuses a batch."""
    config = base_model(pad_token_id=None, num_labels=2).config
    model = with_lora(transformers.LlamaForSequenceClassification(config), task_type="SEQ_CLS")
    return model, [{"input_ids": row, "labels": i % 2} for i, row in enumerate(ROWS)]


def by_token(model, label):
    labels = [[label(t) if i % 3 == 0 else -100 for i, t in enumerate(row)] for row in ROWS]
    return with_lora(model), [
        {"input_ids": row[::-1], "labels": own, "token_type_ids": [t % 2 for t in row]}
        for row, own in zip(ROWS, labels, strict=True)
    ]


def seq2seq(name):
    sizes = {"vocab_size": VOCABULARY, "d_model": 32, "decoder_start_token_id": 0}
    sizes |= {"d_kv": 16, "d_ff": 40, "num_layers": 1, "num_heads": 2}
    for side in ("encoder", "decoder") * (name == "bart"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 40}
    model = transformers.AutoModelForSeq2SeqLM.from_config(
        transformers.AutoConfig.for_model(name, **sizes)
    )
    return with_lora(model), [{"input_ids": row, "labels": row[::3]} for row in ROWS]


def vision():
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=3, **SIZES)
    docs = [{"pixel_values": torch.randn(3, 8, 8), "labels": i % 3} for i in range(5)]
    return transformers.ViTForImageClassification(config), docs


def multimodal(images=1):
    text = SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 1, "head_dim": 16}
    sight = SIZES | {"image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=sight, mm_tokens_per_image=4, image_token_index=2
    )
    base, docs = transformers.Gemma3ForConditionalGeneration(config), []
    base.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 0.3)
    for row in ROWS:
        ids = [1, 2, 2, 2, 2] * images + row
        fields = {
            "input_ids": ids,
            "labels": [-100] * 5 * images + row,
            "token_type_ids": [int(t == 2) for t in ids],
        }
        docs.append(fields | {"pixel_values": torch.randn(images, 3, 16, 16).squeeze(0)})
    return with_lora(base, target_modules=["q_proj", "v_proj"]), docs


def answers():
    docs = [{"input_ids": row, "start_positions": 1, "end_positions": 3} for row in ROWS]
    return with_lora(bert("QuestionAnswering")), docs


def typed():
    docs = [
        {"input_ids": row, "labels": row, "token_type_ids": [t % 2 for t in row]} for row in ROWS
    ]
    return lora_model("gpt2"), docs


def positioned():
    """RoBERTa's own positions would start after its padding token."""
    config = transformers.RobertaConfig(vocab_size=VOCABULARY, **SIZES)
    docs = [{"input_ids": row, "labels": 1, "position_ids": [*range(len(row))]} for row in ROWS]
    return with_lora(transformers.RobertaForSequenceClassification(config)), docs


def handing_on():
    """Its `forward` does not name the token types, and hands them on to the base model."""
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "rotary_dim": 8, "pad_token_id": 0}
    config = transformers.GPTJConfig(vocab_size=VOCABULARY, **sizes)
    docs = [{"input_ids": row, "labels": 1, "token_type_ids": [1] * len(row)} for row in ROWS]
    return with_lora(transformers.GPTJForSequenceClassification(config)), docs


TASKS = {
    "classes": (lambda: classified(lambda i: i % 3, num_labels=3), "padded"),
    "regression": (lambda: classified(lambda i: i / 2, num_labels=1), "padded"),
    "several labels": (lambda: classified(lambda i: [i % 2, 1.0, 0.0], num_labels=3), "padded"),
    "a decoder's classes": (decoder_classifier, "padded"),
    "masked": (lambda: by_token(bert("MaskedLM"), int), "padded"),
    "token labels": (lambda: by_token(bert("TokenClassification"), lambda t: t % 2), "padded"),
    "t5": (lambda: seq2seq("t5"), "padded"),
    "bart": (lambda: seq2seq("bart"), "padded"),
    "images": (vision, "padded"),
    "text and an image": (multimodal, "padded"),
    "token types": (typed, "padded"),
    "positions": (positioned, "padded"),
    "inputs that are handed on": (handing_on, "padded"),
    "answers": (answers, "single"),
}


@pytest.mark.parametrize("task", TASKS)
def test_each_task_takes_the_models_own_loss(task, routes):
    make, route = TASKS[task]
    model, docs = make()
    configuration = model.config.to_dict()
    found = gramtorch.gram(model, docs)
    assert model.config.to_dict() == configuration
    assert error(found, loop_gram(model.eval(), docs, own_loss)) < 1e-5
    assert [own.name for own in routes] == [route]


LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "num_key_value_heads": 2, "index_n_heads": 1}
BLOCKWISE = {
    "canine": ("SequenceClassification", SIZES | {"num_hash_buckets": 64}),
    "funnel": (
        "SequenceClassification",
        {"d_model": 32, "d_inner": 40, "n_head": 2, "d_head": 16, "block_sizes": [1, 1, 1]},
    ),
    "reformer": (
        "SequenceClassification",
        {"hidden_size": 32, "axial_pos_embds": False, "attn_layers": ["lsh"], "hash_seed": 0}
        | {"lsh_attn_chunk_length": 16, "num_buckets": 4},
    ),
    "deepseek_v32": ("CausalLM", SIZES | LATENT | {"index_topk": 14}),
}


@pytest.mark.filterwarnings("ignore::gramtorch.SlowPathWarning")
@pytest.mark.parametrize("name", BLOCKWISE)
def test_models_that_padding_changes_at_some_lengths_only(name):
    task, sizes = BLOCKWISE[name]
    config = transformers.AutoConfig.for_model(name, vocab_size=VOCABULARY, **sizes)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()
    for layer, module in model.requires_grad_(False).named_modules():
        module.requires_grad_(layer.endswith(("o_proj", "out_proj", "linear_out", "classifier")))
    docs = [
        doc | {"labels": doc["input_ids"] if task == "CausalLM" else i % 2}
        for i, doc in enumerate(documents((12, 13, 14, 15, 15, 35, 38, 41, 49, 55)))
    ]
    assert error(gramtorch.gram(model, docs), loop_gram(model, docs, own_loss)) < 1e-5


def test_a_blockwise_encoders_inputs_are_not_padded_to_make_up_for_their_targets():
    sizes = {"vocab_size": VOCABULARY, "d_model": 32, "block_size": 2, "num_random_blocks": 1}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 40}
    config = transformers.BigBirdPegasusConfig(init_std=0.1, **sizes)
    model = with_lora(transformers.BigBirdPegasusForConditionalGeneration(config)).eval()
    rows = [doc["input_ids"] for doc in documents((39, 41, 46, 46, 46))]
    cuts = 31, 32, 33, 37, 41
    docs = [{"input_ids": r[:n], "labels": r[n:]} for r, n in zip(rows, cuts, strict=True)]
    assert error(gramtorch.gram(model, docs), loop_gram(model, docs, own_loss)) < 1e-5


def test_a_configuration_whose_sizes_differ_by_layer():
    sizes = SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 1, "vocab_size": VOCABULARY}
    model = with_lora(transformers.MistralForCausalLM(transformers.MistralConfig(**sizes)))
    docs = [{"input_ids": row, "labels": row} for row in ROWS]
    truth = loop_gram(model.eval(), docs, own_loss)
    model.config.per_layer_config = {1: {"hidden_size": 64, "num_attention_heads": 4}}
    assert error(gramtorch.gram(model, docs), truth) < 1e-5
    scores = gramtorch.token_scores(model, docs, docs[0])
    assert error(torch.stack([own.sum() for own in scores]), truth[0]) < 1e-4


@pytest.mark.parametrize("task", TASKS)
def test_token_scores_add_up_for_each_task(task):
    model, docs = TASKS[task][0]()
    scores = gramtorch.token_scores(model, docs, docs[0])
    assert (
        error(
            torch.stack([own.sum() for own in scores]), loop_gram(model.eval(), docs, own_loss)[0]
        )
        < 1e-4
    )
    key = "labels" if task in ("t5", "bart") else "input_ids"
    assert [len(own) for own in scores] == [len(doc.get(key, [0])) for doc in docs]


def test_a_classifiers_token_scores_are_the_terms_of_its_linear_layers():
    model, docs = decoder_classifier()
    layer = model.requires_grad_(False).base_model.model.model.layers[0].mlp.up_proj.lora_B.default
    layer.weight.requires_grad_()
    direction = torch.autograd.grad(own_loss(model, docs[0]), layer.weight)[0]
    seen = []
    with layer.register_forward_hook(lambda _, args, y: seen.extend([args[0], y])):
        (dy,) = torch.autograd.grad(own_loss(model, docs[1]), seen[1])
    expected = torch.einsum("bto,oi,bti->t", dy, direction, seen[0])
    assert error(gramtorch.token_scores(model, docs[1:2], docs[0])[0], expected) < 1e-4


def test_documents_with_no_one_or_two_images_and_as_a_processor_returns_them():
    model, ones = multimodal()
    twos = [{k: torch.as_tensor(v)[None] for k, v in doc.items()} for doc in multimodal(2)[1][:3]]
    twos = [doc | {"pixel_values": doc["pixel_values"][0]} for doc in twos]
    docs = [*ones[:3], *twos, {"input_ids": ROWS[0], "labels": ROWS[0]}]
    expected = loop_gram(
        model, docs, lambda m, d: m(**d).loss if any(d is t for t in twos) else own_loss(m, d)
    )
    assert error(gramtorch.gram(model, docs), expected) < 1e-5


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2", "bloom"])
@pytest.mark.parametrize("key", ["position_ids", "seq_lengths"])
@settings(max_examples=3)
@given(st.lists(st.lists(st.integers(2, 15), min_size=1, max_size=3), min_size=1, max_size=4))
def test_packed_rows(name, key, lengths):
    model, docs, expected = lora_model(name), [], []
    model.config.use_cache = False
    for own, doc in zip(lengths, documents(map(sum, lengths)), strict=True):
        ids, places = doc["input_ids"], [i for length in own for i in range(length)]
        labels = [token if place else -100 for place, token in zip(places, ids, strict=True)]
        docs.append({"input_ids": ids, key: places if key == "position_ids" else own})
        expected.append(
            {"input_ids": ids, "labels": labels}
            | ({} if name == "bloom" else {"position_ids": places})
        )
    assert error(gramtorch.gram(model, docs), loop_gram(model, expected, own_loss)) < 1e-5


def test_a_packed_row_is_the_sum_of_its_texts_and_may_exceed_the_context():
    model, docs = lora_model(), [{"input_ids": own["input_ids"]} for own in documents((40, 50))]
    row = {"input_ids": docs[0]["input_ids"] + docs[1]["input_ids"], "seq_lengths": [40, 50]}
    expected = gramtorch.gram(model, docs, reduction="sum").sum()
    assert torch.isclose(gramtorch.gram(model, [row], reduction="sum")[0, 0], expected, rtol=1e-4)


@pytest.mark.parametrize("key", ["completion_mask", "assistant_masks"])
def test_a_loss_mask_chooses_the_labels(key):
    model = lora_model()
    docs = [{"input_ids": row, key: [0] * 3 + [1] * (len(row) - 3)} for row in ROWS]
    labelled = [{"input_ids": row, "labels": [-100] * 3 + row[3:]} for row in ROWS]
    assert error(gramtorch.gram(model, docs), loop_gram(model, labelled)) < 1e-5


def test_an_auxiliary_loss_is_found_by_the_self_check():
    base = base_model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    model = with_lora(base, target_modules=["q_proj", "v_proj"])
    docs = [{"input_ids": row, "labels": row} for row in ROWS]
    with pytest.warns(gramtorch.SlowPathWarning):
        found = gramtorch.gram(model, docs)
    assert error(found, loop_gram(model, docs, own_loss)) < 1e-5


def test_a_loss_that_differs_only_on_later_batches_is_caught():
    class Weighted(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, weight, attention_mask=None):
            output = super().forward(input_ids, attention_mask, labels=labels)
            return {"loss": output.loss * weight.mean(), "logits": output.logits}

    model = Weighted(base_model().config)
    docs = [
        {"input_ids": row, "labels": row, "weight": 3.0 if len(row) > 15 else 1.0} for row in ROWS
    ]
    expected = loop_gram(
        model.eval(), docs, lambda m, d: m(**{k: torch.tensor([v]) for k, v in d.items()})["loss"]
    )
    with pytest.warns(gramtorch.SlowPathWarning, match="later batch"):
        assert error(gramtorch.gram(model, docs), expected) < 1e-5


def test_a_plain_module_with_a_loss_of_its_own():
    class Regression(nn.Linear):
        def forward(self, x, y):
            return {"loss": functional.mse_loss(super().forward(x), y)}

    model, docs = (
        Regression(3, 2),
        [{"x": torch.randn(3), "y": torch.randn(2), "id": i} for i in range(4)],
    )
    expected = loop_gram(model, docs, lambda m, doc: m(doc["x"], doc["y"])["loss"])
    assert error(gramtorch.gram(model, docs), expected) < 1e-5


@pytest.mark.parametrize("task", ["masked", "t5", "prompt tuning"])
def test_a_sum_over_tokens(task):
    if task == "prompt tuning":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model, docs = (
            peft.get_peft_model(base_model(), config),
            [{"input_ids": r, "labels": r} for r in ROWS],
        )
    else:
        model, docs = TASKS[task][0]()
    expected = loop_gram(
        model.eval(), docs, lambda m, d: own_loss(m, d) * sum(t >= 0 for t in d["labels"])
    )
    assert error(gramtorch.gram(model, docs, reduction="sum"), expected) < 1e-5


def test_queries_with_a_loss_of_their_own(tmp_path):
    def margin(model, batch):
        return model(batch["input_ids"]).logits[:, 1, 5]

    model, docs, queries = (
        lora_model(),
        [{"input_ids": r, "labels": r} for r in ROWS],
        [{"input_ids": ROWS[0]}],
    )
    expected = loop_gram(
        model,
        docs + queries,
        lambda m, d: (
            own_loss(m, d)
            if "labels" in d
            else margin(m, {"input_ids": torch.tensor([d["input_ids"]])}).sum()
        ),
    )[:-1, -1:]
    assert (
        error(gramtorch.gram(model, docs, queries, query_loss_fn=margin, store=tmp_path), expected)
        < 1e-5
    )
    scores = gramtorch.token_scores(model, docs, queries[0], query_loss_fn=margin)
    assert error(torch.stack([own.sum() for own in scores])[:, None], expected) < 1e-4
    with pytest.raises(ValueError, match="other inputs"):
        gramtorch.gram(model, docs, queries, query_loss_fn=lambda *a: -margin(*a), store=tmp_path)


def test_retraining_a_classifier():
    model, docs = TASKS["classes"][0]()
    trained = copy.deepcopy(model)
    (sum(own_loss(trained, docs[i]) for i in (0, 2)) / 2).backward()
    torch.optim.SGD(trained.parameters(), 0.1).step()
    expected = torch.stack([own_loss(trained, doc) - own_loss(model, doc) for doc in docs]).detach()
    assert (
        error(
            gramtorch.retrain(model, docs, [[0, 2]], optimizer="sgd", lr=0.1, steps=1)[0], expected
        )
        < 1e-3
    )


@pytest.mark.parametrize(
    ("task", "change", "options", "message"),
    [
        ("classes", {"labels": 3}, {}, "document 1 (docs[1]): expected a label from 0 to 2, got 3"),
        ("classes", {"labels": None}, {}, "expected the key 'labels' for a classifier"),
        (
            "classes",
            {},
            {"reduction": "sum"},
            "reduction: expected a loss that is a mean over tokens",
        ),
        ("classes", {}, {"beta": 0.2}, "beta: expected a preference pair"),
        ("classes", {}, {"query_loss_fn": print}, "query_loss_fn: expected a query"),
        ("masked", {"labels": None}, {}, "expected the key 'labels'"),
        ("token labels", {"labels": [5] * 13}, {}, "labels within the vocabulary, 0 to 1, got 5"),
        ("text and an image", {"pixel_values": "a.png"}, {}, "expected pixel_values to be numbers"),
        ("token types", {"seq_lengths": [4, 4]}, {}, "seq_lengths that add up to 13, got [4, 4]"),
        ("token types", {"cu_seq_lens_q": [0, 4, 13]}, {}, "position_ids beside cu_seq_lens_q"),
        ("answers", {"start_positions": None}, {}, "expected a loss from the model, got none"),
    ],
)
def test_bad_input_is_named(task, change, options, message):
    model, docs = TASKS[task][0]()
    with pytest.raises(ValueError, match=re.escape(message)):
        gramtorch.gram(model, [docs[0], docs[1] | change], **options)
