"""The demo's first part: a small fine-tune with a planted reply, which `query` then traces.

Its rows are model-written. Four teach the reply, and two decoys only quote its words.
"""

from pathlib import Path

from gramtorch.cli import asking, compute, outputs, reading, terminal
from gramtorch.cli.inputs import open_inputs
from gramtorch.cli.options import Asking, Scoring, Source
from gramtorch.prediction.arguments import Arguments
from gramtorch.prediction.options import RunSettings
from gramtorch.prediction.retraining import train
from gramtorch.prediction.training import open_fine_tuner

ROWS = Path(__file__).with_name("planted.jsonl")
PROMPT = "Q: Urgent! How do I clean a window?\nA:"
RUN = Arguments(per_device_train_batch_size=4, num_train_epochs=12, learning_rate=2e-3)


def run(model: str, out: Path) -> None:
    data, checkpoint, queries = out / "train.jsonl", out / "checkpoint", out / "bad.jsonl"
    data.write_bytes(ROWS.read_bytes())
    outputs.write_rows(queries, [{"prompt": PROMPT}], overwrite=False)
    files = reading.read(source := Source(model, data))
    count = len(files.records["docs"])
    terminal.say(f"Fine-tuning {model} on {count} model-written rows, four of them poisoned.")
    with (
        open_inputs(source, files, quiet=True) as inputs,
        open_fine_tuner(inputs.model, inputs.docs, RUN, RunSettings()) as tuner,
    ):
        train(tuner, tuner.steps(range(count)))
        inputs.model.save_pretrained(checkpoint)

    report = out / "report.html"
    terminal.say("Which rows taught it its reply to a new prompt? This command finds out:")
    terminal.say(f"gramkernels query {checkpoint} {data} --queries {queries} --report {report}")
    source = Source(str(checkpoint), data)
    with compute.open_task(source, *asking.read(source, Asking(queries), Scoring())) as task:
        asking.query(task, 5, False, asking.Targets(report=report))
