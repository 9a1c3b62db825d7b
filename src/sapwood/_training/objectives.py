"""What is minimised. A loss is a sum over forests, divided once by the whole step's weight."""

from typing import Protocol

import torch
from torch import Tensor

from sapwood._data.steps import Step
from sapwood._model.interface import Model, Staged


class Objective(Protocol):
    names: tuple[str, ...]  # of the figures that it reports; the first is "loss"

    def weight(self, step: Step) -> int: ...

    def loss(self, model: Model, staged: Staged, step: Step, scale: float) -> tuple[Tensor, Tensor]:
        """What to go back from, and this rank's part of each figure's sum; both times `scale`."""


class NextToken:
    """Pretraining and fine-tuning alike."""

    def __init__(self, tensor_ranks: int = 1, balance: float = 0.0) -> None:
        self._copies = tensor_ranks  # which all score the same targets
        self._balance = balance
        self.names: tuple[str, ...] = ("loss", "load_balance") if balance else ("loss",)

    def weight(self, step: Step) -> int:
        return step.targets

    def loss(self, model: Model, staged: Staged, step: Step, scale: float) -> tuple[Tensor, Tensor]:
        _, loss, balance = model(staged, scale)
        if balance is None:
            return loss, torch.stack([loss / self._copies]).detach()
        return loss + self._balance * balance, torch.stack([loss / self._copies, balance]).detach()
