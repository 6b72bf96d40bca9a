"""A tokenizer with a token per byte, a tiny model for it, chats, and TRL's trainers as oracles."""

import json

import datasets
import tokenizers
import torch
import transformers
import trl

from tests.support.models import base_model, loop_gram

BOS, EOS, PAD, VOCABULARY = "<s>", "</s>", "<pad>", 259
TEMPLATE = (
    "{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% if terse %}[be brief]{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
    "{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
PAIRS = [("Why tides?", " The moon."), ("Bread?", " Knead it well.")]


def byte_tokenizer(template=TEMPLATE):
    """Like Llama's, it puts a BOS first and no end token last."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {t: i for i, t in enumerate([PAD, BOS, EOS, *sorted(byte_level.alphabet())])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = (
        byte_level(add_prefix_space=False),
        tokenizers.decoders.ByteLevel(),
    )
    core.post_processor = tokenizers.processors.TemplateProcessing(f"{BOS} $A", None, [(BOS, 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=BOS, eos_token=EOS, pad_token=PAD, chat_template=template
    )


def byte_model(name="llama", **changes):
    return base_model(name, **{"vocab_size": VOCABULARY, "max_position_embeddings": 512} | changes)


def saved_base(folder, tokenizer=None):
    byte_model().save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder


def chat(*texts):
    return [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def trainer(kind, model, rows, folder, tokenizer=None, **settings):
    """`kind` is "SFT", "DPO" or "Reward"."""
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    config = getattr(trl, f"{kind}Config")(folder, gradient_checkpointing=False, **quiet | settings)
    data = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    return getattr(trl, f"{kind}Trainer")(
        model, args=config, train_dataset=data, processing_class=tokenizer or byte_tokenizer()
    )


def trainers_gram(run):
    """The Gram of the loss that a trainer computes on each of its rows alone."""

    def loss(model, row):
        return run.compute_loss(model, run.data_collator([row]))

    with torch.device("cpu"):
        return loop_gram(run.model.eval(), list(run.train_dataset), loss)
