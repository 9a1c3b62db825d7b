"""Validates the settings that name code: scorers, which score a reply, and also rewards, tools, callbacks and losses.

A config gives a built-in scorer's name, `FILE.py:FUNCTION`, `MODULE:FUNCTION`, or the function itself.
"""

import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

BUILT_IN = ("exact_match", "final_number", "valid_json", "tool_call")
JUDGE = "judge"  # it isn't among those, so that a user's function may still have this name
NAMED_SCORERS = (*BUILT_IN, JUDGE)


class GivenFunction(str):
    """A function that was given in Python. It is stored as its name."""

    function: Callable[..., Any]


def _function(value: Any) -> str:
    """Validates a function or a function's name, and returns the name."""
    if callable(value):
        owner = value if hasattr(value, "__qualname__") else getattr(value, "func", type(value))
        name = GivenFunction(f"{owner.__module__}:{owner.__qualname__}")
        name.function = value
        return name
    if not isinstance(value, str) or not is_code(value):
        raise ValueError("should be FILE.py:FUNCTION or MODULE:FUNCTION")
    return value


def _scorer(value: Any) -> str:
    """Validates a built-in scorer's name, a function or a function's name, and returns the name."""
    is_function = callable(value) or (isinstance(value, str) and is_code(value))
    if not is_function and value not in NAMED_SCORERS:
        raise ValueError(f"should be {', '.join(map(repr, NAMED_SCORERS))}, FILE.py:FUNCTION or MODULE:FUNCTION")
    return value if value in NAMED_SCORERS else _function(value)


def _reward(value: Any) -> str:
    """Validates a scorer, or a reward model's folder or hub name, and returns the name."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    is_model = isinstance(value, str) and not value.endswith(".py") and ("/" in value or os.path.isdir(value))
    if is_model and not is_code(value):
        return value
    return _scorer(value)


Function = Annotated[str, PlainValidator(_function), PlainSerializer(str)]
Scorer = Annotated[str, PlainValidator(_scorer), PlainSerializer(str)]
Reward = Annotated[str, PlainValidator(_reward), PlainSerializer(str)]


def is_code(name: str) -> bool:
    """Returns whether a name has the form `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    place, _, function = name.rpartition(":")
    return bool(place and function)


def title_of(name: str) -> str:
    """Returns the short name that a score goes under: a function's own name, or the last part of a model's."""
    if is_code(name):
        qualified_name = name.rpartition(":")[2]
        return qualified_name.rpartition(".")[2]
    return os.path.basename(name.rstrip("/"))


def is_importable(name: str) -> bool:
    """Returns whether another process can find a function by this name."""
    return not name.startswith("__main__:") and "<" not in name.rpartition(":")[2]


def _users_file(module: str) -> str | None:
    """Returns the file of a loaded module that stands alone and isn't installed, which only its path finds again."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = file.startswith((sys.prefix + "/lib", sys.base_prefix + "/lib")) or "-packages" in file
    stands_alone = os.path.basename(file) == f"{module}.py"
    return file if stands_alone and not is_installed else None


def with_absolute_path(name: str) -> str:
    """Returns a name that finds the same function, or reward model, from any folder."""
    place, _, function = name.rpartition(":")
    if isinstance(name, GivenFunction) and is_importable(name):
        place = _users_file(place) or place
    if place.endswith(".py"):
        return f"{os.path.abspath(os.path.expanduser(place))}:{function}"
    is_folder = not place and name not in NAMED_SCORERS and os.path.isdir(os.path.expanduser(name))
    return os.path.abspath(os.path.expanduser(name)) if is_folder else name
