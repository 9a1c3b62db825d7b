"""What is minimised. A loss is a sum over forests, divided once by the whole step's weight."""

from typing import Protocol

import torch
from torch import Tensor

from sapwood._data.steps import Step
from sapwood._model.decoder import Decoder, Staged


class Objective(Protocol):
    names: tuple[str, ...]  # of the figures that it reports; the first is "loss"

    def weight(self, step: Step) -> int: ...

    def loss(self, model: Decoder, staged: Staged, step: Step, scale: float) -> tuple[Tensor, Tensor]:
        """What to go back from, and this rank's part of each figure's sum; both times `scale`."""


class NextToken:
    """Pretraining and fine-tuning alike."""

    names: tuple[str, ...] = ("loss",)

    def __init__(self, tensor_ranks: int = 1) -> None:
        self._copies = tensor_ranks  # which all score the same targets

    def weight(self, step: Step) -> int:
        return step.targets

    def loss(self, model: Decoder, staged: Staged, step: Step, scale: float) -> tuple[Tensor, Tensor]:
        loss = model(staged, scale).loss
        return loss, torch.stack([loss.detach() / self._copies])
