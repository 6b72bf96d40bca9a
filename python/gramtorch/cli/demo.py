"""The demo: a planted fine-tune is traced, and the main job runs on a bundled corpus.

The corpus is model-written: four topics of eight texts. All share one unlabelled heading.
Without it, a text's first token outweighs its topic.
"""

import time
from pathlib import Path

from gramtorch.cli import compute, outputs, planted, plots, reading, scores, terminal
from gramtorch.cli.options import Source
from gramtorch.files.gramfile import GramFile

CORPUS = Path(__file__).with_name("corpus.jsonl")
SUBSET = [0, 1, 2, 3]


def run(model: str, out: Path | None) -> None:
    out = outputs.new_folder(out, "gramkernels-demo")
    out.mkdir(parents=True, exist_ok=True)
    planted.run(model, out)
    print()

    # An end token that every text shares would outweigh the topics.
    source, file = Source(model, CORPUS, no_eos=True), out / "gram.safetensors"
    docs = (files := reading.read(source)).records["docs"]
    topics = [str(doc.id).partition("-")[0] for doc in docs]
    terminal.say(f"{len(docs)} model-written documents on {', '.join(dict.fromkeys(topics))}.")
    terminal.say(
        f"What would training {model} on {len(SUBSET)} about {topics[SUBSET[0]]} do to the rest?"
    )

    start = time.perf_counter()
    with compute.open_task(source, files, {"precond": "adam"}) as task:
        compute.save_gram(task, file)
    result = GramFile.load(file)
    seconds = time.perf_counter() - start
    kernels = {"cpu": "the C++ kernels", "triton": "the Triton kernels"}
    used = kernels.get(result.facts["backend"], "plain torch")
    terminal.say(f"Loaded the model and computed the Gram in {seconds:.1f} s, on {used}.")

    names = [f"{doc.id}: {doc.fields['completion']}" for doc in docs]
    scores.report(result.gram, SUBSET, names, 40.0, 6, out / "path.png")
    plots.heat_map(out / "gram.png", result.gram, topics)
    terminal.say(f"Saved a heat map to {out / 'gram.png'}")
