"""The whole job on a GPU, beside the other ways to the same Gram. Each function gives one row."""

import copy
import gc
import importlib.util
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gramtorch
from bench import corpus, models, peers
from bench.measure import relative_error, seconds
from bench.models import Docs

Row = dict[str, Any]


class Case(NamedTuple):
    shape: str
    docs: int
    float32_docs: int
    batch: int  # the tokens of a baseline's batch in bfloat16, and twice those in float32
    lengths: tuple[int, int] = (64, 1024)


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    gc.collect()
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def in_bfloat16(model: nn.Module, case: Case) -> Row:
    """PEFT keeps adapters in float32. The baselines get them in bfloat16, which is faster."""
    docs = models.random_documents(model, case.docs, case.lengths)
    row, gram = _ours(model, docs)
    for param in models.trainable(model):
        param.data = param.data.bfloat16()
    row |= _baselines(model, docs, case.batch, gram, row["warm_s"])
    for param in models.trainable(model):
        param.data = param.data.float()
    row["of_matmuls"] = row["warm_s"] / _matmuls(model, row["tokens"])
    # Both sides run a bfloat16 model, and round it differently.
    return row | {"error": row["from_hooks"], "ok": row["from_hooks"] < 5e-2}


def in_float32(model: nn.Module, case: Case) -> Row:
    """Ours on the 16-bit weights, against the baselines on their float32 copy.

    Errors are from float64 autograd, on the three shortest documents. It leaves the model in
    float32, with weights that are no longer exact in 16 bits.
    """
    docs = models.random_documents(model, case.float32_docs, case.lengths)
    few = sorted(range(len(docs)), key=lambda i: len(docs[i]["input_ids"]))[:3]

    def error(gram: Tensor) -> float:
        exact = models.loop(model.double(), [docs[i] for i in few])
        model.float()
        return relative_error(gram[few][:, few], exact)

    row, gram = _ours(model, docs, precision="float32")
    row |= _baselines(model.float(), docs, case.batch // 2, gram, row["warm_s"])
    row["error"] = error(gram)
    with torch.no_grad():
        for param in model.parameters():
            param.mul_(1 + 2**-12)
    gramtorch.gram(model, docs[:2])
    took, gram = timed(partial(gramtorch.gram, model, docs))
    row["float32_weights_s"] = took
    row["float32_weights_times_best"] = row["times_best"] * row["warm_s"] / took
    row["float32_weights_error"] = error(gram)
    exact = max(row["error"], row["float32_weights_error"]) < 1e-4
    return row | {"ok": exact and row["from_hooks"] < 1e-3}


def tracing(model: nn.Module, case: Case) -> Row:
    """The tracing score of 8 queries. Ours fits the whitening too, and the hooks are given it."""
    docs = models.random_documents(model, case.docs, case.lengths)
    queries = [{"input_ids": doc["input_ids"][:48]} for doc in docs[:8]]
    row, scores = _ours(model, docs, queries=queries, score="trace")
    roots = gramtorch.fit_preconditioner(model, docs, "trace").roots
    hooks = partial(models.tracing_hooks, model, roots, queries, tokens=case.batch)
    with _without_cudnn():
        hooks(docs[:16])
        row["hooks_s"], expected = timed(partial(hooks, docs))
    row["of_step_score"] = row["warm_s"] / _ours(model, docs, queries=queries)[0]["warm_s"]
    row |= {
        "error": relative_error(scores, expected),
        "times_hooks": row["hooks_s"] / row["warm_s"],
    }
    return row | {"ok": row["error"] < 5e-2}


def on_real_text(name: str, device: str) -> Row:
    """A pretrained model against float64 autograd, beside float32 autograd's own error."""
    model = models.with_adapter(models.pretrained(name)).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    paragraphs = (tokenizer(text)["input_ids"] for text in corpus.text().split("\n")[:400])
    docs = [{"input_ids": ids} for ids in paragraphs if len(ids) > 24][:32]
    exact = models.loop(copy.deepcopy(model).double(), docs)
    row = {"error": relative_error(gramtorch.gram(model, docs), exact)}
    row["float32_autograd_error"] = relative_error(models.loop(model, docs), exact)
    return row | {"ok": row["error"] < 1e-4}


def _ours(model: nn.Module, docs: Docs, **options: Any) -> tuple[Row, Tensor]:
    """The cold call is the first on this model and type, and compiles what Triton's cache lacks."""
    job = partial(gramtorch.gram, model, docs, **options)
    (cold, _), (warm, gram) = timed(job), timed(job)
    tokens = sum(len(doc["input_ids"]) for doc in docs)
    return {"docs": len(docs), "tokens": tokens, "cold_s": cold, "warm_s": warm}, gram


def _baselines(model: nn.Module, docs: Docs, tokens: int, gram: Tensor, ours: float) -> Row:
    """Each is warmed on two batches."""
    logging.disable(logging.INFO)
    ways = {"hooks": models.einsum_hooks}
    if importlib.util.find_spec("bergson"):
        ways["bergson"] = peers.bergson_on_device
    first = [docs[i] for batch in list(models.sorted_batches(docs, tokens))[:2] for i in batch]
    row: Row = {}
    for name, way in ways.items():
        with _without_cudnn():
            way(model, first, tokens)
            row[f"{name}_s"], expected = timed(partial(way, model, docs, tokens))
        row.setdefault("from_hooks", relative_error(gram, expected))
    return row | {"times_best": min(row[f"{name}_s"] for name in ways) / ours}


def _without_cudnn() -> Any:
    """cuDNN's attention would plan for every shape."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def _matmuls(model: nn.Module, tokens: int) -> float:
    """The floor: each frozen weight's two products, at their rate on 8,192 tokens."""
    layers = [m for m in model.modules() if isinstance(m, nn.Linear) and not m.weight.requires_grad]
    count = min(tokens, 8192)
    rows = {n: m.weight.new_empty(count, n).normal_() for m in layers for n in m.weight.shape}

    def run() -> None:
        for layer in layers:
            rows[layer.in_features] @ layer.weight.T
            rows[layer.out_features] @ layer.weight

    return seconds(run, budget=0, least=2) * tokens / count
