"""A model with its optimizer and objective: one step's gradient, and an evaluation."""

from dataclasses import dataclass

import torch

from sapwood._data.cut import Cutter
from sapwood._data.pool import Pool
from sapwood._data.steps import Step
from sapwood._forest import Forest
from sapwood._hashing import seed_of
from sapwood._model.decoder import Decoder

_EVALUATED_TOGETHER = 256


@dataclass
class Trainer:
    model: Decoder
    cutter: Cutter
    dropout_seed: int | None = None

    def backward(self, step: Step, forests: list[Forest]) -> torch.Tensor:
        """Leaves the step's gradient on the weights, and gives its loss."""
        seed = None if self.dropout_seed is None else seed_of(self.dropout_seed, step.number)
        total = torch.zeros((), device=self.model.device)
        for forest in forests:
            loss = self.model(forest, 1 / step.targets, seed).loss
            loss.backward()
            total += loss.detach()
        return total

    @torch.no_grad()
    def evaluate(self, pool: Pool, limit: int | None) -> tuple[float, int]:
        """The summed loss, and the targets that it is summed over."""
        loss, targets = 0.0, 0
        for examples in pool.in_order(_EVALUATED_TOGETHER, limit):
            loss += float(sum(self.model(forest, 1.0).loss for forest in self.cutter.forests(examples)))
            targets += Step(0, examples).targets
        return loss, targets
