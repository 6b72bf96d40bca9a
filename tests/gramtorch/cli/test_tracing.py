"""`query` from a checkpoint and a bad output to a data file without its sources."""

import csv
import datetime
import json
import re
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
import transformers
from typer.testing import CliRunner

import gramtorch
from gramtorch.cli import app, records
from tests.gramtorch.cli.test_commands import run
from tests.support.texts import byte_model, byte_tokenizer, chat, jsonl, saved_base
from tests.support.tracing import trace_gram

TEXTS = ["Tides rise.", "Tides fall, =1+1", "Bread rises too.", "QQ ZZ", "9 8 7 6", "Owls hunt."]
ROWS = [{"id": f"d{i}", "text": text, "Licence": "cc-by"} for i, text in enumerate(TEXTS)]
QUERIES = ["Tides turn.", "Bread falls."]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved_base("base")
    jsonl(Path("docs.jsonl"), ROWS)
    Path("q.txt").write_text("\n".join(QUERIES))


@pytest.fixture
def truth():
    docs, queries = (
        gramtorch.encode(byte_tokenizer(), own, eos=own is TEXTS) for own in (TEXTS, QUERIES)
    )
    return trace_gram(byte_model(), docs, queries)[:6, 6:].cpu()


def listed(docs, *options):
    output = run("query", "base", docs, "--out", "lists.json", "--overwrite", *options)
    return output, json.loads(Path("lists.json").read_text())


@pytest.mark.parametrize("indexed", [False, True])
def test_query_traces_by_default(truth, indexed):
    if indexed:
        run("index", "base", "docs.jsonl", "--out", "i")
    output, rows = listed("i" if indexed else "docs.jsonl", "--queries", "q.txt", "--top", "20%")
    assert "fresh" not in output
    assert "It has not learned this output" in output
    assert [row["doc"] for row in rows] == truth.T.topk(2).indices.flatten().tolist()
    for row in rows:
        assert row["score"] == pytest.approx(float(truth[row["doc"], int(row["query"])]), rel=1e-3)
        assert 0 < row["probability"] < 1e-10
        assert row["learned"] is False


def test_a_preconditioner_asks_for_the_score_of_a_step():
    _, rows = listed("docs.jsonl", "--queries", "q.txt", "--precond", "adam")
    assert "probability" not in rows[0]
    both = "--score", "trace", "--precond", "adam"
    assert "suits the score" in run(
        "query", "base", "docs.jsonl", "--queries", "q.txt", *both, code=1
    )


@pytest.mark.parametrize("ending", [".jsonl", ".csv", ".parquet"])
def test_without_keeps_the_other_rows_whole(truth, ending):
    rows, day = ROWS, datetime.date(2020, 2, 29)
    if ending == ".parquet":
        rows = [row | {"day": day, "blob": b"\xff"} for row in ROWS]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "docs.parquet")
    elif ending == ".csv":
        with open("docs.csv", "w", newline="") as file:
            csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])
    run("index", "base", f"docs{ending}", "--out", "i")
    gone = truth.mean(1).topk(2).indices.tolist()
    for docs in f"docs{ending}", "i":
        options = "--top", 2, "--pool", "--without", f"clean{ending}"
        assert [row["doc"] for row in listed(docs, "--queries", "q.txt", *options)[1]] == gone
        kept = [record.row for record in records.read(Path(f"clean{ending}"))]
        assert kept == [row for i, row in enumerate(rows) if i not in gone]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--without", "docs.jsonl", "--overwrite"], "a file of its own, got an input"),
        (["--without", "a.json", "--out", "a.json"], "a file of its own, got --out"),
        (["--without", "a.txt"], "no other column"),
        (["--top", "101%"], "at most 6"),
        (["--top", "0"], "at least 1"),
        (["--top", "few"], "a number such as 10"),
    ],
)
def test_refusals_come_before_the_work(options, cause):
    assert cause in run("query", "nowhere", "docs.jsonl", "--queries", "q.txt", *options, code=1)


def test_a_prompt_alone_gets_the_models_greedy_reply():
    model, tokenizer = byte_model(), byte_tokenizer()
    model.generation_config = transformers.GenerationConfig(do_sample=True, repetition_penalty=9.0)
    model.save_pretrained("base")
    chats = [{"messages": chat(text, "Yes.")} for text in TEXTS]
    ids = tokenizer("[user]Why?</s>[assistant]", add_special_tokens=False)["input_ids"]
    for _ in range(5):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    query = {"input_ids": ids, "labels": [-100] * (len(ids) - 5) + ids[-5:]}
    truth = trace_gram(model, gramtorch.encode(tokenizer, chats), [query])[:6, 6]
    for row in {"prompt": "Why?"}, {"messages": chat("Why?")}:
        asked = "--queries", jsonl(Path("q.jsonl"), [row]), "--max-new-tokens", 5, "--top", 1
        output, (found,) = listed(jsonl(Path("chats.jsonl"), chats), *asked)
        assert "Why? →" in output
        assert found["score"] == pytest.approx(float(truth.max()), rel=1e-3)
    assert "a 'prompt' alone" in run(
        "gram", "base", jsonl(Path("p.jsonl"), [{"prompt": "a"}]), "--out", "g", code=1
    )


@pytest.mark.parametrize("docs", ["docs.jsonl", "i"])
def test_queries_come_a_line_at_a_time(truth, docs, routes):
    run("index", "base", "docs.jsonl", "--out", "i")
    routes.clear()
    lines = [b"\xef\xbb\xbfTides turn.\r", b"", b'{"text": ', b'\xff\r{"text": "Bread falls."}']
    command = ["query", "base", docs, "--queries", "-", "--top", "1", "--out", "lists.json"]
    result = CliRunner().invoke(app, command, input=b"\n".join(lines), catch_exceptions=False)
    marks = ["Query 0  Tides turn.", "line 3: expected JSON", "line 4: expected UTF-8", "Query 1"]
    places = [result.output.index(mark) for mark in marks]
    assert (result.exit_code, sorted(places), len(routes)) == (1, places, 1)
    for best in truth.amax(0).tolist():
        assert f"{best:+.3g}"[:-1] in result.output
    rows = json.loads(Path("lists.json").read_text())
    assert [row["doc"] for row in rows] == truth.argmax(0).tolist()


def test_an_answer_comes_before_the_next_line():
    command = [sys.executable, "-m", "gramtorch", "query", "base", "docs.jsonl", "--queries", "-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        print(QUERIES[0], file=process.stdin, flush=True)
        assert any(line.startswith("Query 0") for line in process.stdout)
        process.communicate()
    assert process.returncode == 0


def test_the_bar_of_a_sketched_index_ends_whole():
    jsonl(Path("many.jsonl"), [{"text": f"{i * 7919} and {i}"} for i in range(80)])
    run("index", "base", "many.jsonl", "--out", "i")
    output = run("query", "base", "i", "--queries", "q.txt", "--top", 1)
    assert re.findall(r"\d+%", output)[-1:] == ["100%"]
    assert "Rescoring" in output
    assert "1 × a pass" not in output
