"""Forms: recognises what a row's columns mean, and makes a record of it."""

import re
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any

from sapwood._config.schema import Columns
from sapwood._data.messages import link_calls, lower_keys, read_messages, read_tools, structured
from sapwood._data.records import BadRow, Chat, Message, Pair, Record, Text, Tokens, as_text
from sapwood._errors import did_you_mean

Fields = dict[str, Any]
Form = Callable[[Fields, Columns], Record]

_FIELD = re.compile(r"\{(\w[\w ./-]*)\}")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "input", "query")
_RESPONSES = ("completion", "output", "response", "answer")
# Beside a `text` column, these suggest that the text is a question and not a document.
_LABELS = (*_RESPONSES, "label", "labels", "category", "class", "intent", "sentiment", "target", "summary")
_IGNORED_LABEL = -100


def to_record(row: Any, columns: Columns) -> Record:
    fields = lower_keys(row, "the row")
    return _form(tuple(fields), columns)(fields, columns)


def is_header(cells: list[str], columns: Columns) -> bool:
    try:
        return bool(_form(tuple(cell.strip().casefold() for cell in cells), columns))
    except BadRow:
        return False


@lru_cache(maxsize=256)
def _form(names: tuple[str, ...], columns: Columns) -> Form:
    listing = ", ".join(name[:40] for name in names[:20])
    if patterns := [pattern for pattern in (columns.prompt, columns.response, columns.text) if pattern]:
        for name in (name for pattern in patterns for name in _FIELD.findall(pattern) or [pattern]):
            if name.strip().casefold() not in names:
                raise BadRow(f'no column "{name}"{did_you_mean(name, names)}; the columns are {listing}')
        return _named_text if columns.text else _named_exchange
    if "input_ids" in names:
        return _tokens
    if "chosen" in names and "rejected" in names:
        return _pair
    if conversation := _among(_CONVERSATIONS, names):
        return partial(_conversation, conversation)
    responses = [name for name in _RESPONSES if name in names]
    if _among(_PROMPTS, names) and len(responses) == 1:
        return partial(_exchange, responses[0])
    if "text" in names and not _among(_LABELS, names):
        return _text
    first, last = (names[0][:40], names[-1][:40]) if names else ("COLUMN", "COLUMN")
    exchange = f"data.prompt={first} data.response={last}, or " if len(names) > 1 else ""
    raise BadRow(
        f"it's unclear what to train on in the columns {listing}; say which, as in {exchange}data.text={first}"
    )


def _among(candidates: Collection[str], names: Collection[str]) -> str | None:
    return next((name for name in candidates if name in names), None)


def _fill(pattern: str, fields: Fields, what: str) -> str:
    names = _FIELD.findall(pattern)
    cells = {name: as_text(fields[name.strip().casefold()]) for name in names or [pattern]}
    if not any(cell.strip() for cell in cells.values()):
        raise BadRow(f"the {what} is empty")
    return _FIELD.sub(lambda match: cells[match[1]], pattern) if names else cells[pattern]


def _text(fields: Fields, columns: Columns) -> Text:
    return Text(_fill("text", fields, "text"))


def _named_text(fields: Fields, columns: Columns) -> Text:
    return Text(_fill(columns.text or "", fields, "text"))


def _named_exchange(fields: Fields, columns: Columns) -> Chat:
    def turns(pattern: str, role: str, what: str) -> list[Message]:
        cell = fields.get(pattern.strip().casefold())
        return _turns(cell if _is_messages(cell) else _fill(pattern, fields, what), role, what)

    messages = turns(columns.prompt or "", "user", "prompt") + turns(columns.response or "", "assistant", "response")
    return _chat(messages, fields, columns, from_columns=len(messages) == 2)


def _conversation(name: str, fields: Fields, columns: Columns) -> Chat:
    return _chat(read_messages(fields[name]), fields, columns)


def _exchange(name: str, fields: Fields, columns: Columns) -> Chat:
    prompt = _prompt(fields)
    if not prompt:
        raise BadRow("the prompt is empty")
    messages = _untrained(prompt) if _is_messages(fields.get("prompt")) else prompt
    messages = messages + _turns(fields[name], "assistant", "response")
    return _chat(messages, fields, columns, from_columns=len(messages) == 2)


def _pair(fields: Fields, columns: Columns) -> Pair:
    sides = [_turns(fields[name], "assistant", f"{name} reply") for name in ("chosen", "rejected")]
    if sides[0][0]["role"] == "assistant":  # otherwise each side is the whole conversation
        conversation = _among(_CONVERSATIONS, fields)
        prompt = read_messages(fields[conversation]) if conversation else _prompt(fields)
        if not prompt:
            raise BadRow("the pair has no prompt")
        sides = [prompt + side for side in sides]
    shared = next((index for index, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), min(map(len, sides)) - 1)
    chosen, rejected = (
        _chat(_untrained(side[:shared]) + side[shared:], fields, columns, from_columns=len(side) == 2) for side in sides
    )
    return Pair(chosen, rejected)


def _prompt(fields: Fields) -> list[Message]:
    """Alpaca's `history` and `input` are part of it."""
    name = _among(_PROMPTS, fields)
    if name is None:
        return []
    if _is_messages(fields[name]):
        return read_messages(fields[name])
    history = structured(fields.get("history") or [])
    if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
        raise BadRow("the history isn't a list of [question, answer] pairs")
    parts = [as_text(fields.get(key)) for key in dict.fromkeys([name, "input", "context"])]
    question = "\n\n".join(part for part in parts if part.strip())
    texts = [as_text(text) for turn in history for text in turn] + [question]
    turns = [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]
    return read_messages(turns) if question else []


def _is_messages(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(re.match(r'\s*\[\s*\{\s*"(role|from|content)"', cell) and re.search(r'"(role|from)"', cell))
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, dict) and ({"role", "content"} <= first.keys() or {"from", "value"} <= first.keys())


def _turns(cell: Any, role: str, what: str) -> list[Message]:
    if _is_messages(cell) or (isinstance(cell, list) and cell and isinstance(cell[0], dict) and "role" in cell[0]):
        return read_messages(cell)
    if not as_text(cell).strip():
        raise BadRow(f"the {what} is empty")
    return [{"role": role, "content": as_text(cell)}]


def _untrained(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _chat(messages: list[Message], fields: Fields, columns: Columns, from_columns: bool = False) -> Chat:
    system = as_text(fields.get("system") or fields.get("system_prompt")) or columns.system
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return Chat(link_calls(messages), read_tools(fields.get("tools") or fields.get("functions")), from_columns)


def _tokens(fields: Fields, columns: Columns) -> Tokens:
    def numbers(name: str) -> list[int] | None:
        if fields.get(name) in (None, ""):
            return None
        values = structured(fields[name])
        if not (isinstance(values, list) and all(type(value) is int for value in values)):
            raise BadRow(f"{name} isn't a list of whole numbers")
        return values

    ids, labels, mask = numbers("input_ids") or [], numbers("labels"), numbers("attention_mask")
    if any(other is not None and len(other) != len(ids) for other in (labels, mask)):
        raise BadRow("labels or attention_mask isn't as long as input_ids")
    kept = [index for index in range(len(ids)) if mask is None or mask[index]]
    if labels is None:
        return Tokens([ids[index] for index in kept], None)
    if any(labels[index] not in (ids[index], _IGNORED_LABEL) for index in kept):
        raise BadRow(f"a label is neither its token nor {_IGNORED_LABEL} (labels aren't shifted)")
    return Tokens([ids[index] for index in kept], [labels[index] != _IGNORED_LABEL for index in kept])
