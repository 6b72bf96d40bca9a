import pytest
import transformers

from gramtorch.data.texts import Limit, encode

TURNS = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["Hi", "Hello", "Sum?", "Four"], strict=True)
]


@pytest.fixture
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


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
    [(None, "chat template"), ("{{ messages[-1].content }}", "rewrites turn 1")],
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
    chat = {"messages": [{"role": role, "content": f"turn {i}"} for i, role in enumerate(roles)]}
    rendered, render = [], tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer,
        "apply_chat_template",
        lambda own, **o: rendered.append(len(own)) or render(own, **o),
    )
    found = encode(tokenizer, chat)
    assert sum(rendered) < 10 * len(roles)
    monkeypatch.setattr("gramtorch.data.texts._FEW_TURNS", len(roles))
    assert found == encode(tokenizer, chat)
