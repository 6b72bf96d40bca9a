"""Runs that TrainingArguments describe, against Trainer itself."""

import copy

import peft
import pytest
import torch
import transformers
import trl

import gramtorch
from tests.support.layers import error
from tests.support.models import base_model, documents, lora_model, own_loss

pytestmark = pytest.mark.cpu_default
DOCS = [
    {"labels": d["input_ids"]} | d for d in documents([9, 30, 12, 17, 24, 17, 8, 11, 20, 14, 6])
]
QUERIES = [{"labels": d["input_ids"]} | d for d in documents([7, 12, 15], 5)]
SUBSET = [7, 0, 3, 5, 10, 3, 8, 1, 2]


def arguments(folder, **changes):
    usual = {"per_device_train_batch_size": 2, "learning_rate": 3e-3, "num_train_epochs": 2}
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    return transformers.TrainingArguments(folder, **usual | quiet | changes)


def collate(rows):
    def padded(key, value):
        own = [torch.tensor(row[key]) for row in rows]
        return (
            torch.nn.utils.rnn.pad_sequence(own, True, value) if own[0].ndim else torch.stack(own)
        )

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": padded("labels", -100)}


def losses(model, docs):
    with torch.no_grad():
        return torch.stack([own_loss(model.eval(), doc) for doc in docs])


def by_trainer(model, args, data, targets):
    own = copy.deepcopy(model)
    transformers.Trainer(own, args, collate, data).train(args.resume_from_checkpoint)
    return losses(own, targets) - losses(model, targets)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"gradient_accumulation_steps": 2, "seed": 7, "num_train_epochs": 2.5},
        {"lr_scheduler_type": "cosine", "warmup_steps": 0.25, "weight_decay": 3.0, "data_seed": 3},
        {"max_steps": 7, "dataloader_drop_last": True, "max_grad_norm": 0.0, "adam_beta1": 0.5},
        {
            "optim": "sgd",
            "learning_rate": 0.3,
            "weight_decay": 0.1,
            "train_sampling_strategy": "sequential",
        },
        {
            "lr_scheduler_type": "cosine_with_min_lr",
            "lr_scheduler_kwargs": {"min_lr": 1e-3},
            "adam_epsilon": 1e-3,
        },
    ],
    ids=str,
)
def test_retrain_is_trainer(changes, tmp_path):
    model, args = lora_model(), arguments(tmp_path, **changes)
    expected = by_trainer(model, args, [DOCS[i] for i in SUBSET], DOCS + QUERIES)
    assert error(gramtorch.retrain(model, DOCS, [SUBSET], args=args)[0], expected[:11]) < 1e-3
    found = gramtorch.retrain(model, DOCS, [SUBSET], args=args.to_dict(), queries=QUERIES)
    assert error(found[0], expected[11:]) < 1e-3


@pytest.mark.parametrize("kind", ["full", "classifier", "sums"])
def test_other_models_and_losses(kind, tmp_path):
    model, docs, options = base_model(), DOCS, {}
    if kind == "classifier":
        model = transformers.AutoModelForSequenceClassification.from_config(model.config)
        docs = [doc | {"labels": i % 2} for i, doc in enumerate(DOCS)]
    args = arguments(
        tmp_path,
        gradient_accumulation_steps=3,
        weight_decay=1.0,
        optim="sgd",
        learning_rate=0.02,
        max_grad_norm=0,
    )
    expected = by_trainer(model, args, docs, docs)
    if kind == "sums":
        options = {"reduction": "sum"}
        expected *= torch.tensor([sum(t >= 0 for t in doc["labels"][1:]) for doc in docs])
    assert (
        error(gramtorch.retrain(model, docs, [range(11)], args=args, **options)[0], expected) < 1e-3
    )


@pytest.mark.parametrize("step", [4, 5])
def test_going_on_from_a_checkpoint(step, tmp_path):
    data, settings = [DOCS[i] for i in SUBSET], {"weight_decay": 1.0, "warmup_steps": 2}
    first = arguments(tmp_path, save_strategy="steps", save_steps=step, **settings)
    transformers.Trainer(lora_model(), first, collate, data).train()
    folder = tmp_path / f"checkpoint-{step}"
    model = peft.PeftModel.from_pretrained(base_model(), folder, is_trainable=True)
    args = arguments(tmp_path, resume_from_checkpoint=str(folder), num_train_epochs=3, **settings)
    expected = by_trainer(model, args, data, DOCS)
    assert error(gramtorch.retrain(model, DOCS, [SUBSET], args=args)[0], expected) < 1e-3
    with pytest.raises(ValueError, match="other weights"):
        gramtorch.retrain(lora_model(), DOCS, [SUBSET], args=args)
    with pytest.raises(ValueError, match="expected steps after the checkpoint's"):
        gramtorch.retrain(model, DOCS, [[0]], args=args)


def test_leaving_documents_out_is_masking_their_labels(tmp_path):
    model, args = lora_model(), arguments(tmp_path, per_device_train_batch_size=4)
    masked = [
        d | {"labels": [-100] * len(d["labels"])} if i in (1, 6) else d for i, d in enumerate(DOCS)
    ]
    expected = by_trainer(model, args, masked, QUERIES) - by_trainer(model, args, DOCS, QUERIES)
    run = {"args": args, "queries": QUERIES, "leave_out": True, "store": tmp_path / "runs"}
    for _ in range(2):
        assert error(gramtorch.retrain(model, DOCS, [[1, 6]], **run)[0], expected) < 1e-3
    for change in {"leave_out": False}, {"queries": None}, {"args": {"seed": 1}}:
        with pytest.raises(ValueError, match="made from other inputs"):
            gramtorch.retrain(model, DOCS, [[1, 6]], **run | change)


@pytest.mark.parametrize(
    "changes",
    [
        {"label_smoothing_factor": 0.1},
        {"neftune_noise_alpha": 5},
        {"optim": "adafactor"},
        {"optim_args": "a=1"},
        {"train_sampling_strategy": "group_by_length"},
        {"lr_scheduler_type": "reduce_lr_on_plateau"},
        {"lr_scheduler_type": "stairs"},
        {"load_best_model_at_end": True},
        {"auto_find_batch_size": True},
        {"fp16": True},
        {"learning_rat": 1e-3},
        {"learning_rate": "fast"},
        {"learning_rate": None},
        {"lr_scheduler_type": None},
        {"max_steps": 2.5},
        {"per_device_train_batch_size": 0},
        {"accelerator_config": {"use_seedable_sampler": False}},
        {"max_length": 10},
    ],
    ids=str,
)
@pytest.mark.parametrize("function", [gramtorch.retrain, gramtorch.predict])
def test_what_is_not_modelled_is_refused_by_name(function, changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        function(lora_model(), DOCS, [[0]], args=changes)


def test_trls_configuration(tmp_path):
    model, own = lora_model(), {"use_cpu": True, "bf16": False, "learning_rate": 1e-3}
    found = gramtorch.retrain(model, DOCS, [SUBSET], args=trl.SFTConfig(tmp_path, **own))
    assert found.equal(
        gramtorch.retrain(
            model, DOCS, [SUBSET], args={"learning_rate": "1e-3", "seed": "42", "max_steps": -1.0}
        )
    )
    with pytest.raises(ValueError, match="packing"):
        gramtorch.retrain(model, DOCS, [SUBSET], args=trl.SFTConfig(tmp_path, packing=True, **own))
    with pytest.raises(TypeError, match="lr: expected none beside args"):
        gramtorch.retrain(model, DOCS, [SUBSET], args={}, lr=1e-3)


@pytest.mark.parametrize("function", [gramtorch.retrain, gramtorch.predict])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_queries_of_a_full_batch_run(function, optimizer):
    model, run = (
        lora_model(),
        {"optimizer": optimizer, "lr": 0.03 if optimizer == "sgd" else 1e-3, "steps": 8},
    )
    expected = function(model, DOCS + QUERIES, [[0, 2]], **run)[:, 11:]
    assert error(function(model, DOCS, [[0, 2]], queries=QUERIES, **run), expected) < 1e-4
