"""Preference pairs take the loss of DPOTrainer, or of RewardTrainer."""

import pytest
import torch
import transformers

import gramtorch
from tests.support.layers import error
from tests.support.models import loop_gram, shaken, with_lora
from tests.support.texts import byte_model, byte_tokenizer, chat, trainer, trainers_gram

pytestmark = pytest.mark.cpu_default
TRIPLES = [
    ("Tides?", " The moon.", " Wind."),
    ("Bread?", " Knead.", " Stir it."),
    ("Hi", " Hello", " Go"),
]
ROWS = {
    "texts": [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in TRIPLES],
    "no prompt": [{"chosen": p + c, "rejected": p + r} for p, c, r in TRIPLES],
    "chats": [{"chosen": chat(p, c), "rejected": chat(p, r)} for p, c, r in TRIPLES],
}


def fresh(name="llama"):
    model = with_lora(byte_model(name), task_type="CAUSAL_LM")
    for key, param in model.named_parameters():
        param.data.mul_("lora_B" not in key)
    return model


@pytest.mark.parametrize(
    ("name", "form", "route"),
    [
        ("llama", "texts", "packed"),
        ("llama", "no prompt", "packed"),
        ("gemma2", "chats", "packed"),
        ("falcon", "texts", "padded"),
    ],
)
def test_dpo_against_the_base_model(name, form, route, tmp_path, routes):
    run = trainer("DPO", fresh(name), ROWS[form], tmp_path, beta=0.3)
    model, docs = shaken(run.model), gramtorch.encode(byte_tokenizer(), ROWS[form])
    expected = trainers_gram(run)
    assert error(gramtorch.gram(model, docs, beta=0.3), expected) < 1e-4
    assert routes[0].name == route
    scores = gramtorch.token_scores(model, docs, docs[0], beta=0.3)
    assert error(torch.stack([own.sum() for own in scores]), expected[0]) < 1e-4
    assert len(scores[0]) == sum(map(len, docs[0].values())) + len(docs[0]["prompt_ids"])


@pytest.mark.parametrize("precomputed", [False, True])
def test_dpo_from_a_trained_adapter_takes_trls_reference(precomputed, tmp_path):
    run = trainer(
        "DPO", shaken(fresh()), ROWS["texts"], tmp_path, precompute_ref_log_probs=precomputed
    )
    model = shaken(run.model)
    flags = [param.requires_grad for param in model.parameters()]
    found = gramtorch.gram(model, run.train_dataset)
    assert [param.requires_grad for param in model.parameters()] == flags
    assert error(found, trainers_gram(run)) < 1e-4


def test_pairs_against_plain_queries_and_in_a_store(tmp_path):
    run, query = (
        trainer("DPO", fresh(), ROWS["texts"], tmp_path / "run"),
        {"input_ids": [1, 50, 60, 70]},
    )
    model, docs = shaken(run.model), list(run.train_dataset)

    def loss(model, doc):
        ids = torch.tensor([query["input_ids"]])
        return (
            model(ids, labels=ids).loss
            if doc is query
            else run.compute_loss(model, run.data_collator([doc]))
        )

    found = gramtorch.gram(model, docs, [query], store=tmp_path / "store")
    assert error(found, loop_gram(model, [*docs, query], loss)[:-1, -1:]) < 1e-4
    with pytest.raises(ValueError, match=r"beta was 0\.1, and is now 0\.5"):
        gramtorch.gram(model, docs, [query], store=tmp_path / "store", beta=0.5)


def test_a_model_with_no_adapter_needs_the_references_figures():
    with pytest.raises(ValueError, match=r"document 0 .* expected ref_chosen_logps"):
        gramtorch.gram(byte_model(), gramtorch.encode(byte_tokenizer(), ROWS["texts"]))


@pytest.mark.parametrize("form", ["texts", "chats"])
def test_a_reward_model(form, tmp_path, routes):
    base = transformers.LlamaForSequenceClassification(byte_model(num_labels=1).config)
    run = trainer("Reward", with_lora(base, task_type="SEQ_CLS"), ROWS[form], tmp_path)
    docs, expected = gramtorch.encode(byte_tokenizer(), ROWS[form]), trainers_gram(run)
    assert error(gramtorch.gram(run.model, docs), expected) < 1e-4
    assert routes[0].name == "padded"
    scores = gramtorch.token_scores(run.model, docs, docs[0])
    assert error(torch.stack([own.sum() for own in scores]), expected[0]) < 1e-4
