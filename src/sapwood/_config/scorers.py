"""How a config names a scorer: a built-in's name, `FILE.py:FUNCTION`, `MODULE:FUNCTION`, or the function itself."""

import os
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

BUILT_IN = ("exact_match", "final_number", "valid_json", "tool_call")


class GivenFunction(str):
    """A function that was given in Python. It is stored as its name."""

    function: Callable[..., Any]


def _named(value: Any) -> str:
    if callable(value):
        owner = value if hasattr(value, "__qualname__") else getattr(value, "func", type(value))
        name = GivenFunction(f"{owner.__module__}:{owner.__qualname__}")
        name.function = value
        return name
    if not isinstance(value, str) or not (value in BUILT_IN or all(value.rpartition(":"))):
        raise ValueError(f"should be {', '.join(map(repr, BUILT_IN))}, FILE.py:FUNCTION or MODULE:FUNCTION")
    return value


Scorer = Annotated[str, PlainValidator(_named), PlainSerializer(str)]


def title_of(scorer: str) -> str:
    return scorer.rpartition(":")[2].rpartition(".")[2]


def is_importable(scorer: str) -> bool:
    """Whether another process can find it by its name."""
    return not scorer.startswith("__main__:") and "<" not in scorer.rpartition(":")[2]


def with_absolute_path(scorer: str) -> str:
    place, _, function = scorer.rpartition(":")
    return f"{os.path.abspath(os.path.expanduser(place))}:{function}" if place.endswith(".py") else scorer
