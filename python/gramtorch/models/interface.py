"""Which inputs a model takes, and which kind of loss it computes from them."""

import inspect
from typing import Any, NamedTuple

from torch import nn

from gramtorch.compat import peft
from gramtorch.compat.transformers import has_users_loss
from gramtorch.models import structure

_HEADS = {
    "ForMaskedLM": "tokens",
    "ForTokenClassification": "tokens",
    "ForSequenceClassification": "sequence",
    "ForImageClassification": "sequence",
    "ForAudioClassification": "sequence",
}


class Interface(NamedTuple):
    """What a model's class says about its loss. The self-check tests it against the real one.

    Attributes:
        head: "causal" predicts each next token, "tokens" labels each token, "seq2seq" predicts a
            target text, and "sequence" labels a whole document. "other" is any other transformers
            model, and "module" any other torch module.
        inputs: the arguments that its `forward` names, or may hand on to a model within it.
        takes_any: whether its `forward` has `**kwargs`.
        stock: whether its forward pass and its loss are transformers' own code.
        classes: the number of classes of a classifier.
        has_reference: whether it has a model before training within it, by way of an adapter.
        counts_from_zero: whether its positions are known to start at 0. RoBERTa's do not.
    """

    head: str
    inputs: frozenset[str] = frozenset()
    takes_any: bool = False
    stock: bool = True
    classes: int | None = None
    has_reference: bool = False
    counts_from_zero: bool = True

    @property
    def labels_tokens(self) -> bool:
        """Whether the loss is a mean over labelled tokens."""
        return self.head in ("causal", "tokens", "seq2seq")


def interface_of(model: nn.Module) -> Interface:
    inner, transformer = peft.without_wrapper(model), structure.transformer_of(model)
    is_transformers = transformer is not None and hasattr(model, "config")
    owners = [inner, transformer] if is_transformers else [inner]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in _parameters(owners))
    if takes_any and is_transformers:
        owners.extend(structure.transformers_in(transformer))
    named = {
        p.name for p in _parameters(owners) if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }
    found = Interface(
        "module",
        frozenset(named - {"self"}),
        takes_any=takes_any,
        stock=False,
        has_reference=inner is not model,
    )
    if not is_transformers:
        return found
    home = inspect.unwrap(type(inner).forward).__module__
    head = head_of(transformer)
    classifies = head in ("tokens", "sequence") and transformer.get_output_embeddings() is None
    tables = (own for name, own in transformer.named_modules() if "position" in name)
    offset = any(getattr(table, "padding_idx", None) is not None for table in tables)
    return found._replace(
        head=head,
        stock=home.startswith("transformers.") and not has_users_loss(transformer),
        classes=transformer.config.num_labels if classifies else None,
        counts_from_zero=head == "causal" and not offset,
    )


def _parameters(modules: list[Any]) -> list[inspect.Parameter]:
    return [p for own in modules for p in inspect.signature(type(own).forward).parameters.values()]


def head_of(transformer: Any) -> str:
    for kind in type(transformer).__mro__:
        for suffix, head in _HEADS.items():
            if kind.__name__.endswith(suffix):
                return head
    if not transformer.can_generate():
        return "other"
    return "seq2seq" if transformer.config.is_encoder_decoder else "causal"
