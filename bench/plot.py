"""Draws the README's plot from the saved results in bench/results: python -m bench.plot"""

import json
from pathlib import Path

from matplotlib.figure import Figure

from bench.measure import RESULTS


def main() -> None:
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    op, job = figure.subplots(1, 2)
    shapes = json.loads((RESULTS / "ops.json").read_text())["lora_gram, typical"]
    ours = [ways.pop("gramkernels") for ways in shapes.values()]
    ratios = [min(ways.values()) / own for ways, own in zip(shapes.values(), ours, strict=True)]
    op.bar_label(op.barh(list(shapes), ratios), fmt=" %.1f×")
    op.set(title="lora_gram, ragged documents", xlabel="times as fast as the best plain torch")

    ways = json.loads((RESULTS / "job.json").read_text())["SmolLM2-135M, 32 documents: gramtorch"]
    names = ["gramtorch", "opacus", "dattri_llm", "bergson", "loop"]
    colours = ["C0" if name == "gramtorch" else "0.7" for name in names]
    job.bar_label(job.barh(names, [ways[n]["seconds"] for n in names], color=colours), fmt=" %.1f")
    job.set(title="SmolLM2-135M, 32 documents", xlabel="seconds, first call")
    for axes in op, job:
        axes.invert_yaxis()
        axes.margins(x=0.18)
    figure.savefig(Path(__file__).parents[1] / "docs/studies/performance.png", dpi=110)


if __name__ == "__main__":
    main()
