"""Holds what the report shows of a run: its settings, metrics, data summary and example replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sapwood._config.scorers import title_of
from sapwood._forest import Array
from sapwood._runs.record import RunRecord


@dataclass(frozen=True)
class Answer:
    """One prompt, with the replies before and after training."""

    prompt: str
    expected: str
    before: str
    after: str
    images: Sequence[str] = ()  # as data URLs
    messages: Sequence[dict[str, Any]] = ()  # which are shown in place of the prompt, if it has any


@dataclass(frozen=True)
class MovedAnswer:
    """One of the general chats that the base wrote, on which the run has drifted most."""

    prompt: str
    drift: float
    before: str
    after: str | None = None  # if the run's model was loaded


@dataclass(frozen=True)
class Group:
    """The replies that were sampled for one prompt at one step of training."""

    step: int
    prompt: str
    samples: list[dict[str, Any]]  # as in samples.jsonl
    messages: Sequence[dict[str, Any]] = ()  # its prompt, if all its samples have the same one

    def turns_of(self, sample: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns an episode's messages, without a prompt that the group shares. A lone reply has none."""
        if "messages" not in sample and "prompt" not in sample:
            return []
        own_prompt = [] if self.messages else sample.get("prompt", [])
        last_message = sample.get("last_message") or {"role": "assistant", "content": sample["completion"]}
        return [*own_prompt, *sample.get("messages", ()), last_message]


@dataclass(frozen=True)
class ReportedRun:
    """All that the page shows of one run."""

    name: str
    settings: dict[str, Any]  # by dotted key
    record: RunRecord
    metrics: list[dict[str, Any]]
    data: dict[str, Any]  # the summary, with its details if the data is still at hand
    checkpoints: list[int]
    evaluations: Sequence[dict[str, Any]] = ()  # the results of `sapwood eval`
    answers: Sequence[Answer] = ()
    about_answers: str = "None were asked for."
    labels: dict[str, Any] | None = None  # as `eval` has them, if the answers are labels
    groups: Sequence[Group] = ()
    comparison: dict[str, Any] | None = None  # with its base, in the form in which a run keeps an evaluation
    moved: Sequence[MovedAnswer] = ()

    @property
    def step(self) -> int:
        """Returns the last step that was logged, or 0."""
        return max((entry["step"] for entry in self.metrics), default=0)

    @property
    def kept_step(self) -> int:
        """Returns the step of the run's result or, if it has none yet, the last step that was logged."""
        return self.record.result_step if self.record.finished and self.record.result_step else self.step

    @property
    def evaluations_against_base(self) -> list[dict[str, Any]]:
        """Returns the results of `sapwood eval --against base` for the weights that the run has kept."""
        compared = [entry for entry in self.evaluations if entry.get("against", {}).get("name", "").lower() == "base"]
        return [entry for entry in compared if entry["step"] == self.kept_step]

    @property
    def scorers(self) -> list[str]:
        """Returns the titles of the held-out scores that the run may have. Each is logged as `eval_TITLE`."""
        named = (*self.settings.get("eval.metrics", ()), self.settings.get("eval.best", "loss"))
        unique_titles = dict.fromkeys(map(title_of, named))
        titles = [title for title in unique_titles if title != "loss"]
        return ["reward", "accuracy", *titles]

    def series(self, key: str) -> tuple[Array, Array]:
        """Returns the steps at which the metric `key` was logged, and its values."""
        points = [(entry["step"], entry[key]) for entry in self.metrics if entry.get(key) is not None]
        steps, values = np.array(points, float).reshape(-1, 2).T
        return steps.astype(int), values

    def has_metric(self, key: str) -> bool:
        """Returns whether the metric `key` was logged at any step."""
        steps, _ = self.series(key)
        return len(steps) > 0
