"""The recipe for many GPUs: `plan` from a configuration alone, then `query` with a store."""

import json
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import gramtorch
from gramtorch.passes.route import Route
from tests.gramtorch.cli.test_commands import run
from tests.support.models import documents, lora_model
from tests.support.texts import byte_tokenizer, chat, jsonl, saved_base

LLAMA_8B = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_key_value_heads=8,
    architectures=["LlamaForCausalLM"],
)
GRADIENT = 4 * 41_943_040  # bytes, at rank 16
CHATS = [{"messages": chat(f"Question {i}?", "An answer. " * (1 + i % 5))} for i in range(12)]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LLAMA_8B.save_pretrained("large")
    jsonl(Path("chats.jsonl"), CHATS)
    jsonl(Path("bad.jsonl"), [{"messages": chat("Why?", "An answer.")}])


def ways(output):
    """The cells of each way's row."""
    rows = (re.split(r"\s{2,}", line.strip()) for line in output.splitlines())
    return {row[0]: row[1:] for row in rows if len(row) == 7}


def test_a_plan_needs_only_a_configuration():
    jsonl(Path("many.jsonl"), [{"text": f"{i:400}"} for i in range(3000)])
    output = run("plan", "large", "many.jsonl", "--gpus", 8, "--memory", "40GB", "--dtype=bfloat16")
    assert "a token is taken as 4 bytes" in output
    assert "3,000 documents of about 306,000 tokens" in output
    assert "16.2 GB of weights" in output
    assert "an estimate for H100s, not a measurement" in output
    found = ways(output)
    assert found["device"][0] == "too large"
    assert found["disk"][3] == f"{3000 * GRADIENT / 8e9:.1f} GB"
    assert [row[0] for row in found.values()].count("chosen") == 1


def test_a_plan_counts_the_tokens_of_the_template_and_writes_nothing():
    byte_tokenizer().save_pretrained("large")
    output = run("plan", "large", "chats.jsonl", "--queries", "bad.jsonl", "--store", "store")
    tokens = sum(len(doc["input_ids"]) for doc in gramtorch.encode(byte_tokenizer(), CHATS))
    assert f"12 documents of {tokens:,} tokens and 1 queries, under the trace score" in output
    assert ways(output)["queries"][0] == "chosen"
    assert not Path("store").exists()


def test_a_plan_refuses_what_cannot_fit():
    assert "memory: expected" in run("plan", "large", "chats.jsonl", "--memory", "100MB", code=1)


@pytest.mark.cpu_default
def test_plan_takes_a_model_on_the_meta_device():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(LLAMA_8B, dtype=torch.bfloat16)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    docs = documents([40] * 600)
    one, eight = (gramtorch.plan(model, docs, gpus=n, memory="40GB") for n in (1, 8))
    assert one.keep in ("disk", "recompute")
    assert eight.keep == "device"
    assert 600 * GRADIENT / 8 < eight.memory <= 40e9
    assert eight.seconds < one.seconds / 4
    with pytest.raises(ValueError, match="got a model on the meta device"):
        gramtorch.gram(model, docs)
    with pytest.raises(ValueError, match="gpus: expected a model on the meta device"):
        gramtorch.plan(lora_model(), docs, gpus=2)


def listed(name):
    return {row["doc"]: row["score"] for row in json.loads(Path(name).read_text())}


QUERY = "query", "base", "chats.jsonl", "--queries", "bad.jsonl"


@pytest.mark.long
def test_the_recipe_under_torchrun_and_again_from_its_store(monkeypatch):
    saved_base("base")
    run(*QUERY, "--out", "alone.json")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    files = "--store", "store", "--out", "shared.json", "--report", "r.html", "--without", "c.jsonl"
    command = [*torchrun, "--local-addr=127.0.0.1", "-m", "gramtorch", *QUERY, *files]
    assert subprocess.check_output(command, text=True).count("Saved the report") == 1
    assert listed("shared.json") == pytest.approx(listed("alone.json"), rel=1e-4)
    assert len(Path("c.jsonl").read_text().splitlines()) == 12 - len(listed("alone.json"))

    passed, original = set(), Route.run

    def watched(route, schema, docs, *rest, **more):
        passed.update(doc.index for doc in docs if doc.source == "docs" and len(docs) > 3)
        return original(route, schema, docs, *rest, **more)

    monkeypatch.setattr(Route, "run", watched)
    run(*QUERY, "--store", "store", "--out", "again.json")
    assert listed("again.json") == pytest.approx(listed("alone.json"), rel=1e-4)
    assert not passed
