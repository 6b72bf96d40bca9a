"""Retrains on subsets, and scores every predictor at every horizon.

    python -m bench.horizon_study [--model small] [--cells adam:1e-3:1024 ...] [--time]

"small" is a byte-level model that is trained here first. Any other name is a pretrained model:
`--model google/gemma-3-1b-pt --device cuda --docs 512 --tokens 128 --size 32 --runs 32`.
Runs and scores are kept in `--work`, so the study resumes. kronfluence must be on the path:
`./run study horizon_study` sees to that.
"""

import argparse
import copy
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import gramtorch
from bench import corpus, models, peers
from gramtorch import predictors
from gramtorch.passes.options import Settings
from gramtorch.prediction.training import Recipe, open_fine_tuner
from gramtorch.prediction.validation import LAMBDAS, preconditioner_of, validate
from gramtorch.scores import subsets as sampling

SMALL = {"docs": 256, "tokens": 64, "size": 8, "runs": 16, "rank": 4, "seed": 20270102}
SMALL["cells"] = ["sgd:0.2:1024", "adam:1e-3:1024", "muon:1e-3:1024", "riemannion:3e-4:1024"]
SMALL["cells"] += [
    "sgd:0.1:256",
    "sgd:0.5:256",
    "adam:3e-4:256",
    "adam:3e-3:256",
    "riemannion:1e-3:64",
]
PRETRAINED = {"docs": 64, "tokens": 16, "size": 4, "runs": 12, "rank": 16, "seed": 2027}
PRETRAINED["cells"] = ["sgd:0.03:256", "adam:1e-4:256", "muon:1e-4:16", "riemannion:1e-4:16"]
FIRST = 16


def subject(args: Any) -> tuple[nn.Module, models.Docs]:
    """A model with a fresh adapter, and documents that it was not trained on here."""
    if args.model == "small":
        windows, saved = corpus.windows(list(corpus.text().encode()), args.tokens), args.work / "lm"
        if not saved.exists():
            corpus.small_model(windows[args.docs :]).save_pretrained(saved)
        base = models.pretrained(str(saved))
    else:
        windows, base = corpus.token_windows(args.model, args.tokens), models.pretrained(args.model)
    config = peft.LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules="all-linear")
    config.fan_in_fan_out = base.config.model_type == "gpt2"
    torch.manual_seed(0)
    model = peft.get_peft_model(base, config).eval().to(args.device)
    return model, [{"input_ids": ids.tolist()} for ids in windows[: args.docs]]


def kronfluence_gram(model: nn.Module, docs: models.Docs) -> Tensor:
    """Over the b factors: at b = 0 the a factors have no gradient, and would divide 0 by 0."""
    model = copy.deepcopy(model)
    for name, param in model.named_parameters():
        param.requires_grad_("lora_B" in name)
    return peers.kronfluence(model, docs)()


def checkpoint_grams(
    model: nn.Module, docs: models.Docs, members: list[int], recipe: Recipe
) -> dict[int, Tensor]:
    """The Gram after 0, 8, 16, 32, ... steps of one more run, which is never scored."""
    grams, precond = {}, preconditioner_of(recipe.optimizer)
    with open_fine_tuner(model, docs, recipe, Settings()) as tuner:
        optimizers = tuner.optimizers()
        for step in range(recipe.steps // 2 + 1):
            if step == 0 or (step >= 8 and step.bit_count() == 1):
                grams[step] = gramtorch.gram(model, docs, precond=precond).cpu()
            tuner.backward(members)
            for optimizer in optimizers:
                optimizer.step()
    return grams


def cell(
    args: Any, model: nn.Module, docs: models.Docs, recipe: Recipe, ekfac: Tensor, name: str
) -> list[dict[str, Any]]:
    *subsets, spare = sampling.sample(len(docs), args.runs + 1, args.size, args.seed)
    plan = vars(recipe)
    runs = gramtorch.retrain(model, docs, subsets, details=True, store=args.work / name, **plan)
    grams = checkpoint_grams(model, docs, spare, recipe)
    first = {"input_ids": torch.tensor([doc["input_ids"] for doc in docs[:32]])}
    with torch.no_grad():
        loss = float(models.losses(model, first | {"labels": first["input_ids"]}).mean())

    def others(steps: int) -> dict[str, Tensor]:
        starts = [start for start in grams if start < steps]
        spans = {"lr": recipe.lr, "steps": torch.tensor([*starts, steps]).diff().tolist()}
        own = [grams[start] for start in starts]
        alone = gramtorch.predict(model, docs, subsets, budget=0, **plan | {"steps": steps})
        return {
            "TracIn": predictors.tracin(own, subsets, **spans),
            "SOURCE segments": predictors.source(own, subsets, loss=loss, **spans),
            "kronfluence EK-FAC": predictors.column_sum(ekfac, subsets),
            "predict, budget 0": alone.cpu(),
        }

    return [h._asdict() for h in validate(model, docs, runs, first=FIRST, others=others)]


def seconds(function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    function(*args, **kwargs).cpu()
    return time.perf_counter() - start


def timing(args: Any, model: nn.Module, docs: models.Docs, recipe: Recipe) -> None:
    """`predict` on all the subsets, its Gram included, and `retrain` on a quarter of them."""
    subsets, plan = sampling.sample(len(docs), args.runs, args.size, args.seed), vars(recipe)
    few, plan = subsets[: max(args.runs // 4, 1)], plan | {"steps": 256}
    ours = seconds(gramtorch.predict, model, docs, subsets, **plan) / len(subsets)
    truth = seconds(gramtorch.retrain, model, docs, few, **plan) / len(few)
    print(f"| {recipe.optimizer} | {ours:.2f} s | {truth:.2f} s | {ours / truth:.2f} |", flush=True)


def report(name: str, horizons: list[dict[str, Any]]) -> None:
    def row(title: str, value: Callable[[dict[str, Any]], str]) -> None:
        print(f"| {title} | " + " | ".join(map(value, horizons)) + " |", flush=True)

    row(name, lambda h: str(h["steps"]))
    for key in horizons[0]["scores"]:
        row(key, lambda h, key=key: f"{h['scores'][key][0]:.2f}")
    row("predict's interval", lambda h: str(gramtorch.LDS(*h["scores"]["predict"])))
    row("its gain on λ₀ = 40", lambda h: str(gramtorch.LDS(*h["gains"]["predict"])))
    row("its relative error", lambda h: f"{h['error']:.2f}")
    row("its method", lambda h: h["method"])
    row("best λ₀", lambda h: f"{LAMBDAS[h['sweep'].index(max(h['sweep']))]:.2g}")
    row("its LDS", lambda h: f"{max(h['sweep']):.2f}")
    row("runs that did not learn", lambda h: str(len(h["unlearned"])))


def plot(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    from gramtorch.cli import plots

    figure = Figure(figsize=(4 * len(results), 7), layout="constrained")
    panels = figure.subplots(2, len(results), sharey=True, squeeze=False)
    for (name, horizons), top, bottom in zip(results.items(), *panels, strict=True):
        steps = [h["steps"] for h in horizons]
        plots.by_lambda(top, LAMBDAS, {h["steps"]: h["sweep"] for h in horizons})
        plots.horizons(bottom, steps, [h["scores"] for h in horizons])
        top.set_title(name)
    for axes in panels[:, -1]:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="small")
    parser.add_argument("--cells", nargs="+", help="optimizer:rate:steps")
    for option in "docs", "tokens", "size", "runs", "rank", "seed":
        parser.add_argument(f"--{option}", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--work", type=Path, default=Path("build/horizon"))
    parser.add_argument("--time", action="store_true", help="time 256 steps instead")
    parser.add_argument("--plot", type=Path, help="of the first four cells")
    parser.set_defaults(**SMALL if parser.parse_args().model == "small" else PRETRAINED)
    args = parser.parse_args()
    sizes = args.docs, args.tokens, args.size, args.runs, args.rank, args.seed
    args.work /= "-".join([Path(args.model).name, *map(str, sizes)])
    args.work.mkdir(parents=True, exist_ok=True)

    (model, docs), ekfac, results = subject(args), None, {}
    for name in args.cells:
        optimizer, lr, steps = name.split(":")
        recipe, saved = Recipe(optimizer, float(lr), int(steps)), args.work / f"{name}.json"
        if args.time:
            timing(args, model, docs, recipe)
            continue
        if not saved.exists():
            ekfac = kronfluence_gram(model, docs) if ekfac is None else ekfac
            saved.write_text(json.dumps(cell(args, model, docs, recipe, ekfac, name)))
        title = f"{optimizer}, lr {float(lr):g}"
        results[title] = json.loads(saved.read_text())
        report(title, results[title])
    if args.plot:
        plot(dict(list(results.items())[:4]), args.plot)


if __name__ == "__main__":
    main()
