"""Compares two models' results on the same rows: each score's paired difference, and the replies that changed."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from sapwood._evaluation.outcomes import Evaluation, Outcome, SetResult, measures_of
from sapwood._evaluation.score_names import BETTER, NOISE, WORSE, keys_to_show, name_of
from sapwood._evaluation.statistics import Estimate, paired_difference

_MAX_CHANGED_ROWS = 100
_ROUNDING_IN_A_LOSS = 1e-4  # by which two engines may steadily differ on the same weights
# Whether a changed reply got better or worse goes by the first of its scores that differs, with these last.
_LEAST_TELLING = ("right_function", "right_arguments", "missed_call", "false_call")


def compare(first: Mapping[str, SetResult], second: Mapping[str, SetResult]) -> dict[str, Any]:
    """Returns how the first model's results differ from the second's, on the rows that both have.

    `agreement` is the share of equal replies, and `differences` has each score of the first less that of the second.
    `changed` counts the replies that differ, and lists the first hundred, with those that got worse first.
    """
    paired = list(_paired_outcomes(first, second))
    changes = [(name, ours, theirs) for name, ours, theirs in paired if not are_equal(ours, theirs)]
    by_verdict: dict[str | None, list[tuple[str, Outcome, Outcome]]] = {WORSE: [], BETTER: [], None: []}
    for name, ours, theirs in changes:
        by_verdict[_change_in(ours, theirs)].append((name, ours, theirs))

    listed: list[dict[str, Any]] = []
    for verdict, verdict_changes in by_verdict.items():
        for name, ours, theirs in verdict_changes[: _MAX_CHANGED_ROWS - len(listed)]:
            listed.append({"set": name} | _side_by_side(ours, theirs) | {"change": verdict})
    return {
        "agreement": 1 - len(changes) / len(paired) if paired else None,
        "differences": _differences(first, second),
        "changed": {
            "replies": len(changes),
            "of": len(paired),
            BETTER: len(by_verdict[BETTER]),
            WORSE: len(by_verdict[WORSE]),
            "rows": listed,
        },
    }


def with_comparison(evaluation: Evaluation, other: Evaluation, name: str) -> dict[str, Any]:
    """Returns an evaluation's scores with those of the model `name` and the differences, over all sets and for each."""
    scores = evaluation.scores | {"against": {"name": name} | other.scores} | compare(evaluation.sets, other.sets)
    scores["sets"] = {}
    for set_name, set_scores in evaluation.scores.get("sets", {}).items():
        comparison = compare({set_name: evaluation.sets[set_name]}, {set_name: other.sets[set_name]})
        against = {"name": name} | other.scores["sets"][set_name]
        scores["sets"][set_name] = set_scores | {"against": against} | comparison
    return scores


def main_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the number of examples and each score that an evaluation has, without its intervals and details."""
    keys = ["examples", *keys_to_show(scores), *scores["metrics"]]
    return {key: scores[key] for key in keys if scores[key] is not None and key != "perplexity"}


def kept_results(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a run keeps of an evaluation: its main scores, and any comparison without the rows that changed."""
    kept = main_scores(scores)
    if "against" in scores:
        kept["against"] = {"name": scores["against"]["name"]} | main_scores(scores["against"])
        kept["agreement"] = scores["agreement"]
        kept["differences"] = scores["differences"]
        kept["changed"] = {key: value for key, value in scores["changed"].items() if key != "rows"}
    return kept


def predictions_side_by_side(first: Evaluation, second: Evaluation) -> Iterator[dict[str, Any]]:
    """Yields the first model's lines for `--predictions`, with the second's reply and scores where it has them."""
    theirs_by_key = _by_key(second.sets)
    for key, ours in _by_key(first.sets).items():
        line = {"set": key[0]}
        if theirs := theirs_by_key.get(key):
            yield line | _side_by_side(ours, theirs) | {"agrees": are_equal(ours, theirs)}
        else:
            yield line | ours.describe()


def are_equal(first: Outcome, second: Outcome) -> bool:
    """Returns whether two replies say the same and make the same calls, in every turn.

    Two that were cut may differ in length.
    """
    first_text = first.reply.content.strip()
    second_text = second.reply.content.strip()
    if first.reply.calls != second.reply.calls or first.earlier_turns != second.earlier_turns:
        return False
    if first.is_cut and second.is_cut:
        return first_text.startswith(second_text) or second_text.startswith(first_text)
    return first_text == second_text and first.is_cut == second.is_cut


def verdict_on(key: str, difference: Estimate) -> str:
    """Returns whether a difference in the score `key` is for the better, for the worse, or within noise."""
    if difference.low is None or difference.high is None or difference.low <= 0 <= difference.high:
        return NOISE
    if key == "loss" and abs(difference.mean) < _ROUNDING_IN_A_LOSS:
        return NOISE
    return BETTER if (difference.mean < 0) == name_of(key).is_lower_better else WORSE


def _by_key(sets: Mapping[str, SetResult]) -> dict[tuple[Any, ...], Outcome]:
    return {
        (name, outcome.row, outcome.turn, outcome.sample): outcome
        for name, result in sets.items()
        for outcome in result.outcomes
    }


def _paired_outcomes(
    first: Mapping[str, SetResult], second: Mapping[str, SetResult]
) -> Iterator[tuple[str, Outcome, Outcome]]:
    """Yields the set's name and both outcomes, for each question that both models were asked."""
    theirs_by_key = _by_key(second)
    for key, ours in _by_key(first).items():
        if key in theirs_by_key:
            yield key[0], ours, theirs_by_key[key]


def _rows_in(sets: Mapping[str, SetResult]) -> set[Hashable]:
    rows: set[Hashable] = set()
    for name, result in sets.items():
        rows.update((name, outcome.row) for outcome in result.outcomes)
        rows.update((name, row) for row in result.losses)
    return rows


def _differences(first: Mapping[str, SetResult], second: Mapping[str, SetResult]) -> dict[str, dict[str, Any]]:
    """Returns the paired difference of each score that both models have."""
    shared_rows = _rows_in(first) & _rows_in(second)
    second_measures = measures_of(second)
    differences = {}
    for key, ours in measures_of(first).items():
        if key not in second_measures:
            continue
        theirs = second_measures[key]
        rows = _rows_with_equal_targets(first, second) if key == "loss" else shared_rows
        ours = ours.on(rows)
        theirs = theirs.on(rows)
        if ours.by_row and theirs.by_row:
            difference = paired_difference(ours, theirs)
            differences[key] = difference._asdict() | {"verdict": verdict_on(key, difference)}
    return differences


def _rows_with_equal_targets(first: Mapping[str, SetResult], second: Mapping[str, SetResult]) -> set[Hashable]:
    """Returns the rows whose two losses are over the same tokens. With different tokenizers, there are none."""
    return {
        (name, row)
        for name, result in first.items()
        for row, loss in result.losses.items()
        if row in second[name].losses and second[name].losses[row].spelling == loss.spelling
    }


def _change_in(ours: Outcome, theirs: Outcome) -> str | None:
    """Returns whether our reply scores better or worse than theirs, or None if they score the same."""
    for key in sorted(ours.scores, key=lambda key: key in _LEAST_TELLING):
        our_score = ours.scores[key]
        their_score = theirs.scores.get(key)
        if our_score is not None and their_score is not None and our_score != their_score:
            return BETTER if (our_score < their_score) == name_of(key).is_lower_better else WORSE
    return None


def _side_by_side(ours: Outcome, theirs: Outcome) -> dict[str, Any]:
    """Returns our line for `--predictions`, with what is particular to the other model's under `against_` keys."""
    shared_keys = ("file", "line", "turn", "sample", "prompt", "expected", "expected_calls")
    their_line = {f"against_{key}": value for key, value in theirs.describe().items() if key not in shared_keys}
    return ours.describe() | their_line
