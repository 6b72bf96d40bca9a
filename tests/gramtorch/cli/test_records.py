import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from gramtorch.cli import records

TEXTS = ["NA", "007", 'naïve; "日本語", ok']
CELLS = ["NA", "007", '"naïve; ""日本語"", ok"']
FILES = {
    "a.jsonl": "\n".join(json.dumps({"text": text, "other": 1}) for text in TEXTS),
    "a b [1].JSONL": "\ufeff" + "\r\n\r\n".join(json.dumps({" Text": text}) for text in TEXTS),
    "a.json": json.dumps([{"text": text} for text in TEXTS], indent=2, ensure_ascii=False),
    "strings.json": json.dumps(TEXTS),
    "a.txt": "\ufeff" + "\r\n \r\n".join(TEXTS) + "\r\n",
    "one.csv": "text\n" + "\n".join(CELLS),
    "comma.csv": "\ufeffTEXT,n\r\n" + "".join(f"{cell},1\r\n,\r\n" for cell in CELLS),
    "semicolon.csv": "\nn;text\n" + "".join(f"1;{cell}\n" for cell in CELLS),
    "titled.csv": "My texts, 2026;\n\nn;text\n" + "".join(f"1;{cell}\n" for cell in CELLS),
    "stated.csv": "sep=|\nn|text\n" + "".join(f"1|{cell}\n" for cell in CELLS),
    "spaced.csv": "n, text\n" + "".join(f"1, {cell}\n" for cell in CELLS),
    "tab.tsv": "n\ttext\n" + "".join(f"1\t{cell}\n" for cell in CELLS),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert [r.fields for r in records.read(tmp_path / name)] == [{"text": text} for text in TEXTS]


def test_parquet_with_ids_and_mixed_forms(tmp_path):
    turns = [{"role": "user", "content": "Hi"}]
    table = pa.table({"id": [7, 8], "text": ["a", None], "messages": [None, turns]})
    pyarrow.parquet.write_table(table, tmp_path / "a [1].parquet")
    found = [(r.id, r.fields) for r in records.read(tmp_path / "a [1].parquet")]
    assert found == [("7", {"text": "a"}), ("8", {"messages": turns})]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2: expected JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1: expected exactly one of 'text'"),
        ("a.jsonl", b'{"text": "a", "prompt": "b", "completion": "c"}', "got 'prompt' and 'text'"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "one field named 'text', got several"),
        ("a.jsonl", b'{"text": 5}', "expected 'text' to be a string, got 5"),
        ("a.jsonl", b'{"messages": ["hi"]}', "expected 'messages' to be a list of turns"),
        ("a.jsonl", b"\n", "expected at least one document"),
        ("a.csv", b"text\nyes, and no", "line 2: expected 1 cells, like the header, got 2"),
        ("a.csv", b'text\n"open\nmore', "unexpected end of data"),
        ("a.csv", b"My notes\nbody\na", "line 1: expected a header with 'text'"),
        ("a.txt", "é".encode("cp1252"), "expected UTF-8"),
        ("a.txt", "ab".encode("utf-16-le"), "expected UTF-8"),
        ("a.parquet", b"nothing", "expected Parquet"),
        ("a.xlsx", b"", "expected a name that ends in one of .jsonl"),
    ],
)
def test_bad_files(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{re.escape(message)}"):
        records.read(tmp_path / name)


def test_data_sets(tmp_path, monkeypatch):
    import datasets

    parts = {
        name: datasets.Dataset.from_dict({"Text": [name], "n": [1]}) for name in ("train", "test")
    }
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved [2]")
    (tmp_path / "my set [1]").mkdir()
    for name, part in parts.items():
        part.to_parquet(tmp_path / "my set [1]" / f"{name}.parquet")
    for name in "saved [2]", "my set [1]":
        assert [own.text for own in records.read(tmp_path / name)] == ["train"]
        assert [own.text for own in records.read(tmp_path / f"{name}@test")] == ["test"]
        with pytest.raises(ValueError, match=r"\['train', 'test'\]"):
            records.read(tmp_path / f"{name}@dev")

    calls = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, **k: calls.append((a, k)) or parts["test"]
    )
    assert records.read(Path("owner/name:en@test[:5]"))[0].place == "owner/name:en@test[:5], row 1"
    assert calls == [(("owner/name", "en"), {"split": "test[:5]"})]
