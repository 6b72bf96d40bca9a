"""Real gloo processes, against one process."""

import multiprocessing
import os
import time

import pytest
import torch
from torch import distributed

import gramtorch
from gramtorch import ranks
from gramtorch.files import space
from gramtorch.files.gramfile import GramFile
from gramtorch.job import tiling
from gramtorch.passes import budget
from gramtorch.ranks import Ranks
from tests.support.layers import error
from tests.support.models import base_model, documents, lora_model

DOCS, QUERIES = documents([9, 60, 2, 17, 24, 17, 5, 11, 8, 13]), documents([7, 12], 5)


def results(folder):
    lora, full, gram = lora_model(), base_model(), gramtorch.gram
    gramtorch.write_gram(folder / "gram", lora, DOCS, QUERIES)
    gramtorch.build_index(folder / "index", lora, DOCS[:7], precond="adam", memory="0.3MB")
    index = gramtorch.build_index(folder / "index", lora, DOCS[7:])
    sketched = gramtorch.build_index(folder / "sketched", lora, DOCS, project=64)
    for_tracing = gramtorch.build_index(folder / "tracing", full, DOCS, score="trace", project=64)
    return {
        "a trace": gramtorch.trace(lora, DOCS, QUERIES, 3).values,
        "a trace from an index": gramtorch.trace(full, for_tracing, QUERIES, 3).values,
        "the tracing score": gram(lora, DOCS, score="trace", store=folder / "traced"),
        "an index": gram(lora, index, QUERIES),
        "an index with itself": gram(lora, index),
        "a shortlist": gramtorch.top_k(lora, sketched, QUERIES, 2).values,
        "the diagonal": torch.stack(gramtorch.self_influence(lora, DOCS, details=True)),
        "in memory": gram(lora, DOCS),
        "full weights": gram(full, DOCS),
        "an idle rank": gram(full, DOCS[:2], precond="adam"),
        "queries": gram(lora, DOCS, QUERIES, precond="adam"),
        "ekfac": gram(lora_model().double(), DOCS, precond="ekfac", store=folder / "ekfac"),
        "a small budget": gram(lora, DOCS * 4, memory="0.2MB"),
        "top": gramtorch.top_k(lora, DOCS, QUERIES, 3).values,
        "ridge": gramtorch.ridge_scores(lora, DOCS, [[7, 2]]),
        "file": GramFile.load(folder / "gram").gram,
    }


def everything(rank, folder):
    found, done = results(folder), []
    gramtorch.gram(lora_model(), DOCS, progress=done.append)
    space.free_disk = lambda path: 0
    found["a small budget, and no disk"] = gramtorch.gram(lora_model(), DOCS * 4, memory="0.2MB")
    with pytest.raises(ValueError, match="same documents on every rank, got others on rank 1"):
        gramtorch.gram(lora_model(), DOCS[rank:])
    assert len(gramtorch.gram(lora_model(), DOCS[rank:], distributed=False)) == 10 - rank
    model = lora_model()
    model.get_input_embeddings().weight.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"document 10 .* finite loss"):
        gramtorch.gram(model, [*DOCS, {"input_ids": [0, 5]}])
    torch.save((found, sum(done)), folder / f"rank-{rank}")


def dies(rank, folder):
    def progress(count):
        if rank == 1 and len(list(folder.glob("store/features-*"))) > 1:
            os._exit(9)

    gramtorch.gram(lora_model(), DOCS, store=folder / "store", memory="0.3MB", progress=progress)


def hangs(rank, folder):
    gramtorch.gram(lora_model(), DOCS, timeout=4, progress=lambda count: rank and time.sleep(10))


def alone(rank, folder):
    ranks._PATIENCE_SECONDS = 0.5
    time.sleep(6) if rank else gramtorch.gram(lora_model(), DOCS, timeout=3)


def _as_rank(work, rank, size, folder):
    with (folder / f"errors-{rank}").open("w") as errors:
        os.dup2(errors.fileno(), 2)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tiling.BAND_DOCS, budget._PANEL_BYTES = 8, 60_000
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=size)
    work(rank, folder)
    distributed.destroy_process_group()


def launch(work, size, folder):
    """Each rank's errors and exit code. They fork from a server that has made the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    started = [
        context.Process(target=_as_rank, args=(work, rank, size, folder)) for rank in range(size)
    ]
    try:
        for process in started:
            process.start()
        for process in started:
            process.join(240)
        return [((folder / f"errors-{i}").read_text(), p.exitcode) for i, p in enumerate(started)]
    finally:
        for process in started:
            process.kill()


def test_three_ranks_give_one_processes_results(tmp_path):
    for errors, code in launch(everything, 3, tmp_path):
        assert code == 0, errors
    (tmp_path / "alone").mkdir()
    expected = results(tmp_path / "alone")
    expected["a small budget, and no disk"] = expected["a small budget"]
    found, counts = zip(*(torch.load(tmp_path / f"rank-{rank}") for rank in range(3)), strict=True)
    assert counts == (1, 5, 4)  # 60, 53 and 53 tokens
    for own, (name, value) in ((own, item) for own in found for item in expected.items()):
        assert error(own[name], value) < (1e-4 if name == "an idle rank" else 2e-6), name


def test_a_death_fails_the_others_and_another_number_of_ranks_resumes(tmp_path):
    (errors, code), _ = launch(dies, 2, tmp_path)
    assert code == 1
    assert "rank 0 lost another rank" in errors
    done = []
    found = gramtorch.gram(lora_model(), DOCS, store=tmp_path / "store", progress=done.append)
    assert sum(done) < len(DOCS)
    assert error(found, gramtorch.gram(lora_model(), DOCS)) < 1e-6


def test_a_silent_rank_times_out(tmp_path):
    (errors, _), _ = launch(hangs, 2, tmp_path)
    assert "Timed out" in errors


def test_a_rank_that_waits_for_the_others_says_so(tmp_path):
    (errors, code), _ = launch(alone, 2, tmp_path)
    assert "Rank 0 is waiting up to 3 s for the others" in errors
    assert (code, "did not join the job" in errors, "distributed=False" in errors) == (
        1,
        True,
        True,
    )


def test_shares_are_even_in_tokens():
    ranks, shares = Ranks(), []
    for ranks.rank in range(3):
        ranks.size = 3
        shares.append(ranks.partition([1, 9, 2, 3, 4, 3, 5], lambda length: length))
    assert shares == [[9], [5, 3, 1], [4, 3, 2]]
