"""The training loop, which is the same for every objective and every parallel layout."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from sapwood._data.batching.batches import Batch, BatchSource
from sapwood._errors import InputFailed, Stopped
from sapwood._objectives.base import Objective
from sapwood._runs.checkpoint import Part
from sapwood._runs.checkpointer import Checkpointer
from sapwood._runtime.heap import HeapLimit
from sapwood._runtime.stop import StopRequest
from sapwood._training.callbacks import Callbacks
from sapwood._training.drift import DriftMeter
from sapwood._training.evaluation import Evaluator
from sapwood._training.logger import Logger
from sapwood._training.meters import Meter
from sapwood._training.optimizer import ClippedApart, Optimizer
from sapwood._training.profiling import Profiler
from sapwood._training.runner import ModelRunner, StepResult
from sapwood._training.schedule import LRSchedule
from sapwood._training.unreached import Unreached

_STEPS_PREFETCHED = 2  # the next step, and the one that is prepared while that runs


class _Decision(NamedTuple):
    """What all ranks do after a step."""

    signal: int  # that asks the run to stop, or zero
    is_save_due: bool
    is_last: bool  # the run ends here, with a result
    lacks_data: bool  # some rank's next batches aren't at hand yet
    pauses: bool  # a sweep is to compare the run with others here

    @property
    def stops(self) -> bool:
        """Whether the loop ends after this step, with a result or without."""
        return self.is_last or self.pauses or bool(self.signal)


class RunEnd(NamedTuple):
    """Why the loop ended. If it is neither finished nor stopped by a signal, it has paused."""

    is_finished: bool
    signal: int = 0


@dataclass(frozen=True)
class Trainer:
    """Orders the events of a run. Every rank runs it, and all take the same branch at every step."""

    batches: BatchSource
    objective: Objective
    runner: ModelRunner
    optimizer: Optimizer
    schedule: LRSchedule
    meter: Meter
    profiler: Profiler
    logger: Logger
    unreached: Unreached
    evaluator: Evaluator
    drift: DriftMeter
    checkpointer: Checkpointer
    heap: HeapLimit
    callbacks: Callbacks
    stop: StopRequest
    is_skipped: Callable[[int], bool]
    identity: dict[str, Any]  # of the run, which its checkpoints carry
    pause_step: int | None = None  # after which the run is evaluated, saved and left unfinished

    def run(self) -> RunEnd:
        """Trains to the end, or until it is stopped or paused, and leaves a checkpoint on disk."""
        if self.batches.done == 0:
            self._evaluate_if_due(0)
        if self.evaluator.has_lost_patience:
            return RunEnd(is_finished=True)
        if signal := self._wait_for_data(self.batches.done):
            raise Stopped("Stopped while waiting for data. Run the same command to go on.", signal)
        with self._saving_if_an_input_fails() as note_taken:
            self.meter.start()
            for batch in self._prefetched_batches():
                self._take(batch)
                note_taken(batch)
                self._evaluate_if_due(batch.step, is_last=batch.step == self.batches.total)
                decision = self._decide(batch.step)
                self._evaluate_if_due(batch.step, decision.is_last)
                if decision.pauses:
                    self._evaluate_aside(batch.step)
                if decision.is_last:  # a callback may end the run once the step's entries are written
                    self.logger.show(batch.step, self.drift.measure(batch.step))
                if decision.is_save_due or self.evaluator.best.step == batch.step:
                    self._save(batch)
                if not decision.stops:
                    self.meter.start()
                if decision.lacks_data and not decision.stops:
                    decision = decision._replace(signal=self._wait_for_data(batch.step))
                if decision.stops:
                    self._save(batch)
                    self.checkpointer.finish()
                    self.runner.mesh.world.run_on_rank0(self.callbacks.raise_any_failure)
                    return RunEnd(decision.is_last, 0 if decision.is_last else decision.signal)
        return RunEnd(is_finished=True)

    def _wait_for_data(self, step: int) -> int:
        """Waits until every rank has the batches that follow a step. Returns a signal that came first, or zero.

        Ranks wait here, and never inside a step, so that they can agree to stop while a store is down.
        """
        while True:
            is_ready = self.batches.is_ready(step + _STEPS_PREFETCHED, seconds=0.5)
            signal, lacks_data = map(max, self.runner.mesh.world.all_gather_scalars(self.stop.signal, not is_ready))
            if not lacks_data:
                return 0
            if signal:
                return int(signal)

    def _prefetched_batches(self) -> Iterable[Batch]:
        """Returns the batches, each prepared during the step before it if their source allows that."""
        return self.runner.prefetch(self.batches) if self.batches.runs_ahead else self.batches

    def _take(self, batch: Batch) -> None:
        """Takes a batch's step, unless the user asked to skip it."""
        if self.is_skipped(batch.step):
            self.logger.skipped(batch)
        else:
            with self.runner.restarting_if_memory_runs_out(batch):
                self.train_step(batch)

    @contextmanager
    def _saving_if_an_input_fails(self) -> Iterator[Callable[[Batch], None]]:
        """Yields a function to call with each batch that is done. If an input fails, the last one is saved."""
        recent_batches: deque[Batch] = deque(maxlen=1)
        try:
            yield recent_batches.append
        except InputFailed as failure:
            if not recent_batches:
                raise
            last_batch = recent_batches[0]
            self._save(last_batch)
            self.checkpointer.finish()
            advice = f"Step {last_batch.step} is saved. Mend that, and run the same command."
            raise type(failure)(f"{failure}\n{advice}") from None

    def train_step(self, batch: Batch) -> None:
        """Updates the weights on a batch as many times as the objective asks, and logs the step."""
        lr = self.schedule.lr(batch.step)
        is_last = batch.step == self.batches.total
        forests = []  # the microbatches that this rank runs
        with self.profiler.around(batch.step, is_last):
            prepared = self.objective.prepare(batch)
            for _ in range(self.objective.updates):
                result = self._update(prepared, lr)
                forests += result.forests
            may_be_short = is_last or prepared.targets < batch.targets
            reading = self.meter.read(batch, forests, may_be_short)
        # A run without evaluations has only its steps' entries, so the last of those carries the drift.
        drift = self.drift.measure(batch.step) if is_last and not self.evaluator.has_sets else {}
        self.logger.step(batch, lr, result, reading | drift)
        self.logger.show(batch.step, drift)

    def _update(self, batch: Batch, lr: float) -> StepResult:
        """Computes a batch's gradient and applies it. A gradient that isn't finite never reaches the weights."""
        is_watched = self.unreached.is_watching and bool(lr and batch.targets)
        result = self.runner.forward_backward(self.objective, batch, is_watched)
        if result.is_finite:
            self.checkpointer.wait_before_update()
            of_mtp = ClippedApart(self.runner.mtp_weights, result.mtp_grad_norm)
            self.optimizer.step(lr, result.grad_norm, result.loss_scale, of_mtp)
            self.optimizer.has_had_signal |= self.objective.has_signal(batch)
            self.runner.balance_experts()
        self.optimizer.zero_grad()
        self.heap.enforce()
        if result.is_finite and is_watched:
            self.unreached.note(result.reached)
        return result

    def _evaluate_if_due(self, step: int, is_last: bool = False) -> None:
        evaluator = self.evaluator
        if not evaluator.is_due(step, is_last):
            return
        metrics = evaluator.run(step)
        is_first_or_last = step == 0 or is_last or evaluator.has_lost_patience
        if is_first_or_last or self.drift.is_affordable(step, evaluator.previous_step(step)):
            metrics |= self.drift.measure(step)
        self.logger.evaluation(step, metrics)

    def _evaluate_aside(self, step: int) -> None:
        """Evaluates a step that hasn't been. It doesn't count for the best or the patience, so it changes no result."""
        if self.evaluator.last_step != step:
            self.logger.evaluation(step, self.evaluator.measure())

    def _decide(self, step: int) -> _Decision:
        """Agrees with the other ranks on what follows a step. Any rank's signal, clock or callback counts for all."""
        is_ready = self.batches.is_ready(step + _STEPS_PREFETCHED, seconds=0)
        requests_by_rank = self.runner.mesh.world.all_gather_scalars(
            self.stop.signal, self.checkpointer.is_due(step), self.callbacks.ask_to_stop, not is_ready
        )
        signal, is_save_due, is_asked_to_stop, lacks_data = map(max, requests_by_rank)
        is_last = bool(is_asked_to_stop) or step == self.batches.total or self.evaluator.has_lost_patience
        pauses = step == self.pause_step and not is_last
        return _Decision(int(signal), bool(is_save_due), is_last, bool(lacks_data), pauses)

    def _save(self, batch: Batch) -> None:
        """Starts to save a checkpoint of the step that took this batch, unless that has been done."""
        if self.checkpointer.last_step != batch.step:
            parts = self.optimizer.parts() | self._balancing_bias_parts()
            self.checkpointer.save(parts, self._state_dict(batch))

    def _balancing_bias_parts(self) -> dict[str, Part]:
        """Returns the routers' load-balancing biases for a checkpoint. They are buffers, but training moves them."""
        parts = {}
        for name, bias in self.runner.balancing_biases.items():
            whole_region = (slice(0, len(bias)),)
            parts[name] = Part(bias, whole_region, tuple(bias.shape))
        return parts

    def _state_dict(self, batch: Batch) -> dict[str, Any]:
        """Returns all that a checkpoint holds besides tensors."""
        loss_scale = self.runner.loss_scale
        return self.batches.state_dict(after=batch) | {
            "updates": self.optimizer.updates,
            "has_had_signal": self.optimizer.has_had_signal,
            "loss_scale": asdict(loss_scale) if loss_scale else None,
            "warmup": self.schedule.warmup,
            "identity": self.identity,
            "best": asdict(self.evaluator.best),
        }
