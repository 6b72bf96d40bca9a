import csv
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gramtorch
from gramtorch.cli import records
from gramtorch.models import loading
from tests.gramtorch.cli.test_commands import run
from tests.support.layers import error
from tests.support.models import loop_gram
from tests.support.texts import byte_tokenizer, chat, jsonl, saved_base, trainer

TEXTS = ["Tides rise.", "=[red]Tides[/red] fall \x1b[2J", "Bread rises too.", "QQ ZZ", "9 8 7 6"]
ROWS = [{"id": f"d{i}", "text": text, "origin": "web"} for i, text in enumerate(TEXTS)]
QUERIES = ["Tides turn.", "~~~"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved_base("base")
    jsonl(Path("docs.jsonl"), ROWS)
    Path("q.txt").write_text("\n".join(QUERIES))


@pytest.fixture
def truth():
    model, tokenizer = loading.load(loading.Choice("base"))[0].eval(), byte_tokenizer()
    docs = gramtorch.encode(tokenizer, TEXTS) + gramtorch.encode(tokenizer, QUERIES, eos=False)
    return loop_gram(model, docs).cpu()


@pytest.mark.parametrize("options", [[], ["--project", 32, "--storage", "bfloat16"]], ids=str)
def test_index_then_query_and_select(options, truth):
    step = "--score", "step", *options
    jsonl(Path("first.jsonl"), ROWS[:3]), jsonl(Path("more.jsonl"), ROWS[3:])
    assert "has 3 documents" in run("index", "base", "first.jsonl", "--out", "i", *step)
    assert "has 5 documents" in run("index", "base", "more.jsonl", "--out", "i")
    asked, cross = ("base", "i", "--queries", "q.txt"), truth[:5, 5:]
    output = run("query", *asked, "--out", "a.csv", "--report", "a.html")
    assert r"d1: =[red]Tides[/red] fall \x1b[2J" in output
    with open("a.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 10
    for row in rows:
        score = float(cross[int(row["doc"]), int(row["query"])])
        assert float(row["score"]) == pytest.approx(score, rel=1e-3)
        assert row["effect"] == ("helps" if score > 0 else "hurts")
        assert row["text"] == "'" * (row["id"] == "d1") + TEXTS[int(row["doc"])]
    assert "document <bdi>d2</bdi>" in Path("a.html").read_text()
    for name in "s.jsonl", "s.json", "s.parquet":
        run("select", *asked, "--top", 2, "--out", name)
        assert [own.row for own in records.read(Path(name))] == [
            ROWS[i] for i in cross.mean(1).topk(2).indices
        ]
    assert "weights changed" in run("query", *asked, "--seed", 1, code=1)
    assert "expected at most 5" in run("query", *asked, "--top", 6, code=1)
    assert "exists" in run("select", *asked, "--top", 2, "--out", "s.json", code=1)


def test_selected_chats_from_a_table_are_ready_to_train_on(tmp_path):
    chats = [chat(text, "Yes.") for text in TEXTS]
    with open("chats.csv", "w", newline="") as file:
        csv.writer(file).writerows([["Messages"], *([json.dumps(own)] for own in chats)])
    run(
        "select",
        "base",
        "chats.csv",
        "--queries",
        "q.txt",
        "--top",
        3,
        "--lambda0",
        1,
        "--out",
        "s.jsonl",
    )
    rows = [json.loads(line) for line in Path("s.jsonl").read_text().splitlines()]
    assert all(row["messages"] in chats for row in rows)
    assert len(trainer("SFT", "base", rows, tmp_path / "run").train_dataset) == 3


def test_an_index_from_python(truth):
    model = loading.load(loading.Choice("base"))[0]
    gramtorch.build_index("i", model, gramtorch.encode(byte_tokenizer(), TEXTS))
    run("gram", "base", "i", "--out", "g")
    assert error(load_file("g")["gram"], truth[:5, :5]) < 1e-4
    assert "Bread rises too." in run("query", "base", "i", "--queries", "q.txt")


def test_the_diagonal(truth):
    run("gram", "base", "docs.jsonl", "--diagonal", "--out", "d.json")
    rows = json.loads(Path("d.json").read_text())
    assert error(torch.tensor([row["self_influence"] for row in rows]), truth.diagonal()[:5]) < 1e-4
    assert [row["id"] for row in rows if 4 < row["loss"] < 7] == [row["id"] for row in ROWS]
    assert "no --cosine" in run(
        "gram", "base", "docs.jsonl", "--diagonal", "--cosine", "--out", "e.csv", code=1
    )


def test_ridge_with_queries_and_a_heat_map(truth):
    run("gram", "base", "docs.jsonl", "--out", "g")
    run("gram", "base", "docs.jsonl", "--queries", "q.txt", "--out", "q")
    run("ridge", "g", "--ids", "d0,d2", "--queries", "q", "--out", "r.json", "--plot", "p.png")
    found = torch.tensor([row["score"] for row in json.loads(Path("r.json").read_text())])
    assert error(found, gramtorch.RidgePath()(truth, [[0, 2]])[0, 5:]) < 1e-4
    run("gram", "base", "docs.jsonl", "--queries", "q.txt", "--cosine", "--out", "c")
    assert "the same cosine" in run("ridge", "g", "--subset", 0, "--queries", "c", code=1)
    for name in "gq":
        run("report", name, "--docs", "docs.jsonl", "--out", f"{name}.html")
        assert "d2: Bread rises too." in Path(f"{name}.html").read_text()


@pytest.mark.cpu_default
def test_checkpoints(tmp_path):
    model, rows = (
        loading.load(loading.Choice("base", device="cpu"))[0],
        [{"text": t} for t in TEXTS],
    )
    trainer(
        "SFT", model, rows, tmp_path / "run", max_steps=3, save_steps=1, learning_rate=0.01
    ).train()
    run("gram", "run/checkpoint-3", "docs.jsonl", "--checkpoints", "run", "--out", "g")
    expected = gramtorch.gram(model, gramtorch.encode(byte_tokenizer(), TEXTS), checkpoints="run")
    assert error(load_file("g")["gram"], expected) < 1e-4
    asked = "run/checkpoint-3", "docs.jsonl", "--queries", "q.txt", "--report", "r.html"
    assert "Saved the report" in run("query", *asked, "--checkpoints", "run/checkpoint-1")


def test_predicting_a_trainers_run():
    Path("run.yaml").write_text(
        "learning_rate: 1e-4\nper_device_train_batch_size: 2\nreport_to: wandb"
    )
    Path("run.json").write_text(
        json.dumps({"learning_rate": 1e-4, "per_device_train_batch_size": 2})
    )
    model, tokenizer = loading.load(loading.Choice("base"))[0], byte_tokenizer()
    docs, queries = (
        gramtorch.encode(tokenizer, TEXTS),
        gramtorch.encode(tokenizer, QUERIES, eos=False),
    )
    own, asked = (
        {"args": json.loads(Path("run.json").read_text()), "queries": queries},
        ("base", "docs.jsonl"),
    )
    for file, flags in ("run.yaml", []), ("run.json", ["--leave-out"]):
        run(
            "predict",
            *asked,
            "--subset",
            "0-2",
            "--args",
            file,
            "--queries",
            "q.txt",
            "--out",
            f"{file}.json",
            *flags,
        )
        found = torch.tensor(
            [row["change"] for row in json.loads(Path(f"{file}.json").read_text())]
        )
        assert (
            error(
                found, gramtorch.retrain(model, docs, [[0, 1, 2]], leave_out=bool(flags), **own)[0]
            )
            < 0.1
        )
    assert "predict used frozen" in run("validate", *asked, "--args", "run.yaml", "--size", 2)
    Path("run.yaml").write_text("label_smoothing_factor: 0.1")
    assert "label_smoothing_factor" in run(
        "predict", *asked, "--subset", 0, "--args", "run.yaml", code=1
    )
    assert "--lr" in run("predict", *asked, "--subset", 0, "--args", "run.json", "--lr", 1, code=1)
