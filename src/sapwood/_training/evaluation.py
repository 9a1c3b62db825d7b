"""Evaluations during a run, and which of them was the best."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from sapwood._config import schema
from sapwood._data.pool import Pool
from sapwood._hashing import digest
from sapwood._training.trainer import Trainer


@dataclass(frozen=True)
class Best:
    on: str  # which examples; losses on others can't be compared
    step: int | None = None
    loss: float | None = None
    evaluations_since: int = 0


class Evaluator:
    def __init__(
        self, trainer: Trainer, pools: dict[str, Pool], settings: schema.Eval, best: dict[str, Any] | None = None
    ) -> None:
        """`best` is as a checkpoint has it."""
        self._trainer, self._pools, self._settings = trainer, pools, settings
        on = digest([pool.fingerprint for pool in pools.values()], settings.limit)
        self.best = Best(**best) if best and best["on"] == on else Best(on)

    @property
    def facts(self) -> dict[str, Any]:
        return {"best": asdict(self.best)}

    @property
    def has_lost_patience(self) -> bool:
        return self.best.evaluations_since >= (self._settings.patience or math.inf)

    def is_due(self, step: int, total: int) -> bool:
        return bool(self._pools) and (step in (0, total) or step % (self._settings.every or total) == 0)

    def run(self, step: int) -> dict[str, float]:
        """Means over all the sets together and, if there are several, the loss on each."""
        found = {name: self._trainer.evaluate(pool, self._settings.limit) for name, pool in self._pools.items()}
        whole = sum(weight for _, weight in found.values())
        figures = {
            f"eval_{figure}": sum(means[figure] * weight for means, weight in found.values()) / whole
            for figure in self._trainer.objective.names
        }
        if len(found) > 1:
            figures |= {f"eval_loss/{name}": means["loss"] for name, (means, _) in found.items()}
        if step and figures["eval_loss"] < (math.inf if self.best.loss is None else self.best.loss):
            self.best = Best(self.best.on, step, figures["eval_loss"])
        elif step:
            self.best = replace(self.best, evaluations_since=self.best.evaluations_since + 1)
        return figures
