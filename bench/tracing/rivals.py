"""Other ways to rank a task's documents. Each returns scores (documents, queries)."""

import contextlib
import io
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from torch import Tensor

import gramtorch
from bench.tracing.runs import Tuned
from bench.tracing.tasks import BERT, Row
from gramtorch.data.turns import text_of

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

Method = Callable[[Tuned, list[Row]], Tensor | None]


def _texts(rows: list[Row]) -> list[str]:
    """The words of each row and its label, without a chat's template."""
    texts = (" ".join(text_of(v) for k, v in row.items() if k != "cause") for row in rows)
    return [re.sub(r"(?s)<\|im_start\|>system.*?<\|im_end\|>|<\|\w+\|>\w*", "", t) for t in texts]


def bm25(run: Tuned, queries: list[Row]) -> Tensor:
    from rank_bm25 import BM25Okapi

    docs, asked = (
        [re.findall(r"\w+", text.lower()) for text in _texts(rows)]
        for rows in (run.task.rows, queries)
    )
    scorer = BM25Okapi(docs)
    return torch.stack([torch.from_numpy(scorer.get_scores(own)) for own in asked], 1)


@torch.no_grad()
def embedding(run: Tuned, queries: list[Row]) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    model = transformers.AutoModel.from_pretrained(ENCODER)

    def embedded(texts: list[str]) -> Tensor:
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        sums = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
        return torch.nn.functional.normalize(sums)

    docs = _texts(run.task.rows)
    parts = [embedded(docs[i : i + 64]) for i in range(0, len(docs), 64)]
    return torch.cat(parts) @ embedded(_texts(queries)).T


def ours(**options: Any) -> Method:
    def method(run: Tuned, queries: list[Row]) -> Tensor:
        docs, asked = run.encode(run.task.rows), run.encode(queries, queries=True)
        return gramtorch.gram(run.model, docs, asked, **options)

    return method


def _bergson(pipeline: Callable[[Any, dict[str, Any], Any], None]) -> Method:
    """Run one of bergson's own pipelines on the adapter and the same tokens and labels."""

    def method(run: Tuned, queries: list[Row]) -> Tensor | None:
        from bergson.config import config
        from bergson.data import load_scores

        if run.task.model == BERT:  # It takes causal models only.
            return None
        with tempfile.TemporaryDirectory() as home, contextlib.redirect_stdout(io.StringIO()):
            for name, rows in ("docs", run.task.rows), ("queries", queries):
                docs = run.encode(rows, queries=name == "queries")
                datasets.Dataset.from_list(docs).save_to_disk(f"{home}/{name}")
            shared = {"run_path": f"{home}/run", "model": str(run.folder), "token_batch_size": 512}
            shared["data"] = config.DataConfig(f"{home}/docs")
            pipeline(config, shared, config.QuerySetConfig(f"{home}/queries"))
            return torch.tensor(load_scores(Path(home, "run", "scores"))[:].astype("float32"))

    return method


@_bergson
def trackstar(config: Any, shared: dict[str, Any], queries: Any) -> None:
    """With the unit norms of TrackStar's paper, and bergson's defaults for all else."""
    from bergson.cli.trackstar import trackstar

    settings = config.TrackstarConfig(queries, config.PreprocessConfig(unit_normalize=True))
    trackstar(config.TrackstarIndexConfig(**shared), settings)


@_bergson
def bergson_ekfac(config: Any, shared: dict[str, Any], queries: Any) -> None:
    from bergson.hessians.pipeline import hessian_pipeline

    hessian_pipeline(
        config.IndexConfig(**shared),
        config.HessianConfig("kfac", ev_correction=True),
        config.ScoreConfig(),
        config.PreprocessConfig(),
        config.HessianPipelineConfig(queries),
    )


METHODS: dict[str, Method] = {
    "trace": ours(score="trace"),
    "BM25": bm25,
    "embedding": embedding,
    "ekfac": ours(precond="ekfac"),
    "bergson's TrackStar": trackstar,
    "bergson's EK-FAC": bergson_ekfac,
}
