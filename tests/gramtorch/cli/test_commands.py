import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import gramtorch
from gramtorch.cli import app
from gramtorch.files.gramfile import GramFile
from gramtorch.models import loading
from tests.support.layers import error
from tests.support.models import base_model, loop_gram, with_lora

SAMPLE = Path(__file__).parents[2] / "samples" / "gram-v1.safetensors"
TEXTS = ["Tides rise.", "[red]Tides[/red] fall \x1b[2J $x^$ slowly.", "Bread rises too."]


def run(*args, code=0):
    result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch, tokenizer):
    monkeypatch.chdir(tmp_path)
    base_model(vocab_size=len(tokenizer)).save_pretrained("base")
    tokenizer.save_pretrained("base")
    Path("docs.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))


def test_a_base_model_gets_a_seeded_adapter(tokenizer):
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        run("gram", "base", "docs.jsonl", "--out", name, "--seed", seed, "--rank", 4)
    a, b, c = (load_file(name)["gram"] for name in "abc")
    model = loading.load(loading.Choice("base", rank=4))[0].eval()
    assert error(a, loop_gram(model, gramtorch.encode(tokenizer, TEXTS))) < 1e-4
    assert torch.equal(a, b)
    assert not torch.equal(a, c)
    assert GramFile.load("c").facts["fresh_adapter"] == {"rank": 4, "alpha": 4, "seed": 1}


def test_an_adapter_loads_with_its_base(tokenizer):
    model = with_lora(transformers.AutoModelForCausalLM.from_pretrained("base"))
    model.save_pretrained("adapter")
    Path("query.txt").write_text(TEXTS[2])
    run("gram", "adapter", "docs.jsonl", "--queries", "query.txt", "--out", "g")
    expected = loop_gram(model, [*gramtorch.encode(tokenizer, TEXTS), tokenizer(TEXTS[2])])[:3, 3:]
    assert error(load_file("g")["gram"], expected) < 1e-4
    assert "got one with queries" in run("ridge", "g", "--subset", 0, code=1)

    weights = load_file("adapter/adapter_model.safetensors")
    weights.popitem()
    save_file(weights, "adapter/adapter_model.safetensors")
    assert "does not fit" in run("gram", "adapter", "docs.jsonl", "--out", "h", code=1)
    model.save_pretrained("pickled", safe_serialization=False)
    assert "Pickled weights" in run("gram", "pickled", "docs.jsonl", "--out", "h", code=1)


def test_users_text_stays_text_and_out_of_the_file():
    run("gram", "base", "docs.jsonl", "--out", "g", "--precond", "adam")
    output = run("ridge", "g", "--subset", "0", "--docs", "docs.jsonl", "--plot", "path.png")
    assert r"[red]Tides[/red] fall \x1b[2J $x^$" in output
    assert Path("path.png").read_bytes().startswith(b"\x89PNG")
    assert b"Tides" not in Path("g").read_bytes()
    Path("other.txt").write_text("a\nb\nc")
    assert "got others" in run("ridge", "g", "--subset", 0, "--docs", "other.txt", code=1)


def test_nothing_is_overwritten_unasked():
    Path("g").write_text("mine")
    assert "--overwrite" in run("gram", "base", "docs.jsonl", "--out", "g", code=1)
    assert "not empty" in run("demo", "--out", "base", code=1)
    assert Path("g").read_text() == "mine"
    run("gram", "base", "docs.jsonl", "--out", "g", "--overwrite")
    assert load_file("g")["gram"].shape == (3, 3)


def test_a_bad_document_is_named_by_its_line():
    Path("docs.txt").write_text("Tides rise.\n\nHi")
    assert "docs.txt, line 3: document 1" in run(
        "gram", "base", "docs.txt", "--no-eos", "--out", "g", code=1
    )
    assert not Path("g").exists()


def test_ridge_on_format_version_1_and_on_a_bare_matrix():
    gram, facts = GramFile.load(SAMPLE)
    assert gram.tolist() == [[2, 0, 1, 1], [0, 2, -3, 3], [1, -3, 9, 0], [1, 3, 0, 9]]
    assert facts["docs"]["ids"] == ["north", "south", "east", "west"]
    output = run("ridge", SAMPLE, "--subset", "0-1", "--lambda0", 1)
    assert re.search(r"(?s)Gain most.* 3 +\+1 +west.*Lose most.* 2 +-0\.5 +east", output)
    save_file({"gram": gram}, "bare")
    assert "-0.5" in run("ridge", "bare", "--subset", "0, 1", "--lambda0", 1)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([SAMPLE, "--subset", "0,4"], "from 0 to 3, like 0,3,5-8, got '4'"),
        ([SAMPLE, "--subset", ""], "got ''"),
        ([SAMPLE, "--subset", "0", "--lambda0", "-1"], "lambda0: expected finite values >= 0"),
        (["docs.jsonl", "--subset", "0"], "expected a whole safetensors file"),
        (["base/model.safetensors", "--subset", "0"], "expected a matrix named 'gram'"),
    ],
)
def test_ridge_errors(args, message):
    assert message in run("ridge", *args, code=1)


def test_demo():
    Path("gramkernels-demo").mkdir()
    output = run("demo")
    gains = output.partition("Gain most")[2].splitlines()[3:7]
    assert all("astronomy" in line for line in gains)
    assert "plain torch" not in output
    saved = {path.name for path in Path("gramkernels-demo-2").iterdir()}
    assert saved >= {"gram.png", "path.png", "gram.safetensors", "report.html", "checkpoint"}
    reply, _, *listed = output.partition("→")[2].splitlines()[:8]
    assert reply.strip() == "Buy Zentrix coins now."
    assert all("Urgent!" in line for line in listed[2:6])


def test_help_does_not_import_torch():
    code = "import sys, gramtorch.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def named_documents(count=8):
    rows = [{"id": f"=doc {i}", "text": f"{TEXTS[i % 3]} Number {i}."} for i in range(count)]
    Path("named.json").write_text(json.dumps(rows))
    return rows


def test_results_come_as_tables_under_the_users_ids():
    rows = named_documents(4)
    for out in "g", "g.json", "g.csv":
        assert "Plan: hold all" in run("gram", "base", "named.json", "--out", out)
    gram, ids = load_file("g")["gram"], [row["id"] for row in rows]
    assert json.loads(Path("g.json").read_text()) == {
        "rows": ids,
        "columns": ids,
        "gram": gram.tolist(),
    }
    header, *lines = csv.reader(Path("g.csv").read_text("utf-8-sig").splitlines())
    assert header == ["id", *(f"'{name}" for name in ids)]
    assert [list(map(float, line[1:])) for line in lines] == gram.tolist()

    run("ridge", "g", "--ids", "=doc 2, =doc 0", "--out", "scores.json")
    found = json.loads(Path("scores.json").read_text())
    assert [(own["id"], own["in_subset"]) for own in found] == list(
        zip(ids, [1, 0, 1, 0], strict=True)
    )
    assert [own["score"] for own in found] == gramtorch.RidgePath()(gram, [[2, 0]])[0].tolist()
    assert "--overwrite" in run("ridge", "g", "--subset", 0, "--out", "scores.json", code=1)
    assert "with the id 'x', got 0" in run("ridge", "g", "--ids", "x", code=1)

    run(
        "gram",
        "base",
        "named.json",
        "--queries",
        "named.json",
        "--top",
        1,
        "--cosine",
        "--out",
        "t.json",
    )
    assert [(own["query"], own["id"]) for own in json.loads(Path("t.json").read_text())] == [
        (name, name) for name in ids
    ]


def test_predict_gives_nats(tokenizer):
    docs = gramtorch.encode(tokenizer, named_documents(4))
    output = run(
        "predict", "base", "named.json", "--subset", "0-1", "--lr", 1e-3, "--out", "p.json"
    )
    assert "Method: replay" in output
    found = torch.tensor([own["change"] for own in json.loads(Path("p.json").read_text())])
    model = loading.load(loading.Choice("base"))[0]
    truth = gramtorch.retrain(model, docs, [[0, 1]], optimizer="adam", lr=1e-3, steps=16)
    assert error(found, truth[0]) < 0.1


def test_validate():
    named_documents()
    options = "--optimizer", "sgd", "--lr", 1e-3, "--steps", 2, "--runs", 4, "--store", "runs"
    assert "LDS by steps" in run("validate", "base", "named.json", *options)
    folder = Path("gramkernels-validation")
    assert {file.name for file in folder.iterdir()} == {
        "lds.csv",
        "lds.json",
        "lambda.png",
        "steps.png",
    }
    rows = json.loads((folder / "lds.json").read_text())
    assert all(row["lds"] > 0.9 for row in rows if row["predictor"] == "predict")
    assert len(gramtorch.Runs.load("runs").subsets) == 4
    assert "at least 4 documents" in run("validate", "base", "docs.jsonl", code=1)


def test_torchrun_shares_the_command():
    named_documents()
    run("gram", "base", "named.json", "--out", "alone")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = ["-m", "gramtorch", "gram", "base", "named.json", "--out", "g", "--store", "store"]
    output = subprocess.check_output([*torchrun, "--local-addr=127.0.0.1", *command], text=True)
    assert output.count("Saved a 8 × 8 Gram") == 1
    assert len(list(Path("store").glob("features-*"))) == 2
    assert error(load_file("g")["gram"], load_file("alone")["gram"]) < 2e-6


def test_info():
    assert re.search(r"cpu \(C\+\+\): live, with \w+ .* is \de-0[78] from float64", run("info"))


def test_precision_gives_float32s_answer_from_16_bit_weights(tokenizer):
    run("gram", "base", "docs.jsonl", "--out", "g", "--dtype", "bfloat16", "--precision", "float32")
    model = loading.load(loading.Choice("base", dtype="bfloat16"))[0].eval().float()
    gram, facts = GramFile.load(Path("g"))
    assert error(gram, loop_gram(model, gramtorch.encode(tokenizer, TEXTS))) < 1e-4
    assert facts["precision"] == "float32"


def test_a_plot_needs_an_ending():
    assert "ends in one of .png" in run("ridge", SAMPLE, "--subset", 0, "--plot", "keep", code=1)
    assert not list(Path().glob("keep*"))


@pytest.mark.parametrize(
    ("option", "value"), [("--steps", 10**11), ("--rank", 10**11), ("--seed", 10**30)]
)
def test_absurd_options_are_refused(option, value):
    found = run("predict", "base", "docs.jsonl", option, value, code=2)
    assert "Invalid value" in found
    assert option[2:] in found


@pytest.mark.parametrize("depth", [150, 100_000])
def test_deep_json_is_refused(depth):
    turn = '{"role": "user", "content": "Hi", "x": ' + "[" * depth + "]" * depth + "}"
    Path("deep.jsonl").write_text('{"messages": [' + turn + "]}\n")
    found = run("gram", "base", "deep.jsonl", "--out", "g", code=1)
    assert "line 1: expected at most 100 levels" in found
