"""Arguments and options that several commands have."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from gramtorch.cli import terminal

MODEL_HELP = "A checkpoint, a run's folder, or a model or PEFT adapter by its folder or hub name."
DOCS_HELP = (
    "JSON Lines, JSON, CSV, Parquet, text, an index, or a data set: a folder or NAME:CONFIG@SPLIT."
)

QueryLossOn = Annotated[
    Literal["assistant", "last", "all"] | None,
    Option(
        help="Which tokens of the queries to score.",
        show_default="as --loss-on if that is given, or assistant",
    ),
]


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Spread each parameter that is a dataclass into its fields, and report bad input plainly."""
    own = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)
    }
    spread = [
        part.replace(kind=part.KEYWORD_ONLY)
        for name, whole in own.items()
        for part in (
            inspect.signature(groups[name]).parameters.values() if name in groups else [whole]
        )
    ]

    @functools.wraps(function)
    def run(**values: Any) -> None:
        made = {
            name: kind(**{field.name: values.pop(field.name) for field in fields(kind)})
            for name, kind in groups.items()
        }
        with terminal.plain_errors():
            function(**values, **made)

    vars(run)["__signature__"] = inspect.Signature(spread)
    run.__annotations__ = {part.name: part.annotation for part in spread}
    return run


def _changed(group: Any, *names: str) -> dict[str, Any]:
    """Return the options that are not at their defaults, which leaves an index its own."""
    values = {name: getattr(group, name) for name in names}
    return {name: value for name, value in values.items() if value != getattr(type(group), name)}


@dataclass(frozen=True)
class Source:
    """A model and its documents, and how they are loaded."""

    model: Annotated[str, Argument(help=MODEL_HELP)]
    docs: Annotated[Path, Argument(help=DOCS_HELP)]
    base: Annotated[
        str | None, Option(help="An adapter's base model.", show_default="the one that it names")
    ] = None
    columns: Annotated[
        str | None,
        Option(help="Where fields are: prompt=question,completion=answer. FIELD= leaves one out."),
    ] = None
    loss_on: Annotated[
        Literal["assistant", "last", "all"] | None,
        Option(
            help="Score completions and the assistant's turns, the last one, or all tokens.",
            show_default="the run's, or assistant",
        ),
    ] = None
    max_length: Annotated[
        int | None,
        Option(
            min=0, help="Cut documents to so many tokens, or 0 for none.", show_default="the run's"
        ),
    ] = None
    loss_type: Annotated[
        str | None,
        Option(help="nll, or a loss of DPO such as sigmoid or ipo.", show_default="the run's"),
    ] = None
    no_eos: Annotated[
        bool, Option("--no-eos", help="Add no end token to texts and completions.")
    ] = False
    reduction: Annotated[
        Literal["mean", "sum"], Option(help="Take the mean or the sum over tokens.")
    ] = "mean"
    beta: Annotated[
        float | None, Option(help="The β of DPO's loss on pairs.", show_default="the run's, or 0.1")
    ] = None
    truncate: Annotated[
        bool, Option("--truncate", help="Cut documents to the model's context.")
    ] = False
    full: Annotated[
        bool, Option("--full", help="Take all the weights of a model with no adapter.")
    ] = False
    rank: Annotated[
        int | None, Option(min=1, max=8192, help="The rank of a fresh adapter.", show_default="16")
    ] = None
    seed: Annotated[
        int, Option(min=-(2**63), max=2**63 - 1, help="The seed of all that is random.")
    ] = 0
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], Option(help="The type of the base model.")
    ] = "float32"
    precision: Annotated[
        Literal["float32"] | None,
        Option(help="Compute in float32, while 16-bit weights stay 16-bit."),
    ] = None
    quantize: Annotated[
        Literal["nf4", "nf4-double", "fp4", "int8"] | None,
        Option(help="Quantise the base model with bitsandbytes, as QLoRA does."),
    ] = None
    device: Annotated[str | None, Option(show_default="a GPU if there is one")] = None
    device_map: Annotated[
        Literal["auto", "balanced", "balanced_low_0", "sequential"] | None,
        Option(help="Split the model over the devices."),
    ] = None
    memory: Annotated[
        str | None, Option(help="A budget such as 4GiB.", show_default="70% of what is free")
    ] = None

    def options(self) -> Any:
        """Return the `PassOptions`."""
        return _changed(self, "reduction", "beta", "truncate", "precision", "memory")


@dataclass(frozen=True)
class Scoring:
    """What becomes of the gradients."""

    score: Annotated[
        Literal["trace", "step"] | None,
        Option(
            help="trace finds the documents that taught an output. step gives the effect of a "
            "training step.",
            show_default="trace for query, index and select with no --precond or --checkpoints",
        ),
    ] = None
    precond: Annotated[
        str | None,
        Option(
            help="identity, adam, muon, riemannion, ekfac, a saved preconditioner, "
            "or a Trainer checkpoint's folder.",
            show_default="identity, or that of the index or of each checkpoint",
        ),
    ] = None
    cosine: Annotated[bool, Option("--cosine", help="Normalise by the norms.")] = False
    storage: Annotated[
        Literal["bfloat16"] | None, Option(help="Round the gradients that wait in shards.")
    ] = None
    project: Annotated[
        int | None, Option(min=1, max=1 << 30, help="Dimensions of a random projection.")
    ] = None
    timeout: Annotated[float, Option(min=1, max=1e7, help="Seconds to wait for another rank.")] = (
        600
    )

    def options(self, source: Source, *, tracing: bool = False, **more: Any) -> Any:
        """Return the options of a job, with those of `more` that are set.

        With `tracing`, the score is "trace" unless an option needs the other.
        """
        own = _changed(self, "score", "precond", "cosine", "storage", "project", "timeout")
        if tracing and not (self.score or self.precond or more.get("checkpoints")):
            own["score"] = "trace"
        if any("=" in name and not Path(name).exists() for name in more.get("checkpoints") or ()):
            more["checkpoints"] = dict(map(_with_rate, more["checkpoints"]))
        own |= {"seed": source.seed} if self.project else {}
        return source.options() | own | {name: value for name, value in more.items() if value}


def _with_rate(text: str) -> tuple[str, float]:
    folder, _, rate = text.rpartition("=")
    try:
        return folder, float(rate)
    except ValueError:
        raise ValueError(
            f"--checkpoints: expected FOLDER=RATE for each or for none, got {text}"
        ) from None


@dataclass(frozen=True)
class Training:
    """The run to predict."""

    args: Annotated[
        Path | None,
        Option(
            help="The run's settings: a checkpoint, a training_args.bin, or a recipe.",
            exists=True,
            show_default="those that MODEL records",
        ),
    ] = None
    fresh: Annotated[
        bool, Option("--fresh", help="Start from MODEL's adapter as it was before its training.")
    ] = False
    optimizer: Annotated[
        Literal["sgd", "adam", "muon", "riemannion"] | None,
        Option(help="The optimizer of a full-batch run.", show_default="adam"),
    ] = None
    lr: Annotated[
        float | None, Option("--lr", min=0, help="Its learning rate.", show_default="1e-4")
    ] = None
    steps: Annotated[
        int | None, Option(min=1, max=10_000_000, help="Its steps.", show_default="16")
    ] = None
    budget: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            help="The share of retraining's steps to spend.",
            show_default="1/8, or 1/3 with --args",
        ),
    ] = None

    def plain(self) -> dict[str, Any]:
        """Return the settings of a full-batch run that were given."""
        return _changed(self, "optimizer", "lr", "steps")


@dataclass(frozen=True)
class Asking:
    """The queries, and how they are read."""

    queries: Annotated[
        Path,
        Option(
            help="The outputs to explain, in a file like DOCS. A prompt alone gets a reply. "
            "`query` takes - for one a line of the standard input."
        ),
    ]
    query_loss_on: QueryLossOn = None
    max_new_tokens: Annotated[
        int, Option(min=1, max=1 << 20, help="The longest reply that a prompt alone gets.")
    ] = 64


Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output file.")]
Checkpoints = Annotated[
    list[str] | None,
    Option(help="Sum over a run's folder or a checkpoint, or FOLDER=RATE. It may be repeated."),
]
Store = Annotated[Path | None, Option(help="A folder that makes the job resumable.")]
Subset = Annotated[str | None, Option(help="The documents to train on, from 0: 0,3,5 or 10-19.")]
Ids = Annotated[str | None, Option(help="Or their ids, with commas between.")]
Top = Annotated[int, Option(min=1, help="How many gainers and losers to list.")]
Table = Annotated[Path | None, Option("--out", help="Save every document's result (JSON or CSV).")]
GramFile = Annotated[Path, Argument(help="A Gram file.", exists=True, dir_okay=False)]
Texts = Annotated[Path | None, Option(help="The documents, to show their text.")]
