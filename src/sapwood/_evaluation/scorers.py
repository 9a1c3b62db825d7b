"""Scorers, which give each answer a number: the built-in ones, and users' functions.

A user's function is called as TRL calls a reward function. A scorer's title is the name under which it is reported.
"""

import inspect
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

from sapwood._config.scorers import JUDGE
from sapwood._errors import UsersCodeFailed
from sapwood._evaluation.final_answers import have_the_same_value
from sapwood._evaluation.judge.scorer import Judge
from sapwood._evaluation.questions import Answer
from sapwood._user_code import USERS_ERRORS, Outcome, accepted, call_with_timeout, described, load_function

Scores = list[float | None]  # a score for each answer, or None where the scorer doesn't apply
_FENCED = re.compile(r"```(?:json)?\s*(.*?)```", re.DOTALL | re.IGNORECASE)


def exact_match(answer: Answer) -> bool:
    """Returns whether an answer has the expected text or, where tool calls are expected, makes those calls."""
    has_same_calls = tool_call(answer)
    if has_same_calls is not None:
        return has_same_calls
    return answer.text == answer.question.expected


def final_number(answer: Answer) -> bool | None:
    """Returns whether an answer ends on the expected value, or None if the expected text has no value."""
    return have_the_same_value(answer.reply.content, answer.question.expected)


def valid_json(answer: Answer) -> bool:
    """Returns whether an answer is valid JSON, which may be inside a code fence."""
    fenced = _FENCED.fullmatch(answer.text)
    text = fenced[1] if fenced else answer.text
    try:
        json.loads(text, parse_constant=int)  # JSON has no NaN, and `int` raises an error for it
    except (ValueError, RecursionError):
        return False
    return True


def tool_call(answer: Answer) -> bool | None:
    """Returns whether an answer makes the expected tool calls, in any order, or None if none are expected."""
    expected = answer.question.expected_calls
    made = answer.reply.calls
    if not expected:
        return None
    return len(made) == len(expected) and all(made.count(call) == expected.count(call) for call in expected)


_BUILT_IN = {scorer.__name__: scorer for scorer in (exact_match, final_number, valid_json, tool_call)}


class ScorerFailed(Exception):
    """A user's scorer has failed. `title` says which one, and the message says why in a line."""

    def __init__(self, title: str, cause: str) -> None:
        super().__init__(cause)
        self.title = title


class UsersScorer(NamedTuple):
    """A user's function, which takes the keyword arguments that TRL gives a reward function."""

    function: Callable[..., Any]


Scorer = Callable[[Sequence[Answer]], Scores] | UsersScorer


def load_scorer(name: str) -> Scorer:
    """Returns the built-in scorer with this name, or else loads the user's function that it names."""
    if name in _BUILT_IN:
        return partial(_run_built_in, name)
    return UsersScorer(load_function(name))


def score(
    scorers: Mapping[str, Scorer],
    answers: Sequence[Answer],
    keywords: Mapping[str, Any] | None = None,
    seconds: float | None = None,
) -> dict[str, Scores]:
    """Returns each scorer's scores, by its title. Raises `ScorerFailed` if a user's function fails.

    Users' functions also get the `keywords`, and have `seconds` to return. The async ones run together.
    """
    functions = {title: scorer.function for title, scorer in scorers.items() if isinstance(scorer, UsersScorer)}
    calls = [(function, _keywords_for(function, answers, keywords or {})) for function in functions.values()]
    outcomes = dict(zip(functions, call_with_timeout(calls, seconds), strict=True))

    scores_by_title = {}
    for title, scorer in scorers.items():
        if isinstance(scorer, UsersScorer):
            scores_by_title[title] = _to_scores(title, outcomes[title], len(answers))
        else:
            scores_by_title[title] = scorer(answers)
    return scores_by_title


class Scorers:
    """The scorers of an evaluation.

    Users' code is loaded when this is made, so that a wrong name is refused before any weights load.
    """

    def __init__(self, names_by_title: Mapping[str, str], judge: Judge | None = None) -> None:
        """`judge` is the scorer of that name, if it is among them."""
        self.judge = judge
        self._scorers: dict[str, Scorer] = {}
        for title, name in names_by_title.items():
            self._scorers[title] = judge if judge and name == JUDGE else load_scorer(name)

    def scores(self, answers: Sequence[Answer]) -> dict[str, Scores]:
        """Returns each scorer's scores, by its title. A score that isn't finite becomes None."""
        if not answers:
            return {title: [] for title in self._scorers}
        try:
            scores_by_title = score(self._scorers, answers)
        except ScorerFailed as failure:
            raise UsersCodeFailed(f"The scorer {failure.title} failed: {failure}") from None
        return {title: list(map(_finite_or_none, scores)) for title, scores in scores_by_title.items()}


def _finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def mean_of(scores: Sequence[float | None]) -> float | None:
    """Returns the mean of the scores that aren't None, or None if there are none."""
    values = [value for value in scores if value is not None]
    return sum(values) / len(values) if values else None


def _run_built_in(name: str, answers: Sequence[Answer]) -> Scores:
    verdicts = map(_BUILT_IN[name], answers)
    return [None if is_right is None else float(is_right) for is_right in verdicts]


def _to_scores(title: str, outcome: Outcome, count: int) -> Scores:
    """Returns the `count` scores that a user's function gave. Raises `ScorerFailed` if it failed to give them."""
    try:
        result = outcome.result()
        if isinstance(result, Iterator):
            result = list(result)  # a generator's code runs only now
    except USERS_ERRORS as error:
        raise ScorerFailed(title, described(error)) from None
    try:
        # Iterating over these would give keys or letters, and not scores.
        if isinstance(result, Mapping | Set | str | bytes) or hasattr(result, "columns"):
            raise TypeError
        scores = [None if value is None else float(value) for value in result]
    except OverflowError:
        raise ScorerFailed(title, "it gave a number that is too large for a float") from None
    except (TypeError, ValueError):
        raise ScorerFailed(title, f"it gave {str(result)[:60]}, and not a number or None for each completion") from None
    if len(scores) != count:
        raise ScorerFailed(title, f"it gave {len(scores):,} scores for {count:,} completions")
    return scores


def _keywords_for(
    function: Callable[..., Any], answers: Sequence[Answer], extra_keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns those of TRL's keyword arguments that a user's function accepts.

    They are the rows' columns, `prompts`, `completions` and `completion_ids`. Where a prompt is a list of messages, so
    is its completion. Only a function that has a parameter named `replies` gets the parsed replies.
    """
    rows = [answer.question.original for answer in answers if answer.question.original]
    column_names = dict.fromkeys(name for row in rows for name in row.columns)
    keywords = {}
    for name in column_names:
        keywords[name] = [row.columns.get(name) for row in rows]
    if "replies" in inspect.signature(function).parameters:
        keywords.setdefault("replies", [answer.reply.message() for answer in answers])
    keywords["prompts"] = [row.prompt for row in rows]
    keywords["completions"] = [
        answer.completion if isinstance(row.prompt, str) else list(answer.messages)
        for row, answer in zip(rows, answers, strict=True)
    ]
    keywords["completion_ids"] = [answer.tokens for answer in answers]
    return accepted(function, keywords | dict(extra_keywords))
