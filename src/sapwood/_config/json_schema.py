"""Reads the value of `sampling.json_schema`, which may be a mapping, a file, or a schema typed on a command line."""

import json
import os
from collections.abc import Mapping
from typing import Any

import yaml

from sapwood import _files
from sapwood._config.strict_yaml import StrictLoader
from sapwood._errors import first_line

MAX_SCHEMA_CHARACTERS = 200_000
_MAX_FILE_BYTES = 10 * MAX_SCHEMA_CHARACTERS  # since a file may be mostly indentation


def as_json_text(given: Any) -> str:
    """Returns a schema as JSON text, with its keys in their order. Raises ValueError, with what follows "but"."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = _parse(given)
    elif isinstance(given, str | os.PathLike):
        given = _parse(_read(os.fspath(given)))
    if not isinstance(given, Mapping):
        raise ValueError("should be a JSON schema, which is an object, or a file that holds one, or {column}")
    try:
        return json.dumps(dict(given), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"isn't JSON: {first_line(error)}") from None


def _read(name: str) -> bytes:
    try:
        with _files.path_of(name).open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"that file can't be read: {error.strerror}. A column is written as {{column}}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"that file is over the limit of {_MAX_FILE_BYTES:,} bytes")
    return content


def _parse(text: str | bytes) -> Any:
    """Parses JSON, or a mapping that was typed without quotes, as other settings' are."""
    try:
        if isinstance(text, str) and '"' not in text:
            return yaml.load(text, StrictLoader)
        return json.loads(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"that isn't JSON: {first_line(error)}") from None
