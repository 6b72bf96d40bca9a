"""Four libraries' own scoring routes, each with and without our adapter, and `capture`'s cost.

python -m bench.embedded
"""

import argparse
import copy
import logging
import statistics
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import gramtorch
from bench import models, peers
from bench.models import Docs
from gramtorch import adapters


def bergson(model: nn.Module, docs: Docs, queries: Docs, ours: bool, **options: Any) -> Tensor:
    import bergson
    from bergson.score.score_writer import InMemorySequenceScoreWriter

    from gramtorch.adapters.bergson import Scorer

    processor = options.pop("processor", None)
    wanted = peers.bergson_collect(model, queries, processor=processor).gradients
    writer = InMemorySequenceScoreWriter(len(docs), len(queries))
    arguments = wanted, list(wanted), writer, torch.device("cpu"), torch.float32
    scorer = (Scorer if ours else bergson.Scorer)(*arguments, **options)
    peers.bergson_collect(model, docs, scorer=scorer, processor=processor)
    return writer.scores


def dattri_llm(model: nn.Module, docs: Docs, queries: Docs, ours: bool, **options: Any) -> Tensor:
    import dattri_llm

    from gramtorch.adapters.dattri_llm import TracInAttributor

    task = dattri_llm.AttributionTask(lambda model, batch: models.losses(model, batch).sum(), model)
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    batch = models.collate(docs + queries)
    rows = [{key: value[i] for key, value in batch.items()} for i in range(len(docs + queries))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = dattri_llm.AttributionArguments(output_dir=folder, **sizes)
        attributor = (TracInAttributor if ours else dattri_llm.TracInAttributor)(
            arguments, task=task
        )
        return attributor.attribute(rows[: len(docs)], rows[len(docs) :], **options).scores


def dattri(
    model: nn.Module,
    docs: Docs,
    queries: Docs,
    ours: bool,
    batched: bool = True,
    cosine: bool = False,
) -> Tensor:
    from dattri.algorithm import tracin
    from dattri.task import AttributionTask

    from gramtorch.adapters.dattri import TracInAttributor

    def loss(params: dict[str, Tensor], example: tuple[Tensor, Tensor]) -> Tensor:
        logits = torch.func.functional_call(model, params, example[0][None]).logits
        return nn.functional.cross_entropy(logits[0, :-1], example[1][1:])

    def losses(model: nn.Module, batch: list[Tensor]) -> Tensor:
        return models.losses(model, {"input_ids": batch[0], "labels": batch[1]})

    model.set_attn_implementation("eager")  # vmap has no rule for the fused kernels.
    task = AttributionTask(loss, model, model.state_dict())
    batches = map(models.collate, (docs, queries))
    loaders = [DataLoader(TensorDataset(b["input_ids"], b["labels"]), 4) for b in batches]
    if ours:
        attributor = TracInAttributor(task, [0.5], cosine, loss_fn=losses if batched else None)
    else:
        names = [name for name, param in model.named_parameters() if param.requires_grad]
        attributor = tracin.TracInAttributor(task, torch.tensor([0.5]), cosine, layer_name=names)
        attributor.projector_kwargs = None
    with nullcontext() if ours else torch.no_grad():
        return attributor.attribute(*loaders)


def kronfluence(model: nn.Module, docs: Docs, queries: Docs, ours: bool, **options: Any) -> Tensor:
    import kronfluence

    from gramtorch.adapters.kronfluence import prepare_model

    prepare = prepare_model if ours else kronfluence.prepare_model
    return peers.kronfluence_scores(
        model, docs, queries, prepare, **{"strategy": "identity"} | options
    )


def capture_cost(model: nn.Module, docs: Docs, repeats: int) -> None:
    batch, optimizer = models.collate(docs), torch.optim.AdamW(models.trainable(model), 1e-5)
    times: list[list[float]] = [[], []]
    for step in range(2 * repeats + 2):
        start = time.perf_counter()
        optimizer.zero_grad()
        with gramtorch.capture(model) if step % 2 else nullcontext():
            model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        times[step % 2].append(time.perf_counter() - start)
    plain, watched = (statistics.median(own[1:]) for own in times)
    rise = statistics.median(b / a - 1 for a, b in list(zip(*times, strict=True))[1:])
    shape = " × ".join(map(str, batch["input_ids"].shape))
    print(f"| capture, {shape} | {plain:.2f} s | {watched:.2f} s | {rise:+.1%} |")


def main() -> None:
    ways = {way.__name__: way for way in (bergson, dattri_llm, dattri, kronfluence)}
    ways["dattri, its own task"] = partial(dattri, batched=False)
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ways", nargs="*", default=list(ways))
    parser.add_argument("--repeats", type=int, default=24, help="of the training step")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    model = models.with_adapter(models.pretrained(args.model))
    docs = models.random_documents(model, 24, (64, 64))
    docs, queries = docs[:16], docs[16:]

    def timed(name: str, ours: bool, frozen: bool) -> tuple[Tensor, float]:
        own = copy.deepcopy(model)
        start = time.perf_counter()
        with adapters.fast_frozen_layers(own) if frozen else nullcontext():
            return ways[name](own, docs, queries, ours), time.perf_counter() - start

    for name in args.ways:
        ways[name](copy.deepcopy(model), docs[:4], queries[:1], False)  # imports and caches
        theirs, before = timed(name, False, False)
        cells = [name, f"{before:.1f} s"]
        for frozen in (
            [False] if name.startswith("dattri") and name != "dattri_llm" else [False, True]
        ):
            scores, after = timed(name, True, frozen)
            gap = (scores - theirs).norm() / theirs.norm()
            cells.append(f"{after:.1f} s, {before / after:.2f}×, {gap:.0e} apart")
        print("| " + " | ".join(cells) + " |", flush=True)
    for count, tokens in [(8, 64), (4, 256)] if args.repeats else []:
        capture_cost(model, models.random_documents(model, count, (tokens, tokens)), args.repeats)


if __name__ == "__main__":
    main()
