"""Holds what an evaluation found for each row, and sums that up as scores with their intervals."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sapwood._data.chat.reply_parser import ParsedReply
from sapwood._evaluation.questions import Row
from sapwood._evaluation.score_names import COMMON_SCORES
from sapwood._evaluation.statistics import Measure, estimate


@dataclass(frozen=True)
class Outcome:
    """One reply, or one verdict of a scoring head, with its scores."""

    row: Row
    turn: int
    sample: int
    reply: ParsedReply
    scores: Mapping[str, float | None]  # None where a score doesn't apply
    describe: Callable[[], dict[str, Any]]  # returns its line for `--predictions`
    is_cut: bool = False
    earlier_turns: Sequence[object] = ()  # what the model said and called in an episode, before its last message


class RowLoss(NamedTuple):
    """The loss of one row's expected replies."""

    total: float
    targets: int
    spelling: int  # a hash of the targets' tokens; two losses measure the same thing only if these are equal

    @classmethod
    def of(cls, total: float, targets: Sequence[int]) -> "RowLoss":
        return cls(total, len(targets), hash(tuple(targets)))


@dataclass(frozen=True)
class SetResult:
    """What was found on one evaluation set, or on several."""

    examples: int
    outcomes: Sequence[Outcome] = ()
    losses: Mapping[Row, RowLoss] = field(default_factory=dict)
    preferred: Mapping[Row, bool] = field(default_factory=dict)  # whether each pair's chosen side is the likelier


@dataclass(frozen=True)
class Evaluation:
    """One model's results on the evaluation sets."""

    scores: dict[str, Any]  # as `eval --json` prints them
    sets: Mapping[str, SetResult]

    def predictions(self) -> Iterable[dict[str, Any]]:
        """Yields the lines for `--predictions`."""
        for name, result in self.sets.items():
            for outcome in result.outcomes:
                yield {"set": name} | outcome.describe()


def measures_of(sets: Mapping[str, SetResult]) -> dict[str, Measure]:
    """Returns each score that applies to any row of some sets. A row's key is its set's name and its `Row`."""
    losses: dict[Hashable, tuple[float, float]] = {}
    scores_by_key: dict[str, list[tuple[Hashable, float]]] = defaultdict(list)
    for name, result in sets.items():
        losses |= {(name, row): (loss.total, loss.targets) for row, loss in result.losses.items()}
        for row, is_preferred in result.preferred.items():
            scores_by_key["chosen_preferred"].append(((name, row), is_preferred))
        for outcome in result.outcomes:
            for key, score in outcome.scores.items():
                if score is not None:
                    scores_by_key[key].append(((name, outcome.row), score))
    measures = {"loss": Measure(losses)} if losses else {}
    return measures | {key: Measure.of(scores) for key, scores in scores_by_key.items()}


def summarize(sets: Mapping[str, SetResult], metrics: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the scores of some sets taken together, with None for any that doesn't apply to them.

    `metrics` are the keys of the scores that not every evaluation has. Under `intervals`, each score has its `low` and
    `high`, and the `count` of the replies or tokens that it is a mean over.
    """
    scores: dict[str, Any] = {"examples": sum(result.examples for result in sets.values())}
    scores |= dict.fromkeys((*COMMON_SCORES, *metrics))
    intervals = {}
    for key, measure in measures_of(sets).items():
        scores[key], low, high, _ = estimate(measure)
        intervals[key] = {"low": low, "high": high, "count": round(measure.weight)}
    if scores["loss"] is not None:
        scores["perplexity"] = math.exp(min(scores["loss"], 700))  # much more would overflow
    scores |= {"metrics": list(metrics), "intervals": intervals}
    return scores | dict.fromkeys(("cut_replies", "failed_replies", "labels"))
