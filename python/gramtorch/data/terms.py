"""Reads what a document says about its own loss: its weight and, for a pair, the form of DPO."""

import math
import re
from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from typing import Any, NamedTuple

#: Each of these multiplies a document's loss.
WEIGHTS = (WEIGHT := "loss_weight"), "sample_weight", "weight", "advantage", "advantages"
PAIR_LOSSES = (
    "sigmoid",
    "hinge",
    "ipo",
    "sigmoid_norm",
    "nca_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
)
_BAD_NUMBER = re.compile(r"(?i)\s*[-+]?([\d.,]+|nan|inf)\s*")


class Terms(NamedTuple):
    """What a document says about its own loss."""

    weight: float = 1.0
    beta: float | None = None
    loss_type: str = "sigmoid"


def terms_of(doc: Mapping[str, Any], inputs: AbstractSet[str], *, pair: bool) -> Terms:
    """Return a document's terms. A field among the model's `inputs` is never a weight."""
    weight = weight_of({key: doc[key] for key in doc.keys() - inputs})
    terms = Terms(1.0 if weight is None else weight)
    if pair:
        beta, kind = _number(doc.get("beta", 1)), doc.get("loss_type", terms.loss_type)
        if beta is None or beta <= 0 or kind not in PAIR_LOSSES:
            raise ValueError(
                f"expected a positive beta and a loss_type among {PAIR_LOSSES}, got "
                f"{doc.get('beta')!r:.20} and {kind!r:.40}"
            )
        terms = Terms(terms.weight, beta if "beta" in doc else None, kind)
    return terms


def is_weight(key: str, value: Any) -> bool:
    """Return False for a plain "weight" that is not meant as a number, such as "3 kg"."""
    return key != "weight" or _number(value) is not None or bool(_BAD_NUMBER.fullmatch(str(value)))


def weight_of(row: Mapping[str, Any]) -> float | None:
    """Return the product of a row's weight and its advantage, or None if it has neither."""
    factors = {key: _number(row[key]) for key in WEIGHTS if key in row and is_weight(key, row[key])}
    for key, factor in factors.items():
        if factor is None:
            raise ValueError(f"expected {key!r} to be one finite number, got {row[key]!r:.60}")
    return math.prod(own or 0.0 for own in factors.values()) if factors else None


def _number(value: Any) -> float | None:
    """A table's cell holds its number as text."""
    try:
        return found if math.isfinite(found := float(value)) else None
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
