"""With no options, a checkpoint gives the loss of the trainer that wrote it, or a named refusal."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
import transformers
import trl
import yaml
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import gramtorch
from gramtorch.data.terms import PAIR_LOSSES
from gramtorch.prediction.arguments import Arguments
from gramtorch.recorded import encodings, settings
from tests.gramtorch.cli.test_commands import run
from tests.support.layers import error
from tests.support.models import shaken
from tests.support.texts import (
    TEMPLATE,
    byte_model,
    byte_tokenizer,
    chat,
    jsonl,
    trainer,
    trainers_gram,
)

pytestmark = pytest.mark.cpu_default
FACTS = [("Grass?", "Green.", "Purple, I say."), ("Two plus two, then?", "Four.", "Nine.")]
FACTS += [("Peru?", "Lima is its capital.", "Oslo."), ("Do owls fly by night or day?", "Yes", "No")]
MARKING = TEMPLATE.replace(
    "{{ m.content or '' }}",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}",
)
LAYOUTS = {
    "text": lambda q, a, b: {"text": f"{q} {a}"},
    "field": lambda q, a, b: {"body": f"{q} {a}", "text": b},
    "chat": lambda q, a, b: {"messages": chat(q, a, "Sure?", b), "system": "Unread."},
    "completion": lambda q, a, b: {"prompt": q, "completion": f" {a}"},
    "turns": lambda q, a, b: {"prompt": chat(q, b, "No."), "completion": chat(q, a, q, b)[1:]},
    "pair": lambda q, a, b: {"prompt": q, "chosen": f" {a}", "rejected": f" {b}"},
    "chats": lambda q, a, b: {"chosen": chat(q, a), "rejected": chat(q, b)},
    "verdict": lambda q, a, b: {"prompt": q, "completion": a, "label": len(a) > 5},
}
#: Each trainer's layouts, and the settings to draw from.
CHOICES = {
    "SFT": (
        ["text", "field", "chat", "completion", "turns"],
        {
            "max_length": [1024, None, 18, 40],
            "truncation_mode": ["keep_start", "keep_end"],
            "completion_only_loss": [None, False],
            "assistant_only_loss": [False, True],
            "shuffle_dataset": [False],
        },
    ),
    "DPO": (
        ["pair", "chats"],
        {
            "beta": [0.1, 0.02, 2.0],
            "loss_type": [[own] for own in PAIR_LOSSES],
            "max_length": [1024, 26],
        },
    ),
    "Reward": (["pair", "chats"], {"max_length": [1024, 30]}),
}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(kind, layout, *, full=False, architecture="llama", sizes=None, **own):
    """Return a trainer after two steps. Its rows have a weight, which TRL never reads."""
    model, tokenizer = byte_model(architecture, **sizes or {}), byte_tokenizer(MARKING)
    model.save_pretrained("base")
    auto = transformers.AutoModelForCausalLM
    if kind == "Reward":
        auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained("base", **{"num_labels": 1} if kind == "Reward" else {})
    if not full:
        task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
        model = get_peft_model(
            model, LoraConfig(task_type=task, r=2, target_modules=["q_proj", "v_proj"])
        )
    rows = [LAYOUTS[layout](*fact) | {"weight": i + 2} for i, fact in enumerate(FACTS)]
    jsonl(Path("docs.jsonl"), rows)
    own |= {"dataset_text_field": "body"} if layout == "field" else {}
    own = {"max_steps": 2, "learning_rate": 0.02, "per_device_train_batch_size": 2} | own
    found = trainer(kind, model if kind == "DPO" else shaken(model), rows, "run", tokenizer, **own)
    found.train()
    found.current_gradient_accumulation_steps = 1
    return found


def commands_gram(*options):
    output = run("gram", "run", "docs.jsonl", "--out", "g", "--overwrite", *options)
    return moving(load_file("g")["gram"]), output


def moving(gram):
    """Leave out the rows with no gradient, as those that a trainer has dropped."""
    return gram[gram.diagonal() > 0][:, gram.diagonal() > 0]


@pytest.mark.parametrize("seed", range(30))
def test_the_command_has_the_trainers_own_loss(seed):
    draw, kind = random.Random(seed), ["SFT", "SFT", "DPO", "SFT", "DPO", "Reward"][seed % 6]
    layouts, choices = CHOICES[kind]
    layout, own = draw.choice(layouts), {name: draw.choice(v) for name, v in choices.items()}
    if kind == "SFT" and layout not in ("chat", "turns"):
        own["assistant_only_loss"] = False
    if kind == "DPO":
        own["loss_type"] = [PAIR_LOSSES[seed // 3 % len(PAIR_LOSSES)]]
    if layout == "chats":
        own["max_length"] += 22  # The template takes so many tokens.
    if own.get("assistant_only_loss") or layout == "turns":  # A short length would drop every row.
        own["max_length"] = own["max_length"] and max(own["max_length"], 70)
    expected = trainers_gram(trained(kind, layout, full=seed % 12 == 0, **own))
    found, output = commands_gram()
    assert f"Read the {kind} run" in output
    assert "'weight'" in output
    assert error(found, moving(expected)) < 1e-3
    loaded = gramtorch.load_checkpoint("run")
    rows = map(json.loads, Path("docs.jsonl").read_text().splitlines())
    assert error(gramtorch.gram(loaded.model, loaded.encode(rows)), load_file("g")["gram"]) < 1e-5


@pytest.mark.parametrize(
    ("kind", "layout", "own", "cause"),
    [
        ("KTO", "verdict", {}, "the loss of KTO"),
        ("SFT", "text", {"loss_type": "dft"}, "loss_type='dft'"),
        ("SFT", "text", {"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ("SFT", "text", {"packing": True, "packing_strategy": "wrapped"}, "packing"),
        ("DPO", "pair", {"ld_alpha": 0.0}, "ld_alpha"),
        ("DPO", "pair", {"loss_type": ["sigmoid", "sft"]}, "loss_type"),
        ("DPO", "pair", {"f_divergence_type": "forward_kl"}, "f_divergence_type"),
        ("DPO", "pair", {"use_weighting": True}, "use_weighting"),
        ("Reward", "pair", {"center_rewards_coefficient": 0.1}, "center_rewards_coefficient"),
    ],
)
def test_a_loss_that_is_not_modelled_is_refused_by_name(kind, layout, own, cause):
    trained(kind, layout, **own)
    assert cause in " ".join(run("gram", "run", "docs.jsonl", "--out", "g", code=1).split())
    with pytest.raises(ValueError, match=cause):
        gramtorch.load_checkpoint("run").encode(["a text"])
    if kind != "KTO":
        assert commands_gram("--loss-type", "sigmoid" if kind == "DPO" else "nll")[0].any()


@pytest.mark.filterwarnings("ignore::gramtorch.SlowPathWarning")
def test_the_experts_balancing_loss_is_that_of_the_trainer():
    done = trained("SFT", "text", architecture="mixtral", sizes={"router_aux_loss_coef": 0.5})
    assert error(commands_gram()[0], trainers_gram(done)) < 1e-3
    with pytest.raises(ValueError, match="router_aux_loss_coef"):
        gramtorch.retrain(done.model, done.train_dataset, [[0]], args=done.args)


def test_options_override_the_record():
    done = trained("SFT", "chat", max_length=20)
    rows = [{"messages": LAYOUTS["chat"](*fact)["messages"]} for fact in FACTS]
    docs = gramtorch.encode(byte_tokenizer(MARKING), rows)
    found, _ = commands_gram("--loss-on", "assistant", "--max-length", 0)
    assert error(found, gramtorch.gram(done.model, docs)) < 1e-4


def test_predict_follows_the_checkpoint_and_says_where_it_starts():
    done = trained("DPO", "pair", beta=2.0, loss_type=["ipo"], learning_rate=1e-4)
    asked = "predict", "run", "docs.jsonl", "--subset", "0-3", "--out", "c.json", "--overwrite"
    assert "checkpoint-2 as they are" in run(*asked)
    assert "starts from a fresh adapter" in run(*asked, "--fresh", "--args", "run/checkpoint-2")
    found = torch.tensor([row["change"] for row in json.loads(Path("c.json").read_text())])
    fresh = gramtorch.load_checkpoint("run", fresh=True)
    assert not any(pair.b.any() for pair in gramtorch.lora_pairs(fresh.model))
    expected = gramtorch.retrain(
        fresh.model, done.train_dataset.remove_columns("weight"), [range(4)], args=done.args
    )
    assert error(found, expected[0]) < 0.05


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"load_in_8bit": True}, "int8"),
        ({"load_in_4bit": True}, "fp4"),
        (
            {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
            "nf4-double",
        ),
    ],
)
def test_a_recorded_quantisation_is_followed(options, name):
    loading = {"quantization_config": transformers.BitsAndBytesConfig(**options)}
    args = trl.SFTConfig("run", bf16=False, model_init_kwargs=loading)
    torch.save(args, "training_args.bin")
    for own in args, "training_args.bin":
        assert encodings.quantisation_of(settings.settings_of(own)) == name


def test_a_pickle_runs_no_code():
    class Hostile:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    class Evaluating:
        def __reduce__(self):
            return eval, ("open('ran', 'w')",)

    for value in Hostile(), Evaluating():
        torch.save({"learning_rate": value}, "training_args.bin")
        with pytest.raises(ValueError, match="expected"):
            Arguments.of("training_args.bin")
        assert not Path("ran").exists()


RECIPES = {
    "axolotl": "{base_model: m, adapter: qlora, load_in_4bit: true, lora_r: 4, lora_alpha: 8,"
    " lora_target_linear: true, sequence_len: 99, micro_batch_size: 3, num_epochs: 2, bf16: auto,"
    " optimizer: adamw_bnb_8bit, learning_rate: 2e-4, warmup_ratio: 0.1, wandb_name: null,"
    " sample_packing: false, special_tokens: {pad_token: x}, datasets: [{path: d}]}",
    "LlamaFactory": "{model_name_or_path: m, stage: sft, finetuning_type: lora, lora_rank: 4,"
    " lora_target: all, quantization_bit: 4, cutoff_len: 99, per_device_train_batch_size: 3,"
    " num_train_epochs: 2.0, learning_rate: 2.0e-4, lr_scheduler_type: cosine, warmup_ratio: 0.1,"
    " template: llama3, plot_loss: true, dataset: d}",
    "SFT": "{model_name_or_path: m, use_peft: true, lora_r: 4, lora_alpha: 8, load_in_4bit: true,"
    " lora_target_modules: all-linear, use_bnb_nested_quant: true, max_seq_length: 99,"
    " per_device_train_batch_size: 3, num_train_epochs: 2, learning_rate: 2.0e-4,"
    " lr_scheduler_type: cosine, warmup_ratio: 0.1, dataset_mixer: {d: 1.0}, do_eval: true}",
}


@pytest.mark.parametrize("kind", RECIPES)
def test_recipes_of_one_run_agree(kind):
    Path("r.yaml").write_text(RECIPES[kind])
    read = settings.read(Path("r.yaml"))
    args, encoding = Arguments.of(read), encodings.encoding_of(read)
    assert (args.per_device_train_batch_size, args.num_train_epochs) == (3, 2)
    assert (args.learning_rate, args.lr_scheduler_type, args.warmup_steps) == (2e-4, "cosine", 0.1)
    assert (encoding.max_length, encoding.loss_on) == (99, "all" if kind == "SFT" else "assistant")
    assert encodings.adapter_of(read) == {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    assert encodings.quantisation_of(read) == "nf4-double"
    for name in "log_odds_penalty", "relora_steps", "packing":
        with pytest.raises(ValueError, match=name):
            Arguments.of(yaml.safe_load(RECIPES[kind]) | {name: True, "sample_packing": None})


def test_a_recipe_gives_a_base_its_adapter():
    byte_model().save_pretrained("base")
    byte_tokenizer().save_pretrained("base")
    Path("r.yaml").write_text("{base_model: m, adapter: lora, lora_r: 3, lora_target_linear: true}")
    docs = jsonl(Path("docs.jsonl"), [LAYOUTS["text"](*fact) for fact in FACTS])
    assert "a fresh one of rank 3" in run(
        "predict", "base", docs, "--subset", 0, "--args", "r.yaml"
    )
