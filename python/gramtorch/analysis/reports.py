"""Self-contained HTML pages with no scripts, in which users' text is only ever text."""

import base64
import html
import io
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch
from torch import Tensor

from gramkernels.checks import check_finite, check_float, require_tensors
from gramtorch.analysis.text import spelt, visible
from gramtorch.analysis.turns import Turn
from gramtorch.files.drafts import drafted

_LARGEST_SIDE = 8192  # Clustering holds the distances of all pairs.
_LABELLED_SIDE, _PIXELS = 64, 2048


@dataclass(frozen=True)
class Report:
    """A page of HTML. A notebook shows it, and `save` writes it to a file that needs no other."""

    html: str = field(repr=False)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the page. An existing file is an error, unless `overwrite` is set."""
        if Path(path).exists() and not overwrite:
            raise FileExistsError(f"{path} exists. Choose another name, or pass overwrite=True.")
        with drafted(path, overwrite=overwrite) as draft:
            draft.write_text(self.html, "utf-8")

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 640px; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


class Entry(NamedTuple):
    name: str
    score: float
    turns: list[Turn]


class Query(NamedTuple):
    name: str
    turns: list[Turn]  # A scored token has the value 1.
    remark: str
    doubtful: bool


class Section(NamedTuple):
    queries: list[Query]
    helping: list[Entry]
    hurting: list[Entry]
    warning: str

    @property
    def scale(self) -> float:
        """The largest part of a score that any of its tokens has."""
        turns = [turn for entry in self.helping + self.hurting for turn in entry.turns]
        return max((abs(value) for turn in turns for _, value in turn.tokens), default=0) or 1


class HeatMap(NamedTuple):
    """A small map has `cells`, with a value and a colour each. A large one is a `picture`."""

    rows: list[str]
    cols: list[str]
    unit: str
    limit: float
    cells: list[list[tuple[float, str]]] | None
    picture: str | None


def heat_map(
    gram: Tensor, names: Sequence[str] | None = None, queries: Sequence[str] | None = None
) -> Report:
    """Return a heat map of a Gram, with similar documents next to each other.

    Args:
        gram: (N, N) or (N, Q), with up to 8,192 on a side. A symmetric one is shown as cosines.
        names: a label for each row.
        queries: a label for each column, if those are not the documents.
    """
    require_tensors(gram=gram)
    check_float("gram", gram, ("N", "Q"))
    if not 0 < min(gram.shape) <= max(gram.shape) <= _LARGEST_SIDE:
        raise ValueError(
            f"gram: expected 1 to {_LARGEST_SIDE:,} on a side, got {tuple(gram.shape)}"
        )
    check_finite("gram", gram)
    for option, labels, count in ("names", names, len(gram)), ("queries", queries, gram.shape[1]):
        if labels is not None and len(labels) != count:
            raise ValueError(f"{option}: expected {count} labels, got {len(labels)}")
    return page([], clustered(gram, names, queries))


def clustered(gram: Tensor, names: Sequence[str] | None, queries: Sequence[str] | None) -> HeatMap:
    """Order the rows and the columns by average-linkage clustering, and colour the entries."""
    import matplotlib.image  # It takes long, and `query` needs it only for a report.

    values = gram.detach().cpu().double()
    square = queries is None and len(values) == values.shape[1]
    square = square and bool((values - values.T).norm() <= 1e-3 * values.norm())
    square = square and bool(values.diagonal().min() >= 0)
    if square:
        norms = values.diagonal().sqrt()
        values = (values / norms / norms[:, None]).nan_to_num(0, 0, 0)
        rows = cols = _order(values)
        values.fill_diagonal_(0)
    else:
        units = (torch.nn.functional.normalize(side, eps=1e-300) for side in (values, values.T))
        rows, cols = (_order(unit @ unit.T) for unit in units)
    values = values[rows][:, cols]
    limit = float(values.abs().max()) or 1.0
    labels = [
        [f"{i if own is None else own[i]}"[:200] for i in order]
        for own, order in ((names, rows), (names if square else queries, cols))
    ]
    unit, colours = "cosine" if square else "score", matplotlib.colormaps["RdBu_r"]
    if max(values.shape) <= _LABELLED_SIDE:
        cells = [
            [(own, matplotlib.colors.to_hex(colours(0.5 + own / limit / 2))) for own in row]
            for row in values.tolist()
        ]
        return HeatMap(labels[0], labels[1], unit, limit, cells, None)
    size = min(len(values), _PIXELS), min(values.shape[1], _PIXELS)
    pixels, file = torch.nn.functional.adaptive_avg_pool2d(values[None], size)[0], io.BytesIO()
    matplotlib.image.imsave(
        file, pixels.numpy(), vmin=-limit, vmax=limit, cmap=colours, format="png"
    )
    return HeatMap(
        labels[0], labels[1], unit, limit, None, base64.b64encode(file.getvalue()).decode()
    )


def summary(turns: Sequence[Turn]) -> str:
    """Return a document's text on one line, without its system prompt."""
    return " ".join(turn.text for turn in turns if turn.role != "system")


def page(sections: Sequence[Section], heat: HeatMap, *, traced: bool = False) -> Report:
    """A system prompt that stands in several places is shown once, at the top."""
    texts: list[Any] = [own for s in sections for own in (*s.queries, *s.helping, *s.hurting)]
    prompts = Counter(turn.text for own in texts for turn in own.turns if turn.role == "system")
    shared = [text for text, count in prompts.most_common() if count > 1]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"line": visible, "text": _with_lines}
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    return Report(template.render(sections=sections, heat=heat, shared=shared, traced=traced))


def _with_lines(text: str) -> str:
    return "\n".join(map(spelt, text.split("\n")))


def _order(cosines: Tensor) -> list[int]:
    """Return the leaves of the average-linkage tree, which a chain of nearest neighbours builds."""
    distances = (1 - cosines).numpy()
    distances = np.maximum(distances, distances.T)
    np.fill_diagonal(distances, np.inf)
    leaves, chain = {i: [i] for i in range(len(distances))}, list[int]()
    while len(leaves) > 1:
        chain = chain or [next(iter(leaves))]
        row = distances[last := chain[-1]]
        if len(chain) == 1 or row[other := chain[-2]] > row.min():
            chain.append(int(row.argmin()))
            continue
        del chain[-2:]
        (last, other), both = sorted((last, other)), len(leaves[last]) + len(leaves[other])
        merged = (
            len(leaves[last]) * distances[last] + len(leaves[other]) * distances[other]
        ) / both
        distances[last] = distances[:, last] = merged
        distances[:, other] = np.inf
        leaves[last] += leaves.pop(other)
    return next(iter(leaves.values()))
