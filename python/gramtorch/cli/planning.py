"""The command `plan`."""

from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from torch import nn

from gramtorch.cli import scores, terminal
from gramtorch.cli.inputs import open_inputs
from gramtorch.cli.options import Source
from gramtorch.cli.reading import Files
from gramtorch.cli.records import Record
from gramtorch.data import rows
from gramtorch.job import foresight
from gramtorch.job.planner import KEEPS, Plan
from gramtorch.models import loading, structure
from gramtorch.options import JobOptions, JobSettings
from gramtorch.recorded import runs

# Only so many documents are tokenised. They are evenly spaced by length, and end with the longest.
_SAMPLE = 1000
_BYTES = 4  # of a token of English text
# The bytes of a quantised weight, with its share of the scales.
_QUANTISED = {"nf4": 0.5625, "nf4-double": 0.516, "fp4": 0.5625, "int8": 1.0}


def run(source: Source, files: Files, options: Any, gpus: int) -> None:
    if source.device or source.device_map:
        raise ValueError("--device: expected --gpus in its place, since no model is loaded")
    if files.index:
        raise ValueError(f"{source.docs}: expected a data file, got an index")
    count, settings = (
        len(files.records["docs"]),
        JobSettings.of("plan", JobOptions, options).settled(),
    )
    with open_inputs(replace(source, device="meta"), _sampled(source, files), quiet=True) as inputs:
        model, docs, queries, facts, _ = inputs
        weights = _weights(model, facts.get("quantize"))
        found = foresight.foresee(
            model, docs, queries, settings, gpus, whole=False, count=count, weights=weights
        )
    asked = f" and {len(queries):,} queries" if queries else ""
    terminal.say(
        f"{count:,} documents of {'about ' * (count > _SAMPLE)}{found.tokens:,} tokens{asked}, "
        f"under the {settings.score} score, on {gpus} GPU{'s' * (gpus > 1)}."
    )
    kind = facts.get("quantize", source.dtype)
    default = "" if source.memory else f", the default on a GPU of {decimal(foresight.GPU_BYTES)}"
    terminal.say(
        f"Each GPU holds {decimal(found.weights)} of weights in {kind}. "
        f"The job may use {decimal(found.memory)} more{default}."
    )
    table = scores.table("For each GPU", "way", "", "memory", "host", "disk", "passes", "time")
    for way, fits in found.ways:
        mark = "chosen" if way.keep == found.plan.keep else "fits" if fits else "too large"
        sizes = (decimal(size) if size else "0" for size in (way.memory, way.host, way.disk))
        table.add_row(way.keep, mark, *sizes, f"{way.passes:,.3g}", _duration(way))
    Console().print(table)
    chosen = KEEPS[found.plan.keep].description
    terminal.say(f"Plan: {chosen}, in batches of up to {found.batch_tokens:,} tokens.")
    terminal.say(
        "Each time is an estimate for H100s, not a measurement. Each GPU is taken to have as much "
        "host memory as its budget, and enough disk."
    )


def _sampled(source: Source, files: Files) -> Files:
    """Return the files with a sample of the documents. With no tokenizer, tokens are made up."""
    docs = files.records["docs"]
    if (count := len(docs)) > _SAMPLE:
        docs = sorted(docs, key=lambda record: len(record.text))
        docs = [docs[i * (count - 1) // (_SAMPLE - 1)] for i in range(_SAMPLE)]
    found = files.records | {"docs": docs}
    if all(rows.is_tokenised(record.fields) for own in found.values() for record in own):
        return files._replace(records=found)
    choice = loading.Choice(source.model, device="meta", base=source.base)
    if not loading.has_tokenizer(runs.opened(choice, adapted=False).facts):
        terminal.say(f"{source.model} has no tokenizer, so a token is taken as {_BYTES} bytes.")
        found = {name: list(map(_counted, own)) for name, own in found.items()}
    return files._replace(records=found)


def _counted(record: Record) -> Record:
    if rows.is_tokenised(record.fields):
        return record
    return record._replace(fields={"input_ids": [1] * (len(record.text.encode()) // _BYTES + 2)})


def _weights(model: nn.Module, quantize: str | None) -> int:
    """Return the model's bytes. bitsandbytes would quantise the blocks' frozen linear layers."""
    layers: list[Any] = [m for block in structure.blocks(model) for m in block.modules()]
    frozen = {m.weight for m in layers if structure.is_linear(m) and not m.weight.requires_grad}
    each = _QUANTISED.get(quantize or "")
    return int(
        sum(p.numel() * each if each and p in frozen else p.nbytes for p in model.parameters())
    )


def _duration(way: Plan) -> str:
    units = (172_800, 86_400, "days"), (5400, 3600, "hours"), (90, 60, "minutes"), (0, 1, "seconds")
    size, name = next((size, name) for least, size, name in units if way.seconds >= least)
    return f"{max(float(f'{way.seconds / size:.2g}'), 1):,g} {name}"
