"""Collects layers' signals during a backward pass, and forms their gradients a group at a time."""

import torch
from torch import Tensor

import gramkernels
from gramkernels import LinearSignals

# About one transformer block. On a CPU, groups of 4 take a fifth longer, and larger ones no less.
_GROUP = 16


class FeatureWriter:
    """Writes gradients to columns of `out`. They are there only after `flush`."""

    def __init__(self, out: Tensor) -> None:
        self.out = out
        self._layers: list[LinearSignals] = []
        self._starts: list[int] = []
        self._bounds: list[int] = []
        self._cu_seqlens = out

    def add(self, signals: LinearSignals, bounds: list[int], start: int) -> None:
        if bounds != self._bounds:
            self.flush()
            self._bounds, self._cu_seqlens = bounds, torch.tensor(bounds, device="cpu")
        self._layers.append(signals)
        self._starts.append(start)
        if len(self._layers) == _GROUP:
            self.flush()

    def flush(self) -> None:
        if self._layers:
            layers, starts, self._layers, self._starts = self._layers, self._starts, [], []
            gramkernels.grouped_features(layers, self._cu_seqlens, out=self.out, starts=starts)
