"""Files and models as other trainers save them, rebuilt on tiny random models with no network."""

import copy
import gzip
import io
import json
import runpy
import shutil
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import datasets
import huggingface_hub.constants
import peft
import pytest
import safetensors.torch
import torch
import transformers
import trl
import yaml

import gramtorch
from tests.support.texts import byte_tokenizer

pytestmark = pytest.mark.cpu_default
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
FACTS = [  # a question, a good reply and a bad one
    ("Colour of grass?", "Green.", "Purple, I say."),
    ("Two plus two?", "Four.", "Nine."),
    ("Capital of Peru?", "Lima.", "Oslo town."),
    ("Do owls fly?", "They do.", "Never."),
]
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


CHATS = [{"messages": [user(q), reply(good)]} for q, good, _ in FACTS]
TEXTS = [{"text": f"{q} {good}"} for q, good, _ in FACTS]
PAIRS = [{"prompt": [user(q)], "chosen": [reply(a)], "rejected": [reply(b)]} for q, a, b in FACTS]


@pytest.fixture(autouse=True)
def offline_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


def tokenizer():
    return byte_tokenizer(TEMPLATE)


def base(kind="Llama", **config):
    """A tiny model, which is also saved in the folder `lm`."""
    torch.manual_seed(0)
    config |= {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 64}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
    config = getattr(transformers, f"{kind}Config")(max_position_embeddings=4096, **config)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("lm")
    tokenizer().save_pretrained("lm")
    return transformers.AutoModelForCausalLM.from_pretrained("lm")


def lora(**options):
    usual = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**usual | options)


def adapted(**options):
    """A model whose adapter looks trained, and is also saved in the folder `adapter`."""
    model = peft.get_peft_model(base(), lora(**options))
    for name, param in model.named_parameters():
        if "lora_B" in name:
            param.data.normal_(0, 0.05)
    model.save_pretrained("adapter")
    return model


def edit_config(**changes):
    with open("adapter/adapter_config.json") as file:
        config = json.load(file)
    with open("adapter/adapter_config.json", "w") as file:
        json.dump(config | changes, file)


def token_docs(*lengths):
    rng = torch.Generator().manual_seed(0)
    rows = [
        torch.randint(10, 200, (n,), generator=rng).tolist() for n in lengths or (9, 14, 11, 20)
    ]
    return [{"input_ids": row, "labels": row} for row in rows]


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def loss_of(model, doc):
    logits = model(input_ids=torch.tensor([doc["input_ids"]])).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(doc["labels"][1:]))


def flat(loss, params):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, params)]).double()


def gradients(model, docs):
    """Float64 autograd, one document at a time."""
    model = copy.deepcopy(model).double().eval()
    return torch.stack([flat(loss_of(model, doc), trainable(model)) for doc in docs])


def by_autograd(model, docs):
    rows = gradients(model, docs)
    return rows @ rows.T


def under_adam(model, docs, optimizer):
    """The Gram under Adam's next step, with each group's rate relative to the first group's."""
    groups = {param: group for group in optimizer.param_groups for param in group["params"]}
    diagonal = []
    for param in trainable(model):
        group, state = groups[param], optimizer.state[param]
        moment = state["exp_avg_sq"].double() / (1 - group["betas"][1] ** float(state["step"]))
        rate = group["lr"] / optimizer.param_groups[0]["lr"]
        diagonal.append(rate / (moment.sqrt() + group["eps"]).flatten())
    rows = gradients(model, docs)
    return rows * torch.cat(diagonal) @ rows.T


def by_trainer(trainer):
    """The Gram of a real trainer's own loss on its own rows."""
    model, trainer.current_gradient_accumulation_steps = trainer.model.train(), 1
    batches = (trainer.data_collator([row]) for row in trainer.train_dataset)
    rows = torch.stack([flat(trainer.compute_loss(model, b), trainable(model)) for b in batches])
    return rows @ rows.T


def trl_trainer(kind, model, rows, peft_config=None, **settings):
    arguments = getattr(trl, f"{kind}Config")("run", **QUIET | {"bf16": False} | settings)
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
        peft_config=peft_config,
    )


def by_dpo_trainer():
    """DPOTrainer's Gram of PAIRS for `adapted()`, with the base as the reference."""
    trainer = trl_trainer("DPO", adapted(), PAIRS)
    for name, param in trainer.model.named_parameters():
        if "lora_B.ref" in name:
            param.data.zero_()
    return by_trainer(trainer)


def train(model, optimizer=None):
    """Saves run/checkpoint-2 and run/checkpoint-4, and returns the optimizer."""
    run = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 1}
    run |= {"learning_rate": 1e-3, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments("run", **QUIET | run)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=token_docs(), optimizers=(optimizer, None)
    )
    trainer.train()
    return trainer.optimizer.optimizer


def error(got, expected, *, any_scale=False):
    got, expected = got.double(), expected.double()
    if any_scale:
        got = got * (got * expected).sum() / got.square().sum()
    return float((got - expected).norm() / expected.norm())


def jsonl(rows, name="docs.jsonl"):
    with open(name, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return name


class Done(NamedTuple):
    status: int
    output: str
    gram: torch.Tensor | None = None


def command(*args):
    """`gramkernels ARGS`, in this process."""
    output, status, before = io.StringIO(), 0, sys.argv
    sys.argv = ["gramkernels", *map(str, args)]
    try:
        with redirect_stdout(output), redirect_stderr(output):
            runpy.run_module("gramtorch", run_name="__main__")
    except SystemExit as end:
        status = end.code or 0
    finally:
        sys.argv = before
    return Done(status, " ".join(output.getvalue().split()))


def gram(docs, *options, model="adapter"):
    docs = docs if isinstance(docs, str) else jsonl(docs)
    done = command("gram", model, docs, "--out", "G.safetensors", "--overwrite", *options)
    if done.status:
        return done
    return done._replace(gram=safetensors.torch.load_file("G.safetensors")["gram"].clone())


def assert_right(done, expected):
    assert done.status == 0, done.output[done.output.find("Error") :]
    off = error(done.gram, expected)
    assert off < 1e-3, f"off by {off:.0%}"


def assert_refused(done, cause):
    assert done.status
    assert cause in done.output


# Rows with a prompt or a loss in other fields


def test_value_parts():
    """LlamaFactory's data/v1_sft_demo.jsonl."""
    expected = by_autograd(adapted(), gramtorch.encode(tokenizer(), CHATS))
    rows = copy.deepcopy(CHATS)
    for turn in (turn for row in rows for turn in row["messages"]):
        turn["content"] = [{"type": "text", "value": turn["content"]}]
    assert_right(gram(rows), expected)


def test_kto():
    """LlamaFactory's data/kto_en_demo.json. KTOTrainer pushes a false row's reply down."""
    adapted()
    for key in "label", "kto_tag":
        assert_refused(gram([row | {key: i % 2 == 0} for i, row in enumerate(CHATS)]), "KTO")


def test_grpo():
    """The columns of GRPOTrainer's completions/*.parquet; bergson PR 35."""
    advantages = torch.tensor([1.0, -1.0, 0.5, -0.5])
    rows = [{"prompt": q, "completion": f" {good}"} for q, good, _ in FACTS]
    plain = by_autograd(adapted(), gramtorch.encode(tokenizer(), rows))
    rows = [r | {"step": 1, "advantage": a} for r, a in zip(rows, advantages.tolist(), strict=True)]
    datasets.Dataset.from_list(rows).to_parquet("rollouts.parquet")
    assert_right(gram("rollouts.parquet"), plain * advantages * advantages[:, None])


@pytest.mark.parametrize(
    "layout",
    [
        lambda q, a, b: {"question": q, "chosen": a, "rejected": b, "system": ""},
        lambda q, a, b: {"instruction": q, "input": "", "chosen": a, "rejected": b},
        lambda q, a, b: {"prompt": q, "chosen": [reply(a)], "rejected": [reply(b)]},
        lambda q, a, b: {"messages": [user(q)], "chosen": reply(a), "rejected": reply(b)},
        lambda q, a, b: {"messages": [user(q), reply(a)], "rejected_response": b},
        lambda q, a, b: {"query": q, "response": a, "rejected_response": b},
        lambda q, a, b: {
            "conversations": [{"from": "human", "value": q}],
            "chosen": {"from": "gpt", "value": a},
            "rejected": {"from": "gpt", "value": b},
        },
        lambda q, a, b: {
            "prompt": q,
            "chosen": [user(q), reply(a)],
            "rejected": [user(q), reply(b)],
            "messages": [user(q), reply(a)],
        },
    ],
)
def test_pair_prompt(layout):
    """The layouts of axolotl, LlamaFactory, ms-swift and UltraFeedback all keep their prompt."""
    expected = by_dpo_trainer()
    assert_right(gram([layout(*fact) for fact in FACTS]), expected)


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"train": False}, {"loss_weight": 0.0}, {"masked": True}], ids=str
)
def test_a_turn_that_is_not_trained_on(flag):
    def rows(**flag):
        return [
            {"messages": [user(q), reply(b, **flag), user("Sure?"), reply(a)]} for q, a, b in FACTS
        ]

    expected = by_autograd(adapted(), gramtorch.encode(tokenizer(), rows(), loss_on="last"))
    assert_right(gram(rows(**flag)), expected)
    assert_refused(gram(rows(train_detail=[1])), "'train_detail'")


def test_words_with_no_place_are_refused_and_other_columns_are_named():
    adapted()
    rows = [{"prompt": q, "completion": a, "context": b, "url": "u"} for q, a, b in FACTS]
    assert_refused(gram(rows), "--columns context=")
    assert "play no part in the loss: 'url'" in gram(rows, "--columns", "context=").output


def test_columns_of_other_names(tmp_path):
    rows = [{"prompt": q, "completion": a} for q, a, _ in FACTS]
    expected = by_autograd(adapted(), gramtorch.encode(tokenizer(), rows))
    (tmp_path / "d.csv").write_text("In;Out\n" + "".join(f"{q};{a}\n" for q, a, _ in FACTS))
    assert_refused(gram("d.csv"), "--columns")
    for columns in "prompt=In,completion=Out", "in=prompt, out=completion":
        assert_right(gram("d.csv", "--columns", columns), expected)


def test_select_columns(tmp_path):
    """A folder of shards. `select` promises the chosen rows with the fields that they had."""
    adapted()
    (tmp_path / "pool").mkdir()
    jsonl([row | {"source": "web"} for row in TEXTS], "pool/train-00000-of-00001.jsonl")
    done = command(
        "select",
        "adapter",
        "pool",
        "--queries",
        jsonl(TEXTS[:1]),
        "--top",
        1,
        "--out",
        "best.jsonl",
    )
    assert done.status == 0, done.output
    assert json.loads((tmp_path / "best.jsonl").read_text()).get("source") == "web"


# Ordinary files


def test_rendered_text():
    """unsloth 575. Its notebooks train on a rendered `text`, and keep the chat beside it."""
    texts = [tokenizer().apply_chat_template(row["messages"], tokenize=False) for row in CHATS]
    expected = by_autograd(adapted(), gramtorch.encode(tokenizer(), texts))
    rows = [
        {"conversations": row["messages"], "text": text}
        for row, text in zip(CHATS, texts, strict=True)
    ]
    assert_right(gram(rows, "--loss-on", "all"), expected)


def test_openai_pairs():
    """microsoft-foundry/fine-tuning's SCHEMA.md for DPO."""
    expected = by_dpo_trainer()
    rows = [
        {
            "input": {"messages": row["prompt"]},
            "preferred_output": row["chosen"],
            "non_preferred_output": row["rejected"],
        }
        for row in PAIRS
    ]
    assert_right(gram(rows), expected)


@pytest.mark.parametrize("keys", ["question-answer", "instruction-response"])
def test_columns(keys):
    """GSM8K's and Dolly's columns, which ms-swift reads as a chat."""
    expected = by_autograd(adapted(), gramtorch.encode(tokenizer(), CHATS))
    done = gram([dict(zip(keys.split("-"), fact[:2], strict=True)) for fact in FACTS])
    assert_right(done, expected)


def test_gzip(tmp_path):
    """A compressed file gives the same documents."""
    expected = by_autograd(adapted(), gramtorch.encode(tokenizer(), TEXTS))
    (tmp_path / "docs.jsonl.gz").write_bytes(gzip.compress((tmp_path / jsonl(TEXTS)).read_bytes()))
    assert_right(gram("docs.jsonl.gz"), expected)


# The run's settings

RUN = {"learning_rate": 1e-4, "num_train_epochs": 1, "per_device_train_batch_size": 2}


def predict(settings, *options):
    with open("run.yaml", "w") as file:
        yaml.safe_dump(settings, file)
    run = "--subset", "0-3", "--args", "run.yaml", "--out", "changes.json", "--overwrite"
    done = command("predict", "adapter", jsonl(CHATS), *run, *options)
    if done.status:
        return done
    with open("changes.json") as file:
        return done._replace(gram=torch.tensor([row["change"] for row in json.load(file)]))


@pytest.mark.parametrize("extra", ["model", "packing_off", "SFTConfig"])
def test_recipes(extra):
    """alignment-handbook's recipes. None of these settings changes the run."""
    adapted()
    settings = {
        "model": {"model_name_or_path": "lm", "use_peft": True, "lora_r": 4},
        "packing_off": {"packing": False},
        "SFTConfig": json.loads(trl.SFTConfig("run", bf16=False, **QUIET | RUN).to_json_string()),
    }[extra]
    expected = predict(RUN, "--loss-on", "all").gram
    assert_right(predict(RUN | settings, "--loss-on", "all"), expected)


def test_yaml_loss():
    """The file says that every token was trained on."""
    model, settings = adapted(), RUN | {"assistant_only_loss": False}
    done, before = predict(settings), copy.deepcopy(model).eval()
    trl_trainer("SFT", model, CHATS, **settings).train()
    with torch.no_grad():
        docs = gramtorch.encode(tokenizer(), CHATS, loss_on="all")
        real = torch.stack([loss_of(model.eval(), d) - loss_of(before, d) for d in docs])
    assert error(done.gram, real) < 0.02


def test_max_length():
    """trl PR 3630. SFTTrainer cuts at 1,024 tokens by default."""
    rows = [{"text": f"{q} " * (1030 // len(q)) + f"{bad} " * 40} for q, _, bad in FACTS[:2]]
    expected = by_trainer(trl_trainer("SFT", adapted(), rows))
    done = gram(rows)
    assert "--max-length" in done.output
    assert_right(gram(rows, "--max-length", 1024), expected)


@pytest.mark.parametrize("settings", [{"beta": 0.01}, {"loss_type": ["ipo"]}], ids=["beta", "ipo"])
def test_dpo_settings(settings):
    """alignment-handbook's DPO recipes."""
    trainer = trl_trainer("DPO", base(), PAIRS, lora(), max_steps=4, learning_rate=1e-2, **settings)
    trainer.train()
    done = gram(PAIRS, model="run/checkpoint-4")
    assert_right(done, by_trainer(trainer))


# Optimizers


def loraplus(model):
    from peft.optimizers import create_loraplus_optimizer

    return create_loraplus_optimizer(model, torch.optim.AdamW, lr=1e-4, loraplus_lr_ratio=16)


def test_loraplus():
    """peft PR 1915. Its groups have rates of their own."""
    model, docs = adapted(), token_docs()
    expected = under_adam(model, docs, train(model, loraplus(model)))
    done = gram(docs, "--precond", "run/checkpoint-4", model="run/checkpoint-4")
    assert done.status == 0, done.output[done.output.find("Error") :]
    assert error(done.gram, expected, any_scale=True) < 1e-3


def test_optimizer_bin(tmp_path):
    """accelerate's name for FSDP's state."""
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model, docs, folder = adapted(), token_docs(), tmp_path / "run/checkpoint-4"
    optimizer = train(model)
    torch.save(get_optimizer_state_dict(model, optimizer), folder / "optimizer.bin")
    (folder / "optimizer.pt").unlink()
    assert_right(gram(docs, "--precond", folder, model=folder), under_adam(model, docs, optimizer))


# Models and adapters


def after_default_sft():
    """`trainer.model` after SFTTrainer's default bf16, and the same weights loaded afresh."""
    trainer = trl_trainer("SFT", adapted(), TEXTS, max_steps=2, bf16=True)
    trainer.train()
    fresh = peft.AutoPeftModelForCausalLM.from_pretrained("run/checkpoint-2", is_trainable=True)
    return trainer.model, fresh, gramtorch.encode(tokenizer(), TEXTS)


@pytest.mark.parametrize("what", ["fast_path", "precision", "token_scores"])
def test_trainer_model(what):
    """accelerate PR 860, issue 2513. Its autocast stays around `forward` after training."""
    model, fresh, docs = after_default_sft()
    expected = by_autograd(fresh, docs)
    if what == "fast_path":
        with warnings.catch_warnings():
            warnings.simplefilter("error", gramtorch.SlowPathWarning)
            gramtorch.gram(model, docs)
    elif what == "precision":
        assert error(gramtorch.gram(model, docs, precision="float32"), expected) < 1e-4
    else:
        sums = [own.sum() for own in gramtorch.token_scores(model, docs, docs[0])]
        assert error(torch.stack(sums), expected[:, 0]) < 0.05


def with_add_adapter():
    model = base()
    model.add_adapter(lora(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    train(model)
    return model


@pytest.mark.parametrize("what", ["other_step", "checkpoints"])
def test_add_adapter(what):
    """transformers 34660. With transformers' own `add_adapter`, the saved names have a prefix."""
    model, docs = with_add_adapter(), token_docs()
    if what == "other_step":  # A PeftModel's is refused.
        with pytest.raises(ValueError, match="weights"):
            gramtorch.gram(model, docs, precond="run/checkpoint-2")
    else:
        twin = peft.AutoPeftModelForCausalLM.from_pretrained("run/checkpoint-4", is_trainable=True)
        expected = gramtorch.gram(twin, docs, checkpoints="run")
        assert error(gramtorch.gram(model, docs, checkpoints="run"), expected) < 1e-3


def test_old_experts(tmp_path):
    """transformers PR 43261. Fusing gate and up adds zero blocks to b, which were never trained."""
    base("Qwen3Moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, head_dim=16)
    shapes, saved = {"gate_proj": (32, 16), "up_proj": (32, 16), "down_proj": (16, 32)}, {}
    key = "base_model.model.model.layers.{}.mlp.experts.{}.{}.lora_{}.weight".format
    for layer, expert in ((layer, expert) for layer in range(2) for expert in range(4)):
        for name, (inputs, outputs) in shapes.items():
            saved[key(layer, expert, name, "A")] = 0.1 * torch.randn(4, inputs)
            saved[key(layer, expert, name, "B")] = 0.1 * torch.randn(outputs, 4)
    lora(target_modules=list(shapes), lora_alpha=4, base_model_name_or_path="lm").save_pretrained(
        "adapter"
    )
    safetensors.torch.save_file(saved, tmp_path / "adapter/adapter_model.safetensors")

    assert_refused(gram(token_docs()), "expected all its tensors to load")


def test_a_saved_tensor_that_does_not_load_and_a_trained_one_that_was_not_saved():
    adapted(target_modules=["q_proj", "v_proj"])
    edit_config(target_modules=["q_proj"])
    assert_refused(gram(token_docs()), "v_proj.lora_A.weight does not")
    adapted()
    edit_config(modules_to_save=["norm"])
    assert_refused(gram(token_docs()), "norm")


def test_a_named_adapter():
    model, docs = peft.get_peft_model(base(), lora(init_lora_weights=False), "mine"), token_docs()
    expected = under_adam(model, docs, train(model))
    assert_right(gram(docs, "--precond", "run", model="run"), expected)
    with pytest.raises(ValueError, match="other weights"):
        gramtorch.gram(model, docs, precond="run/checkpoint-2")
    rates = "--checkpoints", "run/checkpoint-4=0.5"
    assert_right(gram(docs, *rates, model="run"), expected / 2)


@pytest.mark.parametrize("how", ["moved", "unnamed"])
def test_base(how, tmp_path):
    """optimum-habana PR 557; torchtune PR 933."""
    expected = by_autograd(adapted(), token_docs())
    edit_config(base_model_name_or_path=str(tmp_path / "gone") if how == "moved" else None)
    done = gram(token_docs())
    assert done.status != 0
    assert "--base" in done.output, done.output
    assert_right(gram(token_docs(), "--base", "lm"), expected)


def test_revision(tmp_path):
    """unsloth 492. Its adapters of 2024 name a revision that their base does not have."""
    expected, repo = by_autograd(adapted(), token_docs()), tmp_path / "hub/models--someone--tiny"
    shutil.copytree("lm", repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("a" * 40)
    edit_config(base_model_name_or_path="someone/tiny")
    assert_right(gram(token_docs()), expected)
    edit_config(revision="unsloth")
    assert_refused(gram(token_docs()), "revision 'unsloth'")


def test_mlx(tmp_path):
    """mlx-examples PR 636. Its adapter is in safetensors, but not in PEFT's."""
    base()
    (tmp_path / "adapter").mkdir()
    config = {"model": "lm", "num_layers": 1, "lora_parameters": {"rank": 4, "scale": 20.0}}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config))
    owner = "model.layers.1.self_attn.q_proj"
    weights = {f"{owner}.lora_a": torch.ones(32, 4), f"{owner}.lora_b": torch.zeros(4, 32)}
    safetensors.torch.save_file(weights, tmp_path / "adapter/adapters.safetensors")
    assert "Pickled" not in gram(token_docs()).output
