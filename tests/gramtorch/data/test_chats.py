"""Every template that TRL ships gives the template's own tokens, with labels on the replies."""

from pathlib import Path

import pytest
import trl
from jinja2 import TemplateError

import gramtorch
from gramtorch.data import chats, replies
from tests.support.texts import byte_model, byte_tokenizer, chat, trainer

pytestmark = pytest.mark.cpu_default
TEMPLATES = {
    f.stem: f.read_text("utf-8")
    for f in sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja"))
}
TURNS = chat(
    "Question one?",
    "Answer one.",
    "Question two?",
    "Answer two.",
    "Question three?",
    "Answer three.",
)
CALL = {
    "type": "function",
    "id": "abcdefghi",
    "function": {"name": "tide", "arguments": {"port": "Answer north"}},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "Its height",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "Where"}},
            },
        },
    }
]
RESULT = {
    "role": "tool",
    "name": "tide",
    "tool_call_id": "abcdefghi",
    "content": "Question of height",
}
CHATS = {
    "three exchanges": TURNS,
    "a system prompt": [{"role": "system", "content": "Question nothing."}, *TURNS],
    "content parts": [t | {"content": [{"type": "text", "text": t["content"]}]} for t in TURNS],
    "thinking": [
        t | {"content": f"<think>\nHm.\n</think>\n\n{t['content']}"} if i % 2 else t
        for i, t in enumerate(TURNS)
    ],
    "a tool call": [
        TURNS[0],
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        RESULT,
        *TURNS[1:],
    ],
    "an opening reply": TURNS[1:],
}


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


def scored(tokenizer, row, **options):
    (doc,) = gramtorch.encode(tokenizer, [row], **options)
    return tokenizer.decode([token for token in doc["labels"] if token != -100])


def refuses(tokenizer, row):
    """Whether the template itself rules such a chat out."""
    try:
        chats.Chat(tokenizer, tokenizer.chat_template, row["messages"], {"tools": row.get("tools")})
    except (TemplateError, chats.TemplateError):
        return True
    return False


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template_labels_the_replies_and_nothing_that_was_asked(tokenizer, name):
    tokenizer.chat_template = TEMPLATES[name]
    for kind, turns in CHATS.items():
        row = {"messages": turns} | ({"tools": TOOLS} if kind == "a tool call" else {})
        if kind not in ("three exchanges", "content parts") and refuses(tokenizer, row):
            continue
        every, last = (scored(tokenizer, row, loss_on=part) for part in ("assistant", "last"))
        assert [every.count(turn["content"]) for turn in TURNS[1::2]] == [1, 1, 1], (kind, every)
        assert "Question" not in every, (kind, every)
        assert "Answer three." in last, (kind, last)
        assert not any(word in last for word in ("Question", "Answer two")), (kind, last)
    muted = [turn | {"weight": int(i != 3)} for i, turn in enumerate(TURNS)]
    text = scored(tokenizer, {"messages": muted})
    assert [text.count(turn["content"]) for turn in TURNS] == [0, 1, 0, 0, 0, 1], text


@pytest.mark.parametrize("name", TEMPLATES)
def test_replies_are_found_with_no_help_from_the_template(tokenizer, name):
    """A template of the user's own has no training twin, but may rewrite turns just as these do."""
    for kind, turns in CHATS.items():
        try:
            rendered = chats.Chat(tokenizer, TEMPLATES[name], turns, {})
        except chats.TemplateError:
            continue
        texts = [rendered.text[a:b] for a, b in replies.reply_spans(rendered).values()]
        assert not any("Question" in text for text in texts), (kind, texts)
        assert "".join(texts).count("Answer") == rendered.text.count("Answer"), (kind, texts)
        # Something closes each reply, except in GLM's, where the next turn's opening does.
        assert name.startswith("glm") or not any(text.endswith(".") for text in texts), (
            kind,
            texts,
        )


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3", "gemma", "gptoss"])
@pytest.mark.parametrize("loss_on", ["assistant", "last", "all"])
def test_tokens_and_labels_are_sft_trainers(name, loss_on, tmp_path):
    tokenizer = byte_tokenizer(TEMPLATES[name])
    row = (
        {"prompt": TURNS[:-1], "completion": TURNS[-1:]}
        if loss_on == "last"
        else {"messages": TURNS}
    )
    run = trainer(
        "SFT", byte_model(), [row], tmp_path, tokenizer, assistant_only_loss=loss_on == "assistant"
    )
    expected = {key: run.train_dataset[0][key] for key in ("input_ids", "labels")}
    assert (
        gramtorch.encode(tokenizer, [row, {"messages": TURNS}], loss_on=loss_on) == [expected] * 2
    )


def test_turns_of_weight_zero_are_left_out_of_every_token_too():
    muted = [turn | {"weight": int(i != 1)} for i, turn in enumerate(TURNS[:4])]
    text = scored(byte_tokenizer(), {"messages": muted}, loss_on="all")
    assert (
        text
        == "[user]Question one?</s>[assistant][user]Question two?</s>[assistant]Answer two.</s>"
    )


def test_arguments_of_a_call_may_be_json_text():
    call = CALL | {"function": {"name": "tide", "arguments": '{"port": "north"}'}}
    turns = [TURNS[0], {"role": "assistant", "tool_calls": [call]}]
    assert scored(byte_tokenizer(), {"messages": turns}) == "port=north</s>"
