"""Defines the types of value that settings take, such as counts, durations and sizes, and parses them."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

COLUMN_FIELD = re.compile(r"\{(\w[\w ./-]*)\}")  # in a setting, it stands for a row's cell


class Section(BaseModel):
    """A group of settings, frozen, in which an unknown key is refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def _number(value: Any) -> Any:
    """Converts text to a number, since YAML reads `1e6` as text. Refuses a bool, since Python takes `true` for 1."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    return value


def with_numbers(value: Any) -> Any:
    """Converts text such as `1e6` to numbers throughout a free-form section, where no type says that it is one."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    if isinstance(value, str) and re.fullmatch(r"\d+\.?\d*[eE][-+]?\d+", value):
        return float(value)
    return value


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def seconds(duration: str) -> float:
    """Returns the seconds in a duration such as `15m`. Raises ValueError if it is zero or isn't a duration."""
    match = re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h|d)", duration.strip().lower())
    if not match or not float(match[1]):
        raise ValueError("should be a duration such as 30s, 15m or 2h")
    number, unit = match.groups()
    seconds_per_unit = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    return float(number) * seconds_per_unit[unit[0]]


def size_in_bytes(text: str) -> int:
    """Returns the bytes in a size such as `14GiB` or `2TB`. Raises ValueError if it is zero or isn't a size."""
    match = re.fullmatch(r"(\d+\.?\d*) ?([MGT])(I?)B", text.strip().upper())
    if not match or not float(match[1]):
        raise ValueError("should be a size such as 14GiB")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    exponent = "MGT".index(prefix) + 2
    return int(float(number) * base**exponent)


def step_range(text: str) -> range:
    """Returns the steps that `120` or `120-130` names, both ends included. Raises ValueError for anything else."""
    if match := re.fullmatch(r"(\d+)(?: ?- ?(\d+))?", text.strip()):
        first = int(match[1])
        last = int(match[2] or match[1])
        if 0 < first <= last:
            return range(first, last + 1)
    raise ValueError("should be a step or a range of steps such as 120-130")


def _checked_by(parse: Callable[[str], object]) -> AfterValidator:
    """Returns a validator that checks that a setting parses, and leaves it as it was typed."""

    def check(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check)


def listed(value: Any) -> Any:
    """Returns a list or a tuple as it is, and any other value in a list of its own."""
    return value if isinstance(value, list | tuple) else [value]


def names(value: Any) -> Any:
    """Returns a list of names, from a list, a single value, or text with commas."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    return listed(value)


Auto = Literal["auto"]
Text = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True), BeforeValidator(_path_as_text)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_number)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Duration = Annotated[Text, _checked_by(seconds)]
StepRange = Annotated[Text, _checked_by(step_range)]
Size = Annotated[Text, _checked_by(size_in_bytes)]
