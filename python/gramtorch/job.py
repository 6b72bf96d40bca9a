"""The main job: documents in, their preconditioned Gram out."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from gramtorch.documents import Docs, Document
from gramtorch.gradients import Block, Gradients, Products
from gramtorch.passes.engine import Engine, Progress, open_engine
from gramtorch.passes.losses import LossFn
from gramtorch.preconditioners import Precond, fit, resolve
from gramtorch.preconditioners.frozen import Preconditioner


def _layer_of(block: Block) -> str:
    numbered = re.match(r"(.*?\.)??\d+(?=\.)", block.name)
    return numbered.group() if numbered else _module_of(block)


def _module_of(block: Block) -> str:
    """The module that owns the parameter, or that its adapter is attached to."""
    return re.split(r"\.(?:lora_\w+|base_layer|modules_to_save)\.|(?:^|\.)[^.]+$", block.name)[0]


_KEYS: dict[str | None, Callable[[Block], str]] = {
    None: lambda block: "",
    "module": _module_of,
    "layer": _layer_of,
}


@overload
def gram(
    model: nn.Module, docs: Docs, queries: Docs | None = None, *, by: None = None, **options: Any
) -> Tensor: ...
@overload
def gram(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None = None,
    *,
    by: Literal["module", "layer"],
    **options: Any,
) -> dict[str, Tensor]: ...
def gram(  # type: ignore[misc]
    model: nn.Module,
    docs: Docs,
    queries: Docs | None = None,
    *,
    precond: Precond = "identity",
    reduction: str = "mean",
    loss_fn: LossFn | None = None,
    memory: int | str | None = None,
    by: str | None = None,
    cosine: bool = False,
    truncate: bool = False,
    progress: Progress | None = None,
) -> Tensor | dict[str, Tensor]:
    """G[i, j] = ⟨g_i, P g_j⟩ over every trainable parameter, with the model in eval mode.

    A positive entry means that a step on one document lowers the loss of the other.

    Args:
        model: a causal language model, or any module with `loss_fn`. It comes back unchanged.
        docs: N mappings with `input_ids` and, optionally, `labels` and `attention_mask`.
        queries: Q more such mappings, for the columns.
        precond: "identity", "adam", "muon", "riemannion" or "ekfac" (estimated from `docs`), a
            `Preconditioner` or its file, a live optimizer, or a Trainer checkpoint's folder.
        reduction: "mean" or "sum" of the next-token cross-entropy over the labelled positions.
        loss_fn: `loss_fn(model, batch)` gives one loss a document from a dict of padded tensors.
        memory: bytes beyond the model, or a size like "4GiB". The default is 70% of what is free.
            Gradients that do not fit are computed again when they are needed.
        by: "module" or "layer", for a dict of Grams that add up to the whole.
        cosine: divide each entry by the two documents' whole norms under P.
        truncate: cut documents to the model's context instead of refusing them.
        progress: called with the number of documents in each finished batch.

    Returns:
        (N, N), or (N, Q) with `queries`, on the model's device.
    """
    if by not in _KEYS:
        raise ValueError(f"by: expected 'module', 'layer' or None, got {by!r}")
    source = resolve(model, precond)
    options: Any = {"reduction": reduction, "loss_fn": loss_fn, "truncate": truncate}
    with open_engine(model, docs, queries, memory=memory, progress=progress, **options) as engine:
        table = _Table(engine, _KEYS[by], cosine)
        held = None
        # Gradients that an estimate needs are kept for the Gram if they fit.
        keep = isinstance(source, str) or engine.queries is None
        if keep and engine.budget.holds(engine.docs + (engine.queries or [])):
            held = engine.gather(engine.docs)
        table.fill(fit(engine, source, held) if isinstance(source, str) else source, held)
    return table.parts if by else table.parts[""]


def fit_preconditioner(
    model: nn.Module,
    docs: Docs | None,
    kind: Precond,
    *,
    reduction: str = "mean",
    loss_fn: LossFn | None = None,
    memory: int | str | None = None,
    truncate: bool = False,
    progress: Progress | None = None,
) -> Preconditioner:
    """Freeze a preconditioner for reuse. `kind` is any `precond` of `gram`, as are the options.

    `docs` may be None for a kind that is not estimated from documents.
    """
    source = resolve(model, kind)
    if not isinstance(source, str):
        return source
    if docs is None:
        raise ValueError(f"docs: expected documents to estimate {source!r} from, got None")
    options: Any = {"reduction": reduction, "loss_fn": loss_fn, "truncate": truncate}
    with open_engine(model, docs, memory=memory, progress=progress, **options) as engine:
        return fit(engine, source)


class _Table:
    """Fills the result: one group of columns stays in memory while the rows stream past it."""

    def __init__(self, engine: Engine, key: Callable[[Block], str], cosine: bool) -> None:
        self._engine, self._key, self._cosine = engine, key, cosine
        schema, shape = engine.schema, (len(engine.docs), len(engine.queries or engine.docs))
        names = dict.fromkeys(map(key, schema))
        # One more than the parts, twice over: a block is formed before it is put in place.
        engine.budget.reserve((2 * len(names) + 1) * shape[0] * shape[1] * schema.dtype.itemsize)
        self.parts = {name: schema.like.new_empty(shape, dtype=schema.dtype) for name in names}

    def fill(self, precond: Preconditioner, held: Gradients | None) -> None:
        """`held` has the gradients of all the documents, if they are in memory already."""
        engine, square = self._engine, self._engine.queries is None
        with torch.no_grad():
            self._roots = precond.bind(engine.schema)
        self._products = Products(engine.schema, self._roots.diagonals, self._key)
        if held is not None:
            rows = self._prepare(held)
            cols = None if engine.queries is None else self._prepare(engine.gather(engine.queries))
            self._put(rows, cols)
            return
        done = 0
        for group in engine.budget.groups(engine.queries or engine.docs):
            cols, done = self._prepare(engine.gather(group)), done + len(group)
            if square:
                self._put(cols, None)
            self._put_all(engine.stream(engine.docs[done if square else 0 :]), cols)
            del cols

    def _put_all(self, batches: Iterable[Gradients], cols: "_Prepared") -> None:
        for batch in batches:
            self._put(self._prepare(batch), cols)

    def _prepare(self, gradients: Gradients) -> "_Prepared":
        self._roots.transform(gradients)
        if not self._cosine:
            return gradients, None
        norms = self._products.squared_norms(gradients).sqrt()
        _check_range(norms[:, None], gradients.docs)
        return gradients, torch.where(norms > 0, 1 / norms, 0)

    def _put(self, rows: "_Prepared", cols: "_Prepared | None") -> None:
        (first, row_scale), (second, col_scale) = rows, cols or rows
        i, j = (torch.tensor([doc.index for doc in side.docs]) for side in (first, second))
        for name, block in self._products(first, cols and second).items():
            _check_range(block, first.docs)
            if row_scale is not None and col_scale is not None:
                block *= row_scale[:, None] * col_scale
            self.parts[name][i[:, None], j] = block
            if cols is not None and self._engine.queries is None:
                self.parts[name][j[:, None], i] = block.T


# Gradients with the preconditioner's matrix factors applied, and 1 / norm for cosines.
_Prepared = tuple[Gradients, Tensor | None]


def _check_range(block: Tensor, docs: Sequence[Document]) -> None:
    bad = (~block.isfinite()).sum(1)
    if bad.any():
        raise docs[int(bad.argmax())].error(
            f"expected finite products of its gradient, got an overflow of {block.dtype}"
        )
