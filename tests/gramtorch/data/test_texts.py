import pytest
import transformers

import gramtorch
from gramtorch.data.encoding import Encoding
from gramtorch.data.texts import Encoder
from gramtorch.data.tokenising import Limit
from tests.support.texts import BOS, EOS, PAIRS, byte_model, byte_tokenizer, chat, trainer

TURNS = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["Hi", "Hello", "Sum?", "Four"], strict=True)
]


@pytest.fixture
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def encode(tokenizer, row, limit=None):
    return Encoder(tokenizer, Encoding(eos=False), None, limit)(row)


def labelled(tokenizer, **fields):
    labels = encode(tokenizer, fields)["labels"]
    return tokenizer.decode([label for label in labels if label != -100])


def test_the_loss_is_on_completions_and_assistants(tokenizer):
    assert labelled(tokenizer, prompt="The sky is", completion=" blue.") == " blue."
    assert labelled(tokenizer, messages=TURNS) == "Hello<|im_end|>\nFour<|im_end|>\n"
    assert labelled(tokenizer, prompt=TURNS[:3], completion=TURNS[3:]) == "Four<|im_end|>\n"


def test_a_template_is_not_given_a_second_bos(tokenizer):
    tokenizer.add_bos_token = True
    assert tokenizer("Hi")["input_ids"][0] == tokenizer.bos_token_id
    ids = encode(tokenizer, {"messages": TURNS})["input_ids"]
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(TURNS, tokenize=False)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "chat template"),
        ("{{ messages[-1].content | reverse }}", "changes the content of turn 1"),
    ],
)
def test_unusable_templates(tokenizer, template, message):
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=message):
        labelled(tokenizer, messages=TURNS)


@pytest.mark.parametrize("form", ["text", "completion"])
def test_a_huge_text_is_read_only_as_far_as_the_context(tokenizer, form):
    def fields(count):
        text = "some words go here. " * count
        return {"text": text} if form == "text" else {"prompt": "Say: ", "completion": text}

    found = encode(tokenizer, fields(500_000), limit=Limit(64, truncate=True))
    assert 128 < len(found["input_ids"]) < 1000
    assert all(found[key][:64] == own[:64] for key, own in encode(tokenizer, fields(99)).items())
    with pytest.raises(ValueError, match="expected at most 64 tokens"):
        encode(tokenizer, fields(500_000), limit=Limit(64))


def test_a_long_chat_takes_linear_time_and_keeps_its_labels(tokenizer, monkeypatch):
    roles = ["system", *["user", "assistant", "user", "tool", "assistant", "assistant"] * 60]
    row = {"messages": [{"role": role, "content": f"turn {i}"} for i, role in enumerate(roles)]}
    tokenizer.chat_template += "{# TRL does not know this one. #}"
    rendered, render = [], tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer,
        "apply_chat_template",
        lambda own, **o: rendered.append(len(own)) or render(own, **o),
    )
    found = encode(tokenizer, row)
    assert sum(rendered) < 10 * len(roles)
    monkeypatch.setattr("gramtorch.data.replies._FEW_TURNS", len(roles))
    assert found == encode(tokenizer, row)


@pytest.mark.cpu_default
@pytest.mark.parametrize("loss_on", ["assistant", "all"])
@pytest.mark.parametrize("form", ["text", "completion"])
def test_texts_are_tokenised_as_sft_trainer_does(tokenizer, form, loss_on, tmp_path):
    tokenizer.add_bos_token = True
    pairs = [
        *PAIRS,
        ("The sky is ", "blue"),
        (tokenizer.bos_token + "Hi", " there" + tokenizer.eos_token),
    ]
    rows = [{"text": p + c} if form == "text" else {"prompt": p, "completion": c} for p, c in pairs]
    only = {"completion_only_loss": False} if loss_on == "all" else {}
    run = trainer("SFT", byte_model(vocab_size=len(tokenizer)), rows, tmp_path, tokenizer, **only)
    expected = [{key: row[key] for key in ("input_ids", "labels")} for row in run.train_dataset]
    assert gramtorch.encode(tokenizer, rows, loss_on=loss_on) == expected


def test_the_end_token_can_be_left_off():
    tokenizer = byte_tokenizer()
    docs = [gramtorch.encode(tokenizer, ["Hi"], eos=eos)[0] for eos in (True, False)]
    assert [tokenizer.decode(doc["input_ids"]) for doc in docs] == [f"{BOS}Hi{EOS}", f"{BOS}Hi"]


def test_sharegpt_and_alpaca_rows_equal_the_same_chat():
    turns = [{"from": "human", "value": "Translate.\nTide"}, {"from": "gpt", "value": "Marée"}]
    rows = [
        {"conversations": turns},
        {"instruction": "Translate.", "input": "Tide", "output": "Marée"},
    ]
    expected = gramtorch.encode(byte_tokenizer(), [{"messages": chat("Translate.\nTide", "Marée")}])
    assert gramtorch.encode(byte_tokenizer(), rows) == expected * 2
    (plain,) = gramtorch.encode(tokenizer := byte_tokenizer(None), rows[1:])
    assert tokenizer.decode(plain["input_ids"]).endswith(
        f"### Input:\nTide\n\n### Response:Marée{EOS}"
    )
    assert tokenizer.decode([t for t in plain["labels"] if t >= 0]) == f"Marée{EOS}"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "audio": "a.wav"}, "expected no 'audio'"),
        ({"text": "a", "image": "a.png"}, "expected a model with an image processor"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "got a part 'image'"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "weight 0 or 1"),
        ({"text": "a", "label": "good"}, "expected a label that is a number"),
        ({"messages": chat("a", "b"), "tools": "[{"}, "expected JSON in 'tools'"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(row, message):
    with pytest.raises(ValueError, match=rf"rows\[1\]: .*{message}"):
        gramtorch.encode(byte_tokenizer(), ["fine", row])
