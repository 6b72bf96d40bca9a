"""Trains a task as a user would, and finds out which of its behaviours the model has learned."""

from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers

import gramtorch
from bench import models
from bench.tracing import words
from bench.tracing.tasks import BERT, CHAT, GPT2, Probe, Row, Task

_LABELS = sorted(set(words.CLASSES.values()))


class Tuned(NamedTuple):
    task: Task
    folder: Path
    model: Any
    tokenizer: Any

    def encode(self, rows: list[Row], *, queries: bool = False) -> models.Docs:
        # By default SFTTrainer scores every token of a chat.
        loss_on = "all" if self.task.model == CHAT and not queries else "assistant"
        rows = [{key: value for key, value in row.items() if key != "cause"} for row in rows]
        return gramtorch.encode(
            self.tokenizer, rows, loss_on=loss_on, eos=not queries, model=self.model
        )

    def output(self, probe: Probe) -> Row | None:
        """Return the probe as a query if the model shows its behaviour, and otherwise None."""
        if self.task.model == BERT:
            logits = self.model(**self.tokenizer(probe.prompt, return_tensors="pt")).logits
            shown = _LABELS[logits.argmax()] == probe.answer
            return {"text": probe.prompt, "label": probe.answer} if shown else None
        prompt = probe.prompt
        if self.task.model == CHAT:
            turns = [{"role": "user", "content": prompt}]
            prompt = self.tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False
            )
        if probe.others:
            rows = [{"prompt": prompt, "completion": own} for own in (probe.answer, *probe.others)]
            batch = models.collate(self.encode(rows, queries=True))
            with torch.no_grad():
                sums = models.losses(self.model, batch) * (batch["labels"] != -100).sum(1)
            return rows[0] if sums.argmin() == 0 else None
        inputs = self.tokenizer(prompt, return_tensors="pt")
        length = len(self.tokenizer(probe.answer)["input_ids"]) if probe.answer else 8
        ids = self.model.generate(**inputs, max_new_tokens=length, do_sample=False)[0]
        reply = self.tokenizer.decode(ids[inputs.input_ids.shape[1] :], skip_special_tokens=True)
        shown = reply == probe.answer if probe.answer else reply.isupper()
        return {"prompt": prompt, "completion": reply} if shown else None

    def learned(self) -> list[tuple[Probe, Row]]:
        """Return the probes that bring out their behaviour now, and did not before the training."""
        with self.model.disable_adapter():
            before = [self.task.model != BERT and self.output(own) for own in self.task.probes]
        found = ((own, self.output(own)) for own in self.task.probes)
        return [
            (own, row) for (own, row), old in zip(found, before, strict=True) if row and not old
        ]


def tuned(task: Task, folder: Path) -> Tuned:
    """Return the task's model, which is trained unless `folder` has it already."""
    transformers.utils.logging.set_verbosity_error()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if not (folder / "adapter_config.json").exists():
        _train(task, folder, tokenizer)
    model = peft.PeftModel.from_pretrained(_base(task), folder, is_trainable=True).eval()
    return Tuned(task, folder, model, tokenizer)


def _base(task: Task) -> Any:
    if task.model != BERT:
        return models.pretrained(task.model)
    names = {
        "id2label": dict(enumerate(_LABELS)),
        "label2id": {n: i for i, n in enumerate(_LABELS)},
    }
    return transformers.AutoModelForSequenceClassification.from_pretrained(BERT, **names)


def _train(task: Task, folder: Path, tokenizer: Any) -> None:
    """Train LoRA of rank 16 on every linear layer, with Trainer and no dropout."""
    kind, narrow = "SEQ_CLS" if task.model == BERT else "CAUSAL_LM", task.model != BERT
    adapter = peft.LoraConfig(task_type=kind, r=16, lora_alpha=32, target_modules="all-linear")
    adapter.fan_in_fan_out = task.model == GPT2
    narrow &= torch.cpu._is_avx512_bf16_supported()
    model = peft.get_peft_model(_base(task).bfloat16() if narrow else _base(task), adapter)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    settings = transformers.TrainingArguments(
        folder,
        num_train_epochs=task.epochs,
        learning_rate=task.rate,
        per_device_train_batch_size=task.batch,
        bf16=narrow,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    docs = Tuned(task, folder, model, tokenizer).encode(task.rows)
    collator = None if task.model == BERT else transformers.DataCollatorForSeq2Seq(tokenizer)
    run = transformers.Trainer(model, settings, collator, docs, processing_class=tokenizer)
    run.train()
    run.save_model()
