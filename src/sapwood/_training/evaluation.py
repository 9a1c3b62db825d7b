"""Evaluations during a run."""

from sapwood._config import schema
from sapwood._data.pool import Pool
from sapwood._training.trainer import Trainer


class Evaluator:
    def __init__(self, trainer: Trainer, pools: dict[str, Pool], settings: schema.Eval) -> None:
        self._trainer, self._pools, self._settings = trainer, pools, settings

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
        return figures
