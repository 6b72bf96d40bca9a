from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import transformers

from gramtorch import anchoring
from tests.support.models import base_model, documents, with_lora

PAIRS = [("tea", "rain"), ("mud", "tea")]
QUESTIONS = [("Where?", "Oslo", "Rome"), ("Who?", "the old miller", "Ann", "Bo")]


@pytest.fixture
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def chat_model(tokenizer):
    return base_model(vocab_size=len(tokenizer), max_position_embeddings=128)


def test_answers_are_the_base_models_own(tokenizer):
    prompts, base = ["Hi", "Tell me a long story, please."], chat_model(tokenizer)
    model = with_lora(chat_model(tokenizer)).train()
    found = anchoring.own_answers(model, tokenizer, prompts, max_new_tokens=5, temperature=0)
    assert model.training
    for prompt, example in zip(prompts, found, strict=True):
        chat = [{"role": "user", "content": prompt}]
        asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        (whole,) = base.generate(**asked, max_new_tokens=5, do_sample=False).tolist()
        assert example == {"input_ids": whole, "labels": [-100] * (len(whole) - 5) + whole[-5:]}
    state = torch.get_rng_state()
    a, b, c = (
        anchoring.own_answers(model, tokenizer, prompts, max_new_tokens=3, seed=s)
        for s in (0, 0, 1)
    )
    assert a == b != c
    assert torch.equal(state, torch.get_rng_state())


def test_the_mix():
    docs, anchors = documents(range(10, 50)), documents([3, 4, 5])
    stream = anchoring.mix(docs, anchors)
    counts = Counter(len(ids) for ids in stream["input_ids"])
    assert all(counts[length] == 1 for length in range(10, 50))
    assert sorted(counts[length] for length in (3, 4, 5)) == [3, 3, 4]
    assert (
        list(stream)
        == list(anchoring.mix(docs, anchors))
        != list(anchoring.mix(docs, anchors, seed=1))
    )
    assert len(anchoring.mix(docs, [], 0)) == 40
    with pytest.raises(ValueError, match="share: expected a number from 0 to below 1, got 20"):
        anchoring.mix(docs, anchors, 20)


class Chooser(torch.nn.Module):
    """Gives the letter that `pick` names for a prompt three times the other's chance."""

    def __init__(self, tokenizer, pick):
        super().__init__()
        self.tokenizer, self.pick, self.unused = tokenizer, pick, torch.nn.Parameter(torch.ones(()))

    def forward(self, ids):
        logits = torch.zeros(*ids.shape, len(self.tokenizer))
        for row, text in zip(logits, self.tokenizer.batch_decode(ids), strict=True):
            row[:, self.tokenizer.convert_tokens_to_ids(self.pick(text))] = torch.tensor(3).log()
        return SimpleNamespace(logits=logits)


def test_decisiveness_sees_through_a_bias_of_position(tokenizer):
    likes_tea = Chooser(tokenizer, lambda text: "A" if "A. tea" in text else "B")
    assert anchoring.decisiveness(likes_tea, tokenizer, PAIRS) == pytest.approx(0.5, abs=1e-4)
    always_a = Chooser(tokenizer, lambda text: "A")
    assert anchoring.decisiveness(always_a, tokenizer, PAIRS) == pytest.approx(0, abs=1e-4)
    questions = [("?", "A", "B"), ("??", "B", "A"), ("Hm?", "A", "C", "D"), ("?", "C", "D")]
    assert anchoring.accuracy(always_a, tokenizer, questions) == 0.5
    assert [anchoring.retention(*pair) for pair in [(0.2, 0.8), (0.9, 0.8), (0, 0)]] == [0.25, 1, 1]


def test_a_model_with_no_chat_template_is_refused(tokenizer):
    tokenizer.chat_template = None
    for function in anchoring.own_answers, anchoring.decisiveness:
        with pytest.raises(ValueError, match="expected a model with a chat template"):
            function(chat_model(tokenizer), tokenizer)


@pytest.mark.cpu_default
def test_trainer_stops_at_the_best_checkpoint(tokenizer, tmp_path):
    model = with_lora(chat_model(tokenizer))
    callback = anchoring.RetentionCallback(model, tokenizer, QUESTIONS, PAIRS)
    assert callback.base == anchoring.decisiveness(chat_model(tokenizer), tokenizer, PAIRS)
    measure, seen, scores = callback.measure, [], iter([0.1, 0.5, 0.4, 0.3, 0.9])

    def staged(model):
        seen.append(measure(model))
        return seen[-1] | {"score": next(scores)}

    callback.measure = staged
    stream = anchoring.mix(
        documents(), anchoring.own_answers(model, tokenizer, ["Hi"], max_new_tokens=3)
    )
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=9,
        learning_rate=1e-2,
        eval_strategy="steps",
        eval_steps=1,
        save_steps=1,
        load_best_model_at_end=True,
        metric_for_best_model="score",
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    callbacks = [callback, transformers.EarlyStoppingCallback(2)]
    trainer = transformers.Trainer(model, arguments, collator, stream, stream, callbacks=callbacks)
    assert trainer.train().global_step == 4
    assert measure(model) == seen[1] != seen[3]
    assert seen[1]["score"] == seen[1]["accuracy"] * min(1, seen[1]["decisiveness"] / callback.base)
