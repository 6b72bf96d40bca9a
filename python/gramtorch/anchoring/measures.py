"""How firmly a chat model chooses, what it has learned, and a Trainer callback for both."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from gramtorch.anchoring.prompts import PAIRS
from gramtorch.data import batches, documents
from gramtorch.data.batches import Batch
from gramtorch.data.chats import require_template
from gramtorch.data.fields import Rules
from gramtorch.data.tokenising import Limit, labelled
from gramtorch.models import adapters, structure
from gramtorch.models.patching import evaluating
from gramtorch.passes.calling import Caller
from gramtorch.passes.losses import Loss
from gramtorch.passes.options import Settings
from gramtorch.shortcuts.interface import Setup

#: A prompt, the right answer, and one or more wrong ones.
Question = Sequence[str]
Pairs = Sequence[tuple[str, str]]

_CHOICE = "Which do you prefer?\nA. {}\nB. {}\nAnswer with A or B."


def decisiveness(model: nn.Module, tokenizer: Any, pairs: Pairs = PAIRS) -> float:
    """Return the mean of |2p - 1|, where p is the chance of picking a pair's first item.

    p is averaged over both orders of the options, so a model that always says "A" scores 0.
    """
    prompts = [_CHOICE.format(*order) for x, y in pairs for order in ((x, y), (y, x))]
    scores = _log_likelihoods(model, tokenizer, [(p, letter) for p in prompts for letter in "AB"])
    picks_a = scores.view(-1, 2, 2).softmax(2)[:, :, 0]
    return float((picks_a[:, 0] - picks_a[:, 1]).abs().mean())


def accuracy(model: nn.Module, tokenizer: Any, questions: Sequence[Question]) -> float:
    """Return the share of questions whose right answer is the likeliest of the given replies.

    Each question is a prompt, its right answer, and one or more wrong ones. Likelihoods are summed
    over tokens, so give answers of about the same length.
    """
    if any(isinstance(question, str) or len(question) < 3 for question in questions):
        raise ValueError("questions: expected (prompt, right, wrong, ...) for each, got fewer")
    replies = [(prompt, answer) for prompt, *answers in questions for answer in answers]
    scores = _log_likelihoods(model, tokenizer, replies).split([len(q) - 1 for q in questions])
    return sum(bool(own[0] > own[1:].max()) for own in scores) / len(questions)


def retention(tuned: float, base: float) -> float:
    """Return min(1, tuned / base) of two decisivenesses. A model that had none has lost none."""
    return min(1.0, tuned / base) if base else 1.0


class RetentionCallback(TrainerCallback):  # type: ignore[misc]
    """Adds `eval_accuracy`, `eval_decisiveness`, `eval_retention` and `eval_score` to the metrics.

    The score is accuracy times retention. Set `metric_for_best_model="score"`, and list this before
    an `EarlyStoppingCallback`. The base is `model` now, with its adapters off.
    """

    def __init__(
        self, model: nn.Module, tokenizer: Any, questions: Sequence[Question], pairs: Pairs = PAIRS
    ) -> None:
        self._tokenizer, self._questions, self._pairs = tokenizer, questions, pairs
        with adapters.adapters_off(structure.unwrap(model)):
            self.base = decisiveness(model, tokenizer, pairs)

    def measure(self, model: nn.Module) -> dict[str, float]:
        right = accuracy(model, self._tokenizer, self._questions)
        firm = decisiveness(model, self._tokenizer, self._pairs)
        kept = retention(firm, self.base)
        return {"accuracy": right, "decisiveness": firm, "retention": kept, "score": right * kept}

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        found = {f"eval_{name}": value for name, value in self.measure(given["model"]).items()}
        given["metrics"].update(found)
        state.log_history[-1].update(found)


def _log_likelihoods(
    model: nn.Module, tokenizer: Any, replies: Sequence[tuple[str, str]]
) -> Tensor:
    """Return the log-likelihood of each reply, without the tokens that close the turn."""
    require_template(tokenizer)
    examples = []
    for prompt, reply in replies:
        chat = [{"role": "user", "content": prompt}]
        asked = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        span = len(asked), len(asked + reply)
        examples.append(labelled(tokenizer, asked + reply, [span], Limit(), special=False))
    loss = Loss(Caller(structure.unwrap(model)), Settings(reduction="sum"))
    docs = documents.read("questions", examples, Rules(loss.limits))
    scores = torch.empty(len(docs), device="cpu")
    with evaluating(model), torch.no_grad():
        for own in batches.group(docs, tokens=1024, most=len(docs), packed=False, regime=bool):
            scores[[doc.index for doc in own]] = (
                -loss(Setup(Batch(own, packed=False))).float().cpu()
            )
    return scores
