"""A fixed preconditioner: its form, its action on gradients, and its file."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gramkernels import Root, transform_gradients, transform_signals
from gramtorch.files import tensorfile
from gramtorch.passes.gradients import Block, Factors, Gradients, Schema

_FORMAT = tensorfile.Format("gramkernels.preconditioner", 1)


IDENTITY = Root()


def transform[Held: (Tensor, Factors)](root: Root, held: Held) -> Held:
    """Apply a root's map T to gradients (documents, rows, cols), or to their factors."""
    if isinstance(held, Factors):
        right, left = transform_signals(root, held.right, held.left)
        return Factors(left, right, held.bounds)
    return transform_gradients(root, held)


@dataclass(frozen=True, eq=False, repr=False)
class Preconditioner:
    """A preconditioner that no longer depends on documents or on an optimizer.

    Attributes:
        kind: what it was made from.
        roots: P for each trainable parameter, by name. With none at all, it is the identity.
        unstepped: the parameters that its optimizer had never stepped. P is undefined for them, so
            a document that gives one a gradient is an error.
    """

    kind: str
    roots: Mapping[str, Root]
    unstepped: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return f"Preconditioner({self.kind!r}, {len(self.roots)} parameters)"

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}/{part}": tensor
            for name, root in self.roots.items()
            for part, tensor in root._asdict().items()
            if tensor is not None
        }

    @classmethod
    def of(cls, kind: str, names: Iterable[str], tensors: Mapping[str, Tensor]) -> "Preconditioner":
        """Make a preconditioner from the result of `tensors`."""
        roots = {name: Root(*(tensors.get(f"{name}/{p}") for p in Root._fields)) for name in names}
        return cls(kind, roots)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, replacing any at `path` only once it is whole."""
        _FORMAT.write(path, self.tensors(), self.facts())

    def facts(self) -> dict[str, Any]:
        """Return what a file holds beside `tensors`."""
        facts = {"kind": self.kind, "parameters": list(self.roots)}
        return facts | ({"unstepped": sorted(self.unstepped)} if self.unstepped else {})

    @classmethod
    def restored(cls, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> "Preconditioner":
        """Make a preconditioner from the results of `tensors` and `facts`."""
        found = cls.of(facts["kind"], facts["parameters"], tensors)
        return replace(found, unstepped=frozenset(facts.get("unstepped", ())))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Preconditioner":
        """Read a file that `save` wrote."""
        tensors, facts = _FORMAT.read(path)
        if not facts:
            raise ValueError(f"{path}: expected a saved preconditioner, got other tensors")
        return cls.restored(tensors, facts)

    def check(self, params: Mapping[str, Tensor]) -> None:
        """Refuse a model with other trainable parameters than this was made for."""
        if self.roots and (odd := sorted(params.keys() ^ self.roots.keys())):
            where = "the model" if odd[0] in params else "the preconditioner"
            raise ValueError(
                f"precond: expected the same parameters, got {odd[0]!r} only in {where}"
            )
        for name, root in self.roots.items():
            try:
                root.check("precond", *Block(name, params[name], None).shape)
            except ValueError:
                raise ValueError(
                    f"precond: expected {name!r} to have shape {tuple(params[name].shape)}, "
                    "got one fitted for another shape"
                ) from None

    def bind(self, schema: Schema) -> "Bound":
        return Bound(self, schema)


class Bound:
    """A preconditioner on the device, and in the type, of one job's gradients."""

    def __init__(self, precond: Preconditioner, schema: Schema) -> None:
        roots = {block: precond.roots[block.name] for block in schema if precond.roots}
        self._unstepped = dict.fromkeys(b for b in schema if b.name in precond.unstepped)
        self._roots = {
            block: Root(*(p if p is None else p.to(schema.like.device, schema.dtype) for p in root))
            for block, root in roots.items()
        }
        #: These are left to the Gram kernels.
        self.diagonals = {b: r.diag for b, r in self._roots.items() if r.diag is not None}

    def of(self, block: Block) -> Root:
        return self._roots.get(block, IDENTITY)

    def check(self, block: Block, held: Tensor | Factors) -> None:
        """Refuse a gradient of a parameter that the optimizer has no state for."""
        if block in self._unstepped and all(
            t.any() for t in ([held] if isinstance(held, Tensor) else held[:2])
        ):
            raise ValueError(
                f"precond: expected state for {block.name}, which has a gradient here, but the "
                "optimizer has not stepped it"
            )

    def transform(self, gradients: Gradients) -> None:
        """Apply T in place."""
        for block in self._unstepped:
            self.check(block, gradients.held(block))
        for block, root in self._roots.items():
            if not root.has_matrices:
                continue
            if block in gradients.factored:
                gradients.factored[block] = transform(root, gradients.factored[block])
            elif block.columns is not None:
                for chunk in block.view(gradients.dense).split(block.chunk):
                    chunk.copy_(transform(root, chunk))

    def precondition[Held: (Tensor, Factors)](self, block: Block, gradient: Held) -> Held:
        """Return P g for gradients (documents, rows, cols), or for factors if P has no diagonal."""
        self.check(block, gradient)
        diag, left, right, without = root = self.of(block)
        gradient = transform(root, gradient)
        if diag is not None:
            assert isinstance(gradient, Tensor)
            gradient = gradient * diag
        back = Root(None, *(None if part is None else part.T for part in (left, right)))
        return transform(Root(without=without), transform(back, gradient))
