"""The same Gram through other libraries. Each imports its library, then returns what to time."""

import importlib
import tempfile
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from bench.models import Docs, collate, losses, sorted_batches, trainable

Job = Callable[[], Tensor]
BATCH_TOKENS = 384


def _lora_layers(model: nn.Module) -> dict[str, nn.Module]:
    modules = model.named_modules()
    return {name: m for name, m in modules if isinstance(m, nn.Linear) and m.weight.requires_grad}


def _by_batch(
    model: nn.Module, docs: Docs, gradients: Callable[[], list[Tensor]], queries: Docs | None = None
) -> Tensor:
    """`gradients` gives the per-document gradients that the last backward pass left.

    With `queries`, only theirs are held.
    """

    def batches(own: Docs) -> Iterator[tuple[list[int], Tensor]]:
        for batch in sorted_batches(own, BATCH_TOKENS):
            losses(model, collate([own[i] for i in batch])).sum().backward()
            yield batch, torch.cat([g.flatten(1) for g in gradients()], 1)

    features = torch.empty(len(queries or docs), sum(param.numel() for param in trainable(model)))
    for batch, rows in batches(queries or docs):
        features[batch] = rows
        del rows
    if queries is None:
        return features @ features.T
    scores = torch.empty(len(docs), len(queries))
    for batch, rows in batches(docs):
        scores[batch] = rows @ features.T
        del rows
    return scores


def opacus(model: nn.Module, docs: Docs, queries: Docs | None = None) -> Job:
    from opacus import GradSampleModule

    def run() -> Tensor:
        wrapped = GradSampleModule(model, loss_reduction="sum")
        for layer in _lora_layers(model).values():
            layer.training = True

        def gradients() -> list[Tensor]:
            found = [param.grad_sample for param in trainable(model)]
            wrapped.zero_grad(set_to_none=True)
            return found

        return _by_batch(model, docs, gradients, queries)

    return run


def dattri_llm(model: nn.Module, docs: Docs) -> Job:
    from dattri_llm import HookManager, HookManagerConfig
    from dattri_llm.gradient.callbacks.base import HookManagerCallback

    names, records = list(_lora_layers(model)), []

    class Keep(HookManagerCallback):
        def on_step_end(self, record: object) -> None:
            records.append(record)

    def gradients() -> list[Tensor]:
        data = records.pop().gradient.data
        return [data[name] for name in names]

    def run() -> Tensor:
        hooks = dict.fromkeys(names, "linear_io")
        config = HookManagerConfig(hook_types=hooks, capture_style="materialized")
        with HookManager(model, config=config, callbacks=[Keep()]).collect():
            return _by_batch(model, docs, gradients)

    return run


def bergson(model: nn.Module, docs: Docs) -> Job:
    importlib.import_module("bergson")
    return lambda: sum(g @ g.T for g in bergson_collect(model, docs).gradients.values())


def bergson_on_device(model: nn.Module, docs: Docs, tokens: int) -> Tensor:
    """bergson's own collector would move each gradient to the host. This scorer keeps it."""
    params = trainable(model)
    features = params[0].new_empty(len(docs), sum(param.numel() for param in params))

    class Keep:
        streaming, writer = False, SimpleNamespace(scores=None)

        def __call__(self, indices: list[int], gradients: dict[str, Tensor]) -> None:
            rows = torch.cat([own.flatten(1) for own in gradients.values()], 1)
            features[indices] = rows.to(features.dtype)

    bergson_collect(model, docs, Keep(), tokens=tokens)
    return features @ features.T


def bergson_collect(
    model: nn.Module,
    docs: Docs,
    scorer: Any = None,
    processor: Any = None,
    tokens: int = BATCH_TOKENS,
) -> Any:
    from bergson import CollectorComputer, GradientProcessor, IndexConfig, InMemoryCollector
    from datasets import Dataset

    data = Dataset.from_list(docs)
    with tempfile.TemporaryDirectory() as folder:
        config = IndexConfig(f"{folder}/run", loss_reduction="mean", projection_dim=0)
        config.partial_run_path.mkdir()
        collector = InMemoryCollector(
            model=model.base_model,
            data=data,
            cfg=config,
            processor=processor or GradientProcessor(),
            target_modules=set(_lora_layers(model.base_model)),
            scorer=scorer,
        )
        batches = list(sorted_batches(docs, tokens))
        computer = CollectorComputer(model, data, collector=collector, batches=batches, cfg=config)
        computer.run_with_collector_hooks()
        return collector


def kronfluence(model: nn.Module, docs: Docs) -> Job:
    """EK-FAC with the empirical Fisher and its relative damping of 0.1: fit, then all scores."""
    from kronfluence import prepare_model

    def run() -> Tensor:
        order = [i for batch in sorted_batches(docs, BATCH_TOKENS) for i in batch]
        data, back = [docs[i] for i in order], torch.tensor(order).argsort()
        return kronfluence_scores(model, data, data, prepare_model, "ekfac").T[back][:, back]

    return run


def kronfluence_scores(
    model: nn.Module, docs: Docs, queries: Docs, prepare: Callable[..., nn.Module], strategy: str
) -> Tensor:
    """[query, train]."""
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task
    from kronfluence.utils.dataset import DataLoaderKwargs

    names = list(_lora_layers(model))

    class LanguageModelling(Task):
        def compute_train_loss(self, batch: dict, model: nn.Module, sample: bool = False) -> Tensor:
            return losses(model, batch).sum()

        def compute_measurement(self, batch: dict, model: nn.Module) -> Tensor:
            return losses(model, batch).sum()

        def get_influence_tracked_modules(self) -> list[str]:
            return names

        def get_attention_mask(self, batch: dict) -> Tensor:
            return batch["attention_mask"]

    task, size, on_cpu = LanguageModelling(), 4, next(model.parameters()).is_cpu
    with tempfile.TemporaryDirectory() as folder:
        analyzer = Analyzer("gram", prepare(model, task), task, on_cpu, output_dir=folder)
        analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=collate))
        factors = FactorArguments(strategy=strategy, use_empirical_fisher=True)
        analyzer.fit_all_factors(strategy, docs, size, factor_args=factors)
        steps = -(-len(queries) // size)
        scoring = ScoreArguments(damping_factor=None, query_gradient_accumulation_steps=steps)
        analyzer.compute_pairwise_scores(
            "all", strategy, queries, docs, size, size, score_args=scoring
        )
        return analyzer.load_pairwise_scores("all")["all_modules"]
