"""Reports a run's progress: `metrics.jsonl`, the progress bar, and warnings about steps that went wrong."""

import re
from collections.abc import Callable, Sequence
from math import isfinite
from typing import Any

from sapwood._console import say, size, warn
from sapwood._data.batching.batches import Batch
from sapwood._errors import SapwoodError
from sapwood._forest import Array
from sapwood._training.callbacks import Callbacks
from sapwood._training.runner import StepResult

Writer = Callable[[dict[str, Any]], None]
_MAX_BAD_STEPS = 3  # in a row, whose loss or gradient isn't finite
_MAX_ROWS_NAMED = 32  # in the report of such a step
_EXPERT_LOAD_LISTS_PER_RUN = 100
_SAMPLING_METRICS_SHOWN = ("reward", "entropy", "turns", "tool_use")  # on the progress bar


class Logger:
    """Writes each step's metrics, and stops a run whose steps keep failing."""

    def __init__(
        self, writers: Sequence[Writer], every: int, total: int, show: Callable[[int, str], None], callbacks: Callbacks
    ) -> None:
        """It logs once in `every` of the `total` steps. `show` sets the progress bar's step and text."""
        self._callbacks = callbacks
        self._writers = writers
        self._every = every
        self._total = total
        self._show = show
        self._bad_steps = 0
        self._warned_of_disk = False

    def step(self, batch: Batch, lr: float, result: StepResult, reading: dict[str, Any]) -> None:
        """Logs a training step if that is due, or if it wasn't finite. `reading` is the step's speed and memory."""
        entry = {
            "step": batch.step,
            **result.metrics,
            **batch.metrics,
            "grad_norm": result.grad_norm,
            "lr": lr,
            **reading,
        }
        if not result.is_finite:
            self.write(entry | {"skipped": "not finite", "rows": _describe_rows(batch)})
            self._note_bad_step(batch)
            return
        self._bad_steps = 0
        if batch.step % self._every == 0 or batch.step == self._total:
            self.write(entry | self._expert_metrics(batch.step, result.expert_loads))
            self._show_progress(batch, result, reading)
        self._callbacks.after("step", entry)

    def _show_progress(self, batch: Batch, result: StepResult, reading: dict[str, Any]) -> None:
        speed = f"{reading['tokens_per_second_per_device']:,.0f} tokens/s"
        if reading["mfu"]:
            speed += f"  MFU {reading['mfu']:.0%}"
        sampling_metrics = {name: batch.metrics[name] for name in _SAMPLING_METRICS_SHOWN if name in batch.metrics}
        metrics = _format_metrics(result.metrics | sampling_metrics)
        memory = size(reading["peak_memory_bytes"])
        self._show(batch.step, f"step {batch.step}/{self._total}  {metrics}  {speed}  {memory}")

    def _expert_metrics(self, step: int, loads: Array | None) -> dict[str, Any]:
        """Returns the worst layer's imbalance, given the tokens that each expert got as `loads`: [moe_layers, experts].

        A large model has thousands of experts, so only some entries list the loads themselves.
        """
        if loads is None:
            return {}
        imbalance_by_layer = loads.max(1) / loads.mean(1).clip(1e-9)
        metrics: dict[str, Any] = {"expert_imbalance": float(imbalance_by_layer.max())}
        entries_per_list = -(-self._total // (self._every * _EXPERT_LOAD_LISTS_PER_RUN))  # rounded up
        if step % (self._every * entries_per_list) == 0 or step == self._total:
            metrics["expert_load"] = loads.tolist()
        return metrics

    def skipped(self, batch: Batch) -> None:
        """Logs a step that the user asked to skip."""
        self.write({"step": batch.step, "loss": None, "skipped": "asked"})

    def evaluation(self, step: int, metrics: dict[str, float]) -> None:
        """Logs and prints an evaluation, and tells the callbacks of it."""
        self.write({"step": step, **metrics})
        self.show(step, metrics)
        self._callbacks.after("evaluation", {"step": step, **metrics})

    def show(self, step: int, metrics: dict[str, float]) -> None:
        """Prints any metrics, without logging them."""
        if metrics:
            say(f"step {step}  {_format_metrics(metrics)}")

    def write(self, entry: dict[str, Any]) -> None:
        """Gives an entry to every writer, with None in place of any number that isn't finite."""
        not_finite = [key for key, value in entry.items() if isinstance(value, float) and not isfinite(value)]
        entry = entry | dict.fromkeys(not_finite)
        try:
            for write in self._writers:
                write(entry)
        except OSError as error:  # a disk that is full for a while needn't end the run
            if not self._warned_of_disk:
                warn(f"metrics.jsonl can't be written ({error.strerror}), so it will lack some steps.")
            self._warned_of_disk = True

    def _note_bad_step(self, batch: Batch) -> None:
        """Warns of a step that wasn't finite. Raises if too many in a row weren't, or if none of the run's was."""
        warn(f"step {batch.step} is skipped, as its loss or gradient isn't finite. Its rows: {_describe_rows(batch)}.")
        self._bad_steps += 1
        if self._bad_steps in (_MAX_BAD_STEPS, self._total):
            steps = f"{batch.step - self._bad_steps + 1}-{batch.step}"
            raise SapwoodError(
                f"The loss or gradient wasn't finite in steps {steps}, so the run has stopped. None of them reached "
                f"the weights.\nIf the rows are at fault, go on with skip_steps={steps}. "
                "Otherwise branch from a checkpoint with resume_from and a lower optimizer.lr."
            )


def _format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(_format_metric(name, value) for name, value in metrics.items())


def _format_metric(name: str, value: float) -> str:
    note = " (model-judged)" if re.fullmatch("eval_(reward/)?judge(/.*)?", name) else ""
    return f"{name} {value:.4f}{note}"


def _describe_rows(batch: Batch) -> str:
    """Returns the files and lines that a batch's first examples come from, and how many more examples it has."""
    lines_by_file: dict[str, list[int]] = {}
    for example in batch.examples[:_MAX_ROWS_NAMED]:
        lines_by_file.setdefault(example.file, []).append(example.line)

    places = []
    for file, lines in lines_by_file.items():
        numbers = ", ".join(map(str, sorted(set(lines))))
        places.append(f"{file}, lines {numbers}")
    description = "; ".join(places)
    if len(batch.examples) > _MAX_ROWS_NAMED:
        description += f" and {len(batch.examples) - _MAX_ROWS_NAMED:,} more"
    return description
