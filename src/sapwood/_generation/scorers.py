"""Scorers: the built-in ones, and users' functions, which are called as TRL calls a reward function."""

import importlib
import inspect
import json
import math
import re
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import partial, reduce
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from sapwood._config.scorers import GivenFunction, is_importable
from sapwood._errors import Refused, SapwoodError, first_line
from sapwood._generation.calls import calls_in
from sapwood._generation.questions import Answer
from sapwood._hashing import digest

Scores = list[float | None]  # nothing, for an answer that the scorer doesn't apply to
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)")
_FENCED = re.compile(r"```(?:json)?\s*(.*?)```", re.DOTALL | re.IGNORECASE)


def exact_match(reply: str, expected: str) -> bool:
    same_calls = tool_call(reply, expected)
    return reply == expected if same_calls is None else same_calls


def final_number(reply: str, expected: str) -> bool | None:
    def last(text: str) -> Decimal | None:
        numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
        return Decimal(re.sub("[$,]", "", numbers[-1])) if numbers else None

    return None if last(expected) is None else last(reply) == last(expected)


def valid_json(reply: str, expected: str) -> bool:
    """After any reasoning, and perhaps in a code fence."""
    text = reply.rpartition("</think>")[2].strip()
    try:
        json.loads(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text, parse_constant=int)  # no NaN in JSON
    except (ValueError, RecursionError):
        return False
    return True


def tool_call(reply: str, expected: str) -> bool | None:
    calls = calls_in(expected)
    return calls_in(reply) == calls if calls else None


_BUILT_IN = {scorer.__name__: scorer for scorer in (exact_match, final_number, valid_json, tool_call)}


class Scorers:
    """Loads users' code when it is made, so that a wrong name is refused before any weights load."""

    def __init__(self, named: Mapping[str, str]) -> None:
        self._scorers: dict[str, Callable[[Sequence[Answer]], Scores]] = {
            title: partial(_built_in, name) if name in _BUILT_IN else partial(_users, name, _function(name))
            for title, name in named.items()
        }

    def scores(self, answers: Sequence[Answer]) -> dict[str, Scores]:
        return {title: scorer(answers) if answers else [] for title, scorer in self._scorers.items()}


def mean_of(scores: Sequence[float | None]) -> float | None:
    given = [score for score in scores if score is not None]
    return sum(given) / len(given) if given else None


def _built_in(name: str, answers: Sequence[Answer]) -> Scores:
    found = (_BUILT_IN[name](answer.text, answer.question.expected) for answer in answers)
    return [None if score is None else float(score) for score in found]


def _function(name: str) -> Callable[..., Any]:
    if isinstance(name, GivenFunction):
        return name.function
    if not is_importable(name):
        raise Refused(f"The scorer {name} was given in Python, and can't be found by name. Give eval.metrics again.")
    place, _, attributes = name.rpartition(":")
    try:
        module = _from_file(Path(place).expanduser()) if place.endswith(".py") else importlib.import_module(place)
        function: Any = reduce(getattr, attributes.split("."), module)
    except Exception as error:
        raise Refused(f"The scorer {name} can't be loaded: {_described(error)}") from None
    if not callable(function):
        raise Refused(f"The scorer {name} isn't a function.")
    return function


def _from_file(file: Path) -> Any:
    """As a script can, it may import the modules beside it."""
    spec: Any = spec_from_file_location(f"{file.stem}_{digest(file.absolute())[:8]}", file)
    sys.modules[spec.name] = module = module_from_spec(spec)
    sys.path += [folder for folder in [str(file.absolute().parent)] if folder not in sys.path]
    spec.loader.exec_module(module)
    return module


def _users(name: str, function: Callable[..., Any], answers: Sequence[Answer]) -> Scores:
    keywords, parameters = _keywords(answers), inspect.signature(function).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        keywords = {key: values for key, values in keywords.items() if key in parameters}
    try:
        scores = [None if score is None else float(score) for score in function(**keywords)]
    except Exception as error:
        raise SapwoodError(
            f"The scorer {name} should give a number or None for each completion, but: {_described(error)}"
        ) from None
    if len(scores) != len(answers):
        raise SapwoodError(f"The scorer {name} gave {len(scores):,} scores for {len(answers):,} completions.")
    return [score if score is not None and math.isfinite(score) else None for score in scores]


def _keywords(answers: Sequence[Answer]) -> dict[str, list[Any]]:
    """Where a prompt is a list of messages, so is its completion."""
    rows = [answer.question.original for answer in answers if answer.question.original]
    names = dict.fromkeys(name for row in rows for name in row.columns)
    return {name: [row.columns.get(name) for row in rows] for name in names} | {
        "prompts": [row.prompt for row in rows],
        "completions": [
            answer.text if isinstance(row.prompt, str) else [{"role": "assistant", "content": answer.text}]
            for row, answer in zip(rows, answers, strict=True)
        ],
        "completion_ids": [answer.tokens for answer in answers],
    }


def _described(error: Exception) -> str:
    frames = [
        one
        for one in traceback.extract_tb(error.__traceback__)
        if one.filename != __file__ and "importlib" not in one.filename
    ]
    where = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {first_line(error)}{where}"
