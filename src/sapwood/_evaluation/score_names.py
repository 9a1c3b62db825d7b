"""Gives each score a readable title and a number format, for tables, cards and the report."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ScoreName(NamedTuple):
    """How one score is shown."""

    title: str
    is_percentage: bool = True
    is_lower_better: bool = False
    decimals: int = 4  # unless it is a percentage

    def format(self, value: float) -> str:
        """Returns a score as text, such as "71.5%" or "0.4210"."""
        return f"{value:.1%}" if self.is_percentage else f"{value:,.{self.decimals}f}"

    def format_change(self, change: float) -> str:
        """Returns a difference between two scores, with its sign. One between percentages is in points."""
        return f"{100 * change:+.1f}" if self.is_percentage else f"{change:+,.{self.decimals}f}"

    def format_difference(self, difference: Mapping[str, Any]) -> str:
        """Returns a difference's `mean` with its interval, as in "+3.1 points (+0.4 to +5.8)"."""
        text = self.format_change(difference["mean"])
        if self.is_percentage:
            text += " points"
        if difference["low"] is None:
            return text
        return f"{text} ({self.format_change(difference['low'])} to {self.format_change(difference['high'])})"


_NAMES = {
    "loss": ScoreName("Loss", is_percentage=False, is_lower_better=True),
    "perplexity": ScoreName("Perplexity", is_percentage=False, is_lower_better=True),
    "exact_match": ScoreName("Exact match"),
    "tool_call_match": ScoreName("Tool calls right"),
    "tool_call": ScoreName("Tool calls right"),
    "right_function": ScoreName("Right function"),
    "right_arguments": ScoreName("Right arguments"),
    "missed_call": ScoreName("Missed calls", is_lower_better=True),
    "false_call": ScoreName("False calls", is_lower_better=True),
    "chosen_preferred": ScoreName("Chosen preferred"),
    "final_number": ScoreName("Final number right"),
    "valid_json": ScoreName("Valid JSON"),
    "judge": ScoreName("Model-judged score", is_percentage=False),
    "judge_unscored": ScoreName("Replies without a verdict", is_lower_better=True),
    "accuracy": ScoreName("Accuracy"),
    "reward": ScoreName("Reward", is_percentage=False),
    "reward/judge": ScoreName("Model-judged reward", is_percentage=False),
    "reward_accuracy": ScoreName("Reward accuracy"),
    "completion_length": ScoreName("Tokens in a reply", is_percentage=False),
    "truncated": ScoreName("Replies at their limit", is_lower_better=True),
    "tool_use": ScoreName("Replies that call a tool"),
    "turns": ScoreName("Turns in an episode", is_percentage=False, decimals=2),
    "failed_episodes": ScoreName("Episodes that failed", is_percentage=False, is_lower_better=True, decimals=0),
    "retried_episodes": ScoreName("Episodes tried again", is_percentage=False, is_lower_better=True, decimals=0),
    "drift": ScoreName("Drift", is_percentage=False, is_lower_better=True),
}
# The scores that every evaluation has a key for, in the order in which they are shown. Others are in its `metrics`.
COMMON_SCORES = (
    *("loss", "perplexity", "exact_match", "tool_call_match"),
    *("right_function", "right_arguments", "missed_call", "false_call", "chosen_preferred"),
)
# What a paired difference shows.
BETTER = "better"
WORSE = "worse"
NOISE = "within noise"


def name_of(key: str) -> ScoreName:
    """Returns how the score under a key is shown. A user's scorer goes by its function's name."""
    if key in _NAMES:
        return _NAMES[key]
    if key.startswith("reward/"):
        return ScoreName(f"Reward from {key.removeprefix('reward/')}", is_percentage=False)
    return ScoreName(key, is_percentage=False)


def keys_to_show(scores: Mapping[str, Any]) -> list[str]:
    """Returns the keys of the scores that an evaluation has, in order, and once each where two keys mean the same."""
    keys = [key for key in COMMON_SCORES if scores.get(key) is not None]
    titles = {name_of(key).title for key in keys}
    return keys + [key for key in scores.get("metrics", ()) if name_of(key).title not in titles]


class TaskMetric(NamedTuple):
    """One score of an lm-eval task, which keeps it under the metric's name and the filter's, joined by a comma."""

    name: str
    filter: str

    @property
    def key(self) -> str:
        """The key of the score."""
        return f"{self.name},{self.filter}"

    @property
    def error_key(self) -> str:
        """The key of the score's standard error."""
        return f"{self.name}_stderr,{self.filter}"

    @property
    def title(self) -> str:
        """The metric's name, with the filter's if there is one."""
        return self.name if self.filter == "none" else f"{self.name} ({self.filter})"


def task_metrics(scores: Mapping[str, Any]) -> list[TaskMetric]:
    """Returns the metrics among all that lm-eval reports for a task."""
    metrics = [TaskMetric(*key.split(",", 1)) for key in scores if "," in key]
    return [metric for metric in metrics if not metric.name.endswith("_stderr")]
