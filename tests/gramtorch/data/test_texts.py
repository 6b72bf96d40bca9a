import pytest
import transformers

from gramtorch.data.texts import encode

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
