"""No token from a causal document's last label on is an input to any prediction."""

from contextlib import ExitStack
from typing import Self

from gramtorch.data.batches import Batch
from gramtorch.data.fields import IGNORED, Fields
from gramtorch.models import structure
from gramtorch.shortcuts.interface import Scope, Setup, Shortcut


def rows_are_free(scope: Scope) -> bool:
    """Return whether a token's activations depend only on its own text's earlier tokens.

    Some rotary frequencies depend on a row's length, which no probe shows.
    """
    kinds = {setting.get("rope_type") for setting in structure.rope_settings(scope.model)}
    causal = scope.fast and scope.packed and scope.task == "causal"
    return causal and not kinds & {"dynamic", "longrope"}


class Trimming(Shortcut):
    name, skips_rows = "trimming", True

    @classmethod
    def applying(cls, scope: Scope) -> Self | None:
        return cls() if rows_are_free(scope) else None

    def install(self, setup: Setup, stack: ExitStack) -> Setup:
        fields = list(map(_trimmed, setup.batch.fields))
        return setup._replace(batch=Batch(setup.batch.docs, packed=True, fields=fields))


def _trimmed(fields: Fields) -> Fields:
    """Return a document's fields up to its last label, whose token is a target and no input."""
    last = int((fields["labels"] != IGNORED).nonzero()[-1])
    return {key: value[: last + (key == "labels")] for key, value in fields.items()}
