"""Evaluations during a run, and which of them was the best."""

import math
from dataclasses import dataclass, replace
from typing import Any

from sapwood._config import schema
from sapwood._data.batches import Batch
from sapwood._data.dataset import TokenDataset
from sapwood._hashing import digest
from sapwood._objectives.base import Objective
from sapwood._training.runner import ModelRunner

_EVALUATED_TOGETHER = 256


@dataclass(frozen=True)
class Best:
    """The lowest evaluation loss so far. Checkpoints keep it under these names."""

    on: str  # which examples; losses on others can't be compared
    step: int | None = None
    loss: float | None = None
    evaluations_since: int = 0


class Evaluator:
    """Scores the evaluation sets with the run's objective, and keeps the best loss so far."""

    def __init__(
        self,
        runner: ModelRunner,
        objective: Objective,
        datasets: dict[str, TokenDataset],
        settings: schema.Eval,
        best: dict[str, Any] | None = None,
    ) -> None:
        """`best` is as a checkpoint has it."""
        self._runner, self._objective, self._datasets, self._settings = runner, objective, datasets, settings
        on = digest([dataset.fingerprint for dataset in datasets.values()], settings.limit)
        self.best = Best(**best) if best and best["on"] == on else Best(on)

    @property
    def has_lost_patience(self) -> bool:
        return self.best.evaluations_since >= (self._settings.patience or math.inf)

    def is_due(self, step: int, total: int) -> bool:
        return bool(self._datasets) and (step in (0, total) or step % (self._settings.every or total) == 0)

    def run(self, step: int) -> dict[str, float]:
        """Means over all the sets together and, if there are several, the loss on each."""
        found = {name: self._evaluate(dataset) for name, dataset in self._datasets.items()}
        whole = sum(weight for _, weight in found.values())
        names, _ = next(iter(found.values()))
        metrics = {
            f"eval_{name}": sum(means[name] * weight for means, weight in found.values()) / whole for name in names
        }
        if len(found) > 1:
            metrics |= {f"eval_loss/{name}": means["loss"] for name, (means, _) in found.items()}
        if step and metrics["eval_loss"] < (math.inf if self.best.loss is None else self.best.loss):
            self.best = Best(self.best.on, step, metrics["eval_loss"])
        elif step:
            self.best = replace(self.best, evaluations_since=self.best.evaluations_since + 1)
        return metrics

    def _evaluate(self, dataset: TokenDataset) -> tuple[dict[str, float], int]:
        groups = dataset.in_order(_EVALUATED_TOGETHER * self._runner.packer.ranks, self._settings.limit)
        return self._runner.evaluate(self._objective, (Batch(0, examples) for examples in groups))
