"""The one loop, for every objective and every layout."""

from collections.abc import Callable
from dataclasses import dataclass

from sapwood._data.steps import Step, Steps
from sapwood._parallel.stop import StopRequest
from sapwood._training.evaluation import Evaluator
from sapwood._training.log import Log
from sapwood._training.meters import Meter
from sapwood._training.profiling import Profiler
from sapwood._training.saving import Saver
from sapwood._training.schedule import Rates
from sapwood._training.trainer import Trainer


@dataclass(frozen=True)
class Loop:
    trainer: Trainer
    rates: Rates
    meter: Meter
    profiler: Profiler
    log: Log
    evaluator: Evaluator
    saver: Saver
    stop: StopRequest
    is_skipped: Callable[[int], bool]
    facts: Callable[[Step], dict[str, object]]  # what a checkpoint holds besides tensors

    def run(self, steps: Steps) -> int:
        """Ends with a checkpoint on disk. Gives the signal that stopped it early, or zero."""
        if steps.done == 0 and self.evaluator.is_due(0, steps.total):
            self.log.evaluation(0, self.evaluator.run(0))
        if self.evaluator.has_lost_patience:
            return 0
        self.meter.start()
        for step in self.trainer.ahead(steps):
            is_last, lr = step.number == steps.total, self.rates.at(step.number)
            if self.is_skipped(step.number):
                self.log.skipped(step)
            else:
                with self.profiler.around(step.number, is_last):
                    outcome = self.trainer.take(step, lr)
                    self.log.step(step, lr, outcome, self.meter.read(step, outcome.forests, is_last))
            if self.evaluator.is_due(step.number, steps.total):
                self.log.evaluation(step.number, self.evaluator.run(step.number))
            signal, is_due = map(max, self.trainer.mesh.world.table(self.stop.signal, self.saver.is_due(step.number)))
            is_last = is_last or self.evaluator.has_lost_patience
            if is_last or signal or is_due or self.evaluator.best.step == step.number:
                self.saver.save(self.trainer.optimizer.parts(), self.facts(step) | self.evaluator.facts)
            if is_last or signal:
                self.saver.finish()
                return 0 if is_last else int(signal)
            self.meter.start()
        return 0
