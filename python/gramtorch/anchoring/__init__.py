"""Anchored fine-tuning: teach a chat model documents while it keeps its chat behaviour."""

from gramtorch.anchoring.measures import RetentionCallback, accuracy, decisiveness, retention
from gramtorch.anchoring.stream import mix, own_answers

__all__ = ["RetentionCallback", "accuracy", "decisiveness", "mix", "own_answers", "retention"]
