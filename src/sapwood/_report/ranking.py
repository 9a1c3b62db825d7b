"""Ranks several runs, and says why the comparison may not be fair."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sapwood._config.scorers import title_of
from sapwood._evaluation.score_names import name_of
from sapwood._report.seen import ReportedRun

_LAST_SHARE = 0.1  # of a run's steps, over which a training metric is averaged
_CHANGE_THE_LOSS = ("loss", "dpo.beta", "dpo.loss", "kto.beta", "distill.beta", "distill.temperature", "data.train_on")


class Ranking(NamedTuple):
    """Runs in the order of one metric, with any warnings about comparing them."""

    key: str  # the metric's name in metrics.jsonl
    order: list[tuple[ReportedRun, float | None]]  # each run with its value; the best comes first
    cautions: list[str]
    obstacles: list[str]  # the reasons why the values can't be compared at all, so that the order means nothing

    @property
    def title(self) -> str:
        """The metric's name for people, as in "held-out exact match"."""
        split = "held-out" if self.key.startswith("eval_") else "training"
        return f"{split} {name_of(self.key.removeprefix('eval_')).title.lower()}"

    def format(self, value: float | None) -> str:
        """Returns one run's value as text."""
        return "none yet" if value is None else name_of(self.key.removeprefix("eval_")).format(value)


def ranking(runs: list[ReportedRun], steps: Mapping[str, int] | None = None) -> Ranking:
    """Ranks the runs by the first metric that all of them have.

    It is taken for the weights that each has kept, or else at the step that `steps` has under the run's name.
    """
    key = _common_metric(runs)
    sign = 1 if key in ("eval_loss", "loss") else -1

    def best_first(run_and_value: tuple[ReportedRun, float | None]) -> float:
        _, value = run_and_value
        return math.inf if value is None else sign * value

    runs_and_values = [(run, _value_at(run, key, steps[run.name]) if steps else _final_value(run, key)) for run in runs]
    cautions = []
    if not key.startswith("eval_"):
        cautions.append("not every run has an evaluation, so they go by their last training steps. Set data.eval.")
    return Ranking(key, sorted(runs_and_values, key=best_first), cautions, list(_obstacles(runs, key)))


def _common_metric(runs: list[ReportedRun]) -> str:
    """Returns the most preferred metric that every run with a logged step has. The first run's `eval.best` leads."""
    candidates = ["eval_reward", "eval_loss", "reward", "loss"]
    asked = title_of(runs[0].settings.get("eval.best", "loss"))
    if asked != "loss":
        candidates.insert(0, f"eval_{asked}")
    begun = [run for run in runs if run.step] or runs
    for key in candidates:
        if all(run.has_metric(key) for run in begun):
            return key
    return "loss"


def _value_at(run: ReportedRun, key: str, step: int) -> float | None:
    """Returns a metric at exactly this step, or None if it wasn't finite there."""
    return next((float(value) for logged, value in zip(*run.series(key), strict=True) if logged == step), None)


def _final_value(run: ReportedRun, key: str) -> float | None:
    """Returns a metric at the step of the run's result, or None. A training metric is averaged over its last steps."""
    steps, values = run.series(key)
    is_kept = steps <= run.kept_step
    steps = steps[is_kept]
    values = values[is_kept]
    if not len(values):
        return None
    if key.startswith("eval_"):
        return float(values[-1])
    is_late = steps >= (1 - _LAST_SHARE) * steps[-1]
    return float(values[is_late].mean())


def _obstacles(runs: list[ReportedRun], key: str) -> Iterator[str]:
    """Yields the reasons why the runs' values of the metric `key` don't measure the same thing."""
    if not key.startswith("eval_") and len({run.record.identity["data"] for run in runs}) > 1:
        yield "the runs trained on different rows, so their figures can't be compared. Give all the same data.eval."
    if key.startswith("eval_") and _scored_on_different_rows(runs):
        yield "the runs were scored on different rows, so their figures can't be compared. Give all the same data.eval."
    differing = [name for name in _CHANGE_THE_LOSS if _setting_differs(runs, name)]
    if key.endswith("loss") and differing:
        yield f"{differing[0]} changes what the loss measures, so a lower one needn't be a better model."


def _setting_differs(runs: list[ReportedRun], name: str) -> bool:
    return len({str(run.settings.get(name)) for run in runs}) > 1


def _scored_on_different_rows(runs: list[ReportedRun]) -> bool:
    """Returns whether the runs evaluated different rows. Without a digest of the rows, their number has to do."""
    if all(run.record.rows_evaluated for run in runs):
        return len({run.record.rows_evaluated for run in runs}) > 1
    sizes_and_limits = {(sum(run.data["eval_examples"].values()), run.settings.get("eval.limit")) for run in runs}
    return len(sizes_and_limits) > 1
