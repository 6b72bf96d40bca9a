"""Draws the README's plot from the tables in docs/performance.md: python -m bench.plot"""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def table(title: str) -> dict[str, dict[str, str]]:
    """The rows, by their first cell, of the table whose first header cell is `title`."""
    text = (DOCS / "performance.md").read_text("utf-8")
    lines = text[text.index(f"| {title} |") :].partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def main() -> None:
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    op, job = figure.subplots(1, 2)
    shapes = {name: row for name, row in table("Typical shapes").items() if name != "worst"}
    ratios = [float(row["× einsum"]) for row in shapes.values()]
    op.bar_label(op.barh(list(shapes), ratios), fmt=" %.1f×")
    op.set(title="lora_gram, ragged documents", xlabel="times as fast as einsum")

    ways = table("32 documents")
    names = ["gramtorch", "opacus", "dattri_llm", "loop", "bergson"]
    colours = ["C0" if name == "gramtorch" else "0.7" for name in names]
    job.bar_label(job.barh(names, [float(ways[n]["s"]) for n in names], color=colours), fmt=" %.1f")
    job.set(title="SmolLM2-135M, 32 documents", xlabel="seconds, first call")
    for axes in op, job:
        axes.invert_yaxis()
        axes.margins(x=0.18)
    figure.savefig(DOCS / "performance.png", dpi=110)


if __name__ == "__main__":
    main()
