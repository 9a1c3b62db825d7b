"""The kinds of value that settings take."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """A group of settings, frozen, in which an unknown key is refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def _number(value: Any) -> Any:
    """YAML reads `1e6` as text, and Python takes `true` for 1."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    return value


def with_numbers(value: Any) -> Any:
    """For a free-form section, in which no type says that the text `1e6` is a number."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+\.?\d*[eE][-+]?\d+", value) else value


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def seconds(duration: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h|d)", duration.strip().lower())
    if not match or not float(match[1]):
        raise ValueError("should be a duration such as 30s, 15m or 2h")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2][0]]


def size_in_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) ?([MGT])(I?)B", text.strip().upper())
    if not match or not float(match[1]):
        raise ValueError("should be a size such as 14GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("MGT".index(match[2]) + 2))


def step_range(text: str) -> range:
    match = re.fullmatch(r"(\d+)(?: ?- ?(\d+))?", text.strip())
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise ValueError("should be a step or a range of steps such as 120-130")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _text_for(parse: Callable[[str], object]) -> AfterValidator:
    """The setting stays as it was typed, once it is known to parse."""
    return AfterValidator(lambda text: (parse(text), text)[1])


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def names(value: Any) -> Any:
    """A list, or text with commas."""
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else listed(value)


Auto = Literal["auto"]
Text = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True), BeforeValidator(_path_as_text)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_number)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Duration = Annotated[Text, _text_for(seconds)]
StepRange = Annotated[Text, _text_for(step_range)]
Size = Annotated[Text, _text_for(size_in_bytes)]
