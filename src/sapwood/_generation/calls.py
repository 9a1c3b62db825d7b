"""Tool calls as a model writes them. Templates wrap them differently, but nearly all write each as a JSON object."""

import json
import re
from collections.abc import Iterator
from typing import Any

Call = dict[str, Any]


def calls_in(reply: str) -> list[Call]:
    """By name and parsed arguments, in order of name: ids, spacing and the order of parallel calls mean nothing."""
    return sorted(calls_as_written(reply), key=lambda call: json.dumps(call, sort_keys=True))


def calls_as_written(reply: str) -> list[Call]:
    return [*_as_json(text := reply.rpartition("</think>")[2]), *_as_tags(text)]


def _as_json(text: str) -> Iterator[Call]:
    end, decoder = 0, json.JSONDecoder()
    for opening in re.finditer(r'\{\s*"', text):
        try:
            found, stop = decoder.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            continue
        if opening.start() >= end and "name" in found and found.keys() & {"arguments", "parameters"}:
            end = stop
            yield {"name": found["name"], "arguments": _parsed(found.get("arguments", found.get("parameters")))}


def _as_tags(text: str) -> Iterator[Call]:
    """The form of Qwen's coding models."""
    for name, body in re.findall(r"(?s)<function=([^>]+)>(.*?)</function>", text):
        arguments = re.findall(r"(?s)<parameter=([^>]+)>\s*(.*?)\s*</parameter>", body)
        yield {"name": name, "arguments": {key: _parsed(value) for key, value in arguments} or _parsed(body)}


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
