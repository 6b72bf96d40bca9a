"""The command takes the checkpoints and files that people train with, and the trainer's loss."""

import json

import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

import gramtorch
from gramtorch.cli import app
from gramtorch.models import loading
from tests.support.layers import error
from tests.support.models import loop_gram, own_loss, with_lora
from tests.support.texts import (
    EOS,
    PAIRS,
    VOCABULARY,
    byte_model,
    byte_tokenizer,
    chat,
    jsonl,
    saved_base,
    trainer,
    trainers_gram,
)

pytestmark = pytest.mark.cpu_default
COMPLETIONS = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `gram`, and returns its Gram and its output. An expected failure gives the output."""
    monkeypatch.chdir(tmp_path)

    def run(model, rows, *options, fails=False):
        file = rows if isinstance(rows, str) else jsonl(tmp_path / "docs.jsonl", rows)
        arguments = ["gram", model, file, "--out", "g", "--overwrite", *options]
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == fails, done.output
        return done.output if fails else (load_file("g")["gram"].clone(), done.output)

    return run


def base(kind=transformers.AutoModelForCausalLM, **options):
    return kind.from_pretrained(saved_base("base"), **options)


def adapted(model, **settings):
    model = with_lora(model, **settings)
    model.save_pretrained("adapter")
    return model


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (COMPLETIONS, []),
        ([{"text": prompt + answer} for prompt, answer in PAIRS], []),
        (
            [
                {
                    "messages": chat(*pair, "Sure?", "Yes."),
                    "tools": [{"name": "tide"}],
                    "chat_template_kwargs": {"terse": True},
                }
                for pair in PAIRS
            ],
            ["--loss-on", "all"],
        ),
    ],
    ids=["completions", "texts", "chats"],
)
def test_the_gram_of_sft_trainers_own_loss_from_its_checkpoint(command, rows, options):
    model = peft.get_peft_model(base(), peft.LoraConfig(r=4, task_type="CAUSAL_LM"))
    run = trainer("SFT", model, rows, "run", max_steps=3, learning_rate=1e-2)
    run.train()
    found, output = command("run/checkpoint-3", rows, *options)
    assert error(found, trainers_gram(run)) < 1e-4
    assert "Scoring the next-token loss on" in output
    expected = gramtorch.gram(model, run.train_dataset, precond=run.optimizer)
    assert (
        error(
            command("run/checkpoint-3", rows, *options, "--precond", "run/checkpoint-3")[0],
            expected,
        )
        < 1e-4
    )
    assert "other weights" in command(
        "base", rows, "--rank", 4, "--precond", "run/checkpoint-3", fails=True
    )


def test_the_gram_of_dpo_trainers_loss_with_its_reference_adapter(command):
    rows = [{"prompt": prompt, "chosen": answer, "rejected": " No."} for prompt, answer in PAIRS]
    run = trainer(
        "DPO",
        with_lora(base(), task_type="CAUSAL_LM"),
        rows,
        "run",
        beta=0.5,
        max_steps=2,
        learning_rate=1e-2,
    )
    run.train()
    found, output = command("run/checkpoint-2", rows, "--beta", 0.5)
    assert error(found, trainers_gram(run)) < 1e-4
    assert "DPO's loss on 2 pairs" in output


def test_tokenised_rows_stand_and_queries_are_scored_as_written(command, tmp_path):
    model = adapted(base())
    docs = [
        {"input_ids": [1, 50, 60, 70, 80], "labels": [-100, -100, 60, 70, 80], "text": "ignored"}
    ]
    found, output = command(
        "adapter", docs, "--queries", jsonl(tmp_path / "q.jsonl", [{"text": "Hi"}])
    )
    assert error(found, loop_gram(model, [*docs, byte_tokenizer()("Hi")])[:1, 1:]) < 1e-4
    assert "1 tokenised rows. Queries are scored as written." in output


def test_showing_a_documents_tokens(command):
    adapted(base())
    output = command("adapter", [{"prompt": "Hi\x1b", "completion": "[b]\n"}], "--show", 0)[1]
    assert rf"<s>·H·i·\x1b⟦[·b·]·\n·{EOS}⟧" in output
    assert "from 0 to 1, got 2" in command("adapter", COMPLETIONS, "--show", 2, fails=True)


def test_a_store_with_no_end_tokens_names_the_upgrade_step(command):
    adapted(base())
    old = command("adapter", COMPLETIONS, "--store", "job", "--no-eos")[0]
    assert "pass --no-eos" in command("adapter", COMPLETIONS, "--store", "job", fails=True)
    assert torch.equal(command("adapter", COMPLETIONS, "--store", "job", "--no-eos")[0], old)


def test_a_templates_error_names_the_line(command):
    calls = [
        [{"function": {"name": "tide", "arguments": own}}] for own in ({"port": "north"}, "north")
    ]
    rows = [
        {"messages": [*chat("Tide?"), {"role": "assistant", "content": None, "tool_calls": own}]}
        for own in calls
    ]
    assert "docs.jsonl, line 2" in command(saved_base("base"), rows, fails=True)


def test_a_model_with_no_adapter_says_so_and_offers_its_weights(command):
    model = base().eval()
    assert "gets a fresh one of rank 16" in command("base", COMPLETIONS)[1]
    found, output = command("base", COMPLETIONS, "--full")
    assert error(found, loop_gram(model, gramtorch.encode(byte_tokenizer(), COMPLETIONS))) < 1e-4
    assert "fresh" not in output


@pytest.mark.parametrize("labels", [["2", "0", "1"], ["0.5", "-1", "2"]], ids=["classes", "scores"])
def test_a_classifiers_adapter_and_a_table_with_labels(command, labels, tmp_path):
    count, kind = (3, int) if labels[0] == "2" else (1, float)
    model = adapted(
        base(transformers.AutoModelForSequenceClassification, num_labels=count), task_type="SEQ_CLS"
    )
    rows = list(zip(["a great film", "dull and slow", "fine"], labels, strict=True))
    (tmp_path / "docs.csv").write_text(
        "sep=;\nMy reviews;\nText;Label\n" + "".join(f"{t};{n}\n" for t, n in rows)
    )
    docs = [{"input_ids": byte_tokenizer().encode(text), "labels": kind(n)} for text, n in rows]
    assert error(command("adapter", "docs.csv")[0], loop_gram(model, docs, own_loss)) < 1e-4


def test_an_encoder_decoder_and_a_masked_model_load_as_their_own_classes(command):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 40, "num_layers": 1, "num_heads": 2}
    t5 = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    )
    bert = transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=VOCABULARY, hidden_size=24, num_hidden_layers=1)
    )
    tokenizer = byte_tokenizer()
    masked = [{"input_ids": [5, 6, 7, 8], "labels": [-100, 9, -100, i]} for i in range(3)]
    targets = [{"input_ids": tokenizer.encode(p), "labels": tokenizer.encode(c)} for p, c in PAIRS]
    for name, model, rows, docs in ("t5", t5, COMPLETIONS, targets), ("bert", bert, masked, masked):
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
        model = adapted(type(model).from_pretrained(name))
        assert error(command("adapter", rows)[0], loop_gram(model, docs, own_loss)) < 1e-4
    assert "expected 'input_ids' and 'labels'" in command("adapter", [{"text": "Hi"}], fails=True)


def test_a_multimodal_adapter_and_rows_with_images(command, tmp_path):
    template = (
        "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    tokenizer = byte_tokenizer(None)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    processor = transformers.LlavaProcessor(
        pixels, tokenizer, 4, "default", template, num_additional_image_tokens=1
    )
    sight = transformers.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=8,
        patch_size=4,
    )
    text = byte_model(vocab_size=VOCABULARY + 1).config
    config = transformers.LlavaConfig(
        vision_config=sight, text_config=text, image_token_index=VOCABULARY
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained("llava")
    processor.save_pretrained("llava")
    model = transformers.LlavaForConditionalGeneration.from_pretrained("llava")
    model, rows, docs = adapted(model, task_type="CAUSAL_LM", target_modules=["q_proj"]), [], []
    for (prompt, answer), colour in zip(PAIRS, ["red", "blue"], strict=True):
        (image := Image.new("RGB", (8, 8), colour)).save(tmp_path / f"{colour}.png")
        rows.append({"messages": chat(prompt, answer), "image": f"{colour}.png"})
        whole = f"[user]<image>{prompt}</s>[assistant]{answer}</s>"
        doc = {
            k: v[0]
            for k, v in processor(
                image, whole, add_special_tokens=False, return_tensors="pt"
            ).items()
        }
        docs.append(doc | {"labels": doc["input_ids"].clone()})
        docs[-1]["labels"][: -len(answer) - 1] = -100
    assert error(command("adapter", rows)[0], loop_gram(model, docs, own_loss)) < 1e-4


@pytest.mark.parametrize("key", ["modules_to_save", "trainable_token_indices"])
def test_an_adapter_with_added_tokens(command, key):
    tokenizer, model = byte_tokenizer(), base()
    tokenizer.add_tokens(["<tide>", "<loaf>"])
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    value = (
        ["embed_tokens", "lm_head"] if key == "modules_to_save" else [VOCABULARY, VOCABULARY + 1]
    )
    model = adapted(model, task_type="CAUSAL_LM", **{key: value})
    tokenizer.save_pretrained("adapter")
    rows = [{"text": "The <tide> rises."}, {"text": "Bake the <loaf> now."}]
    assert (
        error(command("adapter", rows)[0], loop_gram(model, gramtorch.encode(tokenizer, rows)))
        < 1e-4
    )


def test_the_bases_pinned_revision_is_asked_for(command, monkeypatch, tmp_path):
    adapted(base(), revision="v1")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == "v1"
    asked, load = [], transformers.LlamaForCausalLM.from_pretrained
    monkeypatch.setattr(
        transformers.LlamaForCausalLM,
        "from_pretrained",
        lambda *a, **k: asked.append(k["revision"]) or load(*a, **k),
    )
    loading.load(loading.Choice("adapter"))
    assert asked == ["v1"]


@pytest.mark.parametrize(("kind", "saved"), [("nf4", False), ("nf4", True), ("int8", False)])
def test_quantised_bases(command, kind, saved):
    pytest.importorskip("bitsandbytes")
    settings = (
        {"load_in_4bit": True, "bnb_4bit_quant_type": kind}
        if kind == "nf4"
        else {"load_in_8bit": True}
    )
    byte_model(hidden_size=64, intermediate_size=64).save_pretrained("base")
    options = {
        "quantization_config": transformers.BitsAndBytesConfig(**settings),
        "device_map": "cpu",
    }
    model = transformers.AutoModelForCausalLM.from_pretrained("base", **options)
    if saved:
        model.save_pretrained("base")
    byte_tokenizer().save_pretrained("base")
    # In eval mode, bitsandbytes may repack 4-bit layers to a form that rounds its inputs.
    model = adapted(model, task_type="CAUSAL_LM").train(kind == "nf4")
    found = command(
        "adapter", COMPLETIONS, *["--device-map", "auto"] if saved else ["--quantize", kind]
    )[0]
    assert error(found, loop_gram(model, gramtorch.encode(byte_tokenizer(), COMPLETIONS))) < 1e-4
