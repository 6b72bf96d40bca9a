"""The cross-entropy or the margin loss of each labelled token, which most losses are made of."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gramkernels.layers import margin
from gramkernels.memory import to_device
from gramtorch.data.batches import Batch, padding_mask
from gramtorch.data.fields import IGNORED
from gramtorch.passes.calling import Caller, logits_of
from gramtorch.shortcuts.interface import Setup


def targets_of(caller: Caller, batch: Batch) -> list[Tensor]:
    """Return the label that each position of each document predicts."""
    if caller.interface.head in ("tokens", "seq2seq"):
        return [fields["labels"] for fields in batch.fields]
    return batch.next_labels()


def counts_of(targets: list[Tensor]) -> list[int]:
    return [int((own != IGNORED).sum()) for own in targets]


def token_losses(caller: Caller, setup: Setup, margins: bool) -> Tensor:
    """Run the model, and return the losses of the labelled tokens in order."""

    def logits() -> Tensor:
        return logits_of(caller(setup.batch, setup.arguments, labelled=False))

    if setup.head is None:
        return from_logits(caller, setup.batch, logits(), margins)
    hidden, losses = setup.head(logits)
    return losses(*_labelled_rows(caller, setup.batch, hidden), margins)


def from_logits(caller: Caller, batch: Batch, logits: Tensor, margins: bool = False) -> Tensor:
    if logits.ndim != 3:
        raise ValueError(
            f"model: expected logits (batch, tokens, vocabulary), got {tuple(logits.shape)}. "
            "Pass loss_fn for any other task."
        )
    rows, targets = _labelled_rows(caller, batch, logits)
    return of_logits(rows.to(torch.promote_types(rows.dtype, torch.float32)), targets, margins)


def of_logits(rows: Tensor, targets: Tensor, margins: bool) -> Tensor:
    if margins:
        return margin(rows, targets)
    return functional.cross_entropy(rows, targets, reduction="none")


def sum_runs(values: Tensor, counts: list[int]) -> Tensor:
    """Return the sums of consecutive runs of so many values, each added in a fixed order."""
    filled = padding_mask(counts)
    places = to_device(filled.flatten().nonzero()[:, 0], values.device)
    return values.new_zeros(filled.numel()).index_copy(0, places, values).view(filled.shape).sum(1)


def _labelled_rows(caller: Caller, batch: Batch, signal: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows of a (rows, tokens, width) signal that have a target, and those targets."""
    lists = targets_of(caller, batch)
    padded = (
        torch.cat(lists)[None] if batch.packed else nn.utils.rnn.pad_sequence(lists, True, IGNORED)
    )
    if signal.shape[1] > padded.shape[1]:  # Prompt tuning puts its own tokens in front.
        padded = functional.pad(padded, (signal.shape[1] - padded.shape[1], 0), value=IGNORED)
    targets = padded.flatten()
    places = (targets != IGNORED).nonzero()[:, 0]
    rows = signal.flatten(0, 1).index_select(0, to_device(places, signal.device))
    return rows, to_device(targets[places], signal.device)
