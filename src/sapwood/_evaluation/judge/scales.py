"""The scales on which a judge gives its verdict. Whichever a rubric names, a verdict becomes a score from 0 to 1."""

import json
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sapwood._errors import Refused

_MAX_VERDICT = 100
_WORD_PAIRS = (("yes", "no"), ("true", "false"), ("pass", "fail"))
# It finds "1 to 5", "0-10", "1 (poor) to 5", "between 0 and 1" and "0 or 1", but not "1-2 sentences".
_RANGE = re.compile(
    r"""(?<![\w.-]) (?P<low>[01]) (?:\.0)? \s* (?:\([^()]{0,60}\)\s*)? (?:to|through|and|or|-|\u2013) \s*
    (?P<high>[1-9]\d*) (?:\.0)? (?![.,]?\d) (?!\s*(?:word|sentence|paragraph|line|character|token|bullet|step))""",
    re.IGNORECASE | re.VERBOSE,
)
_LABEL = r"(?:(?:final|overall|my|the)\s+)?(?:score|rating|grade|verdict|answer)(?:\s+(?:is|of))?\s*[:=]?\s*"
_MAX_VERDICT_CHARACTERS = 200  # at each end of a judge's answer, where its verdict is looked for


class Scale(ABC):
    """The verdicts that a judge may give."""

    @property
    @abstractmethod
    def wording(self) -> str:
        """The scale in words, which follow "Answer with"."""

    @property
    @abstractmethod
    def scores(self) -> dict[str, float]:
        """The score of each verdict that a judge can be restricted to."""

    @property
    @abstractmethod
    def json_schema(self) -> dict[str, Any]:
        """The JSON schema of a verdict."""

    @abstractmethod
    def _score_of(self, verdict: str) -> float | None:
        """Returns the score of a verdict in lower case, or None if it isn't on the scale."""

    @abstractmethod
    def _patterns(self) -> list[str]:
        """Returns the patterns that find a verdict at the start or the end of an answer, as their first group."""

    def read(self, answer: str) -> float | None:
        """Returns the score in a judge's answer, or None if it gives none, or two that differ.

        Only a verdict that opens or closes the answer counts. One in between may be a quote from the judged reply.
        """
        text = answer.rpartition("</think>")[2].strip().lower()
        text = text.removeprefix("```json").removeprefix("```").removesuffix("```")
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            return self._score_of(str(json.loads(text)["score"]).lower())

        if len(text) > 2 * _MAX_VERDICT_CHARACTERS:
            text = f"{text[:_MAX_VERDICT_CHARACTERS]} _ {text[-_MAX_VERDICT_CHARACTERS:]}"
        text = re.sub(r"[*#\[\]]", "", text).strip()
        matches = (re.search(pattern, text) for pattern in self._patterns())
        scores = {self._score_of(match[1]) for match in matches if match}
        return scores.pop() if len(scores) == 1 else None


@dataclass(frozen=True)
class NumberScale(Scale):
    """The numbers from `low`, which is the worst, to `high`."""

    low: int
    high: int

    @property
    def wording(self) -> str:
        return f"a number from {self.low} to {self.high}"

    @property
    def scores(self) -> dict[str, float]:
        return {str(number): self._rescaled(number) for number in range(self.low, self.high + 1)}

    @property
    def json_schema(self) -> dict[str, Any]:
        if self.high == 1:  # a rubric with this scale may ask for fractions
            return {"type": "number", "enum": [0, *(tenths / 10 for tenths in range(1, 10)), 1]}
        return {"type": "integer", "enum": list(range(self.low, self.high + 1))}

    def _rescaled(self, number: float) -> float:
        return (number - self.low) / (self.high - self.low)

    def _score_of(self, verdict: str) -> float | None:
        number = float(verdict)
        return self._rescaled(number) if self.low <= number <= self.high else None

    def _patterns(self) -> list[str]:
        number = r"(?<![\w.-])(\d+(?:\.\d+)?)"
        out_of = rf"\s*(?:/|out of)\s*{self.high}"
        verdict = rf"{number}(?:{out_of})?"
        return [
            rf"\A{verdict}\.?[ \t]*(?:\n|\Z)",  # alone on its line, since "1. " may begin a list
            rf"\A{_LABEL}{verdict}(?:[.,;]?[ \t]*(?:\n|\Z)|[.,;] | - )",
            rf"(?:\n|\b{_LABEL}){verdict}\.?\Z",
            rf"{number}{out_of}\.?\Z",
        ]


@dataclass(frozen=True)
class WordScale(Scale):
    """Two words, such as yes and no."""

    good: str
    bad: str

    @property
    def wording(self) -> str:
        return f"{self.good} or {self.bad}"

    @property
    def scores(self) -> dict[str, float]:
        return {self.good: 1.0, self.good.title(): 1.0, self.bad: 0.0, self.bad.title(): 0.0}

    @property
    def json_schema(self) -> dict[str, Any]:
        return {"type": "string", "enum": [self.good, self.bad]}

    def _score_of(self, verdict: str) -> float | None:
        return self.scores.get(verdict)

    def _patterns(self) -> list[str]:
        verdict = f"({self.good}|{self.bad})"
        return [rf"\A(?:{_LABEL})?{verdict}(?:[.,;:!\n]| - |\Z)", rf"(?:\n|\. |\b{_LABEL}){verdict}[.!]?\Z"]


def scale_in(rubric: str) -> Scale:
    """Returns the scale that a rubric's own words name, or 0 to 10 if they name none.

    Of several ranges the widest is the scale, and the others are its bands. Between that and a pair of words, the later
    one counts, since a rubric ends by saying how to answer.
    """
    scales_by_position: dict[int, Scale] = {}
    ranges = [match for match in _RANGE.finditer(rubric) if int(match["low"]) < int(match["high"]) <= _MAX_VERDICT]
    if ranges:
        widest = max(reversed(ranges), key=lambda match: int(match["high"]))
        scales_by_position[widest.start()] = NumberScale(int(widest["low"]), int(widest["high"]))
    for good, bad in _WORD_PAIRS:
        pair = rf"\b{good}\W{{0,2}}(?: or |/)\W{{0,2}}{bad}\b|\b{good}\W{{1,3}}if\b[^.]*\b{bad}\b"
        for match in re.finditer(pair, rubric, re.IGNORECASE):
            scales_by_position[match.start()] = WordScale(good, bad)
    if scales_by_position:
        return scales_by_position[max(scales_by_position)]

    if re.search(r"\d", rubric):  # they may describe a scale, which the default would contradict
        raise Refused(
            'judge.rubric has numbers, but no scale that Sapwood can read. Add one, such as "Answer yes or no" or '
            f'"Give a score from 1 to 5". It may start at 0 or 1, and end at {_MAX_VERDICT} at most.'
        )
    return NumberScale(0, 10)
