"""Arguments and options that several commands have."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

MODEL_HELP = "A hub name or a folder: a PEFT adapter, or a model, which gets a fresh adapter."
DOCS_HELP = "JSON Lines, JSON, CSV, Parquet, text, or a data set: a folder or NAME:CONFIG@SPLIT."

Model = Annotated[str, Argument(help=MODEL_HELP)]
Docs = Annotated[Path, Argument(help=DOCS_HELP)]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output file.")]
Reduction = Annotated[Literal["mean", "sum"], Option(help="Take the mean or the sum over tokens.")]
Truncate = Annotated[bool, Option("--truncate", help="Cut documents to the model's context.")]
LossOn = Annotated[
    Literal["assistant", "last", "all"],
    Option(
        help="Score completions and each of the assistant's turns, the last one, or all tokens."
    ),
]
NoEos = Annotated[bool, Option("--no-eos", help="Add no end token to texts and completions.")]
Beta = Annotated[float | None, Option(help="The β of DPO's loss on pairs.", show_default="0.1")]
Full = Annotated[bool, Option("--full", help="Take all the weights of a model with no adapter.")]
Quantize = Annotated[
    Literal["nf4", "nf4-double", "fp4", "int8"] | None,
    Option(help="Quantise the base model with bitsandbytes, as QLoRA does."),
]
DeviceMap = Annotated[
    Literal["auto", "balanced", "balanced_low_0", "sequential"] | None,
    Option(help="Split the model over the devices."),
]
Rank = Annotated[int, Option(min=1, max=8192, help="The rank of a fresh adapter.")]
Seed = Annotated[
    int,
    Option(min=-(2**63), max=2**63 - 1, help="The seed of all that is random."),
]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"], Option(help="The type of the base model.")
]
Precision = Annotated[
    Literal["float32"] | None, Option(help="Compute in float32, while 16-bit weights stay 16-bit.")
]
Device = Annotated[str | None, Option(show_default="a GPU if there is one")]
Memory = Annotated[
    str | None, Option(help="A budget such as 4GiB.", show_default="70% of what is free")
]
Store = Annotated[Path | None, Option(help="A folder that makes the job resumable.")]
Subset = Annotated[str | None, Option(help="The documents to train on, from 0: 0,3,5 or 10-19.")]
Ids = Annotated[str | None, Option(help="Or their ids, with commas between.")]
Top = Annotated[int, Option(min=1, help="How many gainers and losers to list.")]
Table = Annotated[Path | None, Option("--out", help="Save every document's result (JSON or CSV).")]
Optimizer = Annotated[
    Literal["sgd", "adam", "muon", "riemannion"], Option(help="The run's optimizer.")
]
Rate = Annotated[float, Option("--lr", min=0, help="The run's learning rate.")]
Steps = Annotated[int, Option(min=1, max=10_000_000, help="Full-batch steps on the subset.")]
Budget = Annotated[
    float, Option(min=0, max=1, help="The share of those steps that a replay may take.")
]
