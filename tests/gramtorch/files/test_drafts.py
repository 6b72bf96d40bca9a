import subprocess
import sys

import pytest
import torch

import gramtorch
from gramtorch.files import drafts, tensorfile
from gramtorch.files.gramfile import GramFile

JOB = torch.nn.Linear(2, 1, bias=False), [{"x": [1.0, 2.0]}, {"x": [0.0, 1.0]}]
OPTIONS = {"loss_fn": lambda model, batch: model(batch["x"])}
KILLED = """
import os, sys
from gramtorch.files import drafts
with drafts.drafted(sys.argv[1]) as draft:
    draft.write_text("half")
    os._exit(9)
"""


def test_the_next_job_removes_a_killed_ones_draft_but_not_a_live_ones(tmp_path):
    with drafts.drafted(tmp_path / "live") as live:
        subprocess.run([sys.executable, "-c", KILLED, tmp_path / "killed"], check=False)
        assert len(list(tmp_path.iterdir())) == 2
        gramtorch.write_gram(tmp_path / "gram", *JOB, **OPTIONS)
        live.write_text("whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gram", "live"]


def test_a_file_that_appears_meanwhile_stays_and_the_result_is_kept_too(tmp_path):
    path = tmp_path / "gram.safetensors"
    with pytest.raises(FileExistsError, match="appeared meanwhile") as raised:
        gramtorch.write_gram(path, *JOB, progress=lambda _: path.write_text("mine"), **OPTIONS)
    (kept,) = tmp_path.glob("gram-*")
    assert (path.read_text(), GramFile.load(kept).gram.tolist()) == ("mine", [[5, 2], [2, 1]])
    assert kept.name in str(raised.value)


def test_the_file_may_lie_inside_the_store(tmp_path):
    for _ in range(2):
        gramtorch.write_gram(tmp_path / "gram", *JOB, store=tmp_path, overwrite=True, **OPTIONS)
    assert GramFile.load(tmp_path / "gram").gram.tolist() == [[5, 2], [2, 1]]


def test_more_facts_than_a_file_can_hold_are_refused_at_once(tmp_path):
    done, facts = [], {"ids": "u" * tensorfile._LARGEST_FACTS}
    with pytest.raises(ValueError, match="Use shorter ids"):
        gramtorch.write_gram(tmp_path / "g", *JOB, facts=facts, progress=done.append, **OPTIONS)
    assert (done, list(tmp_path.iterdir())) == ([], [])
    gramtorch.write_gram(tmp_path / "g", *JOB, facts={"ids": facts["ids"][99:]}, **OPTIONS)
    assert len(GramFile.load(tmp_path / "g").facts["ids"]) == tensorfile._LARGEST_FACTS - 99
