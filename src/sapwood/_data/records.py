"""Defines records, which are what a row says, whichever file format and column layout it came in.

A record is a document, a chat, a preference pair or token ids. The limits on a row are here too, with the JSON parsing
that keeps to them.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sapwood._console import printable
from sapwood._forest import Array
from sapwood._image import Image

MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
MAX_MESSAGES = 2048

Message = dict[str, Any]
IMAGE_MARK = "\ufdd2"  # a noncharacter; it stands in a message's content for each of the message's "images"
OPENING = "opening"  # the key for the start of a reply's content, if the prompt has already written it


class BadRow(Exception):
    """A row that can't be trained on. Rows are grouped by `cause`; `detail` is particular to one."""

    def __init__(self, cause: str, detail: str = "") -> None:
        self.cause = printable(cause)
        self.detail = printable(detail)
        super().__init__(f"{self.cause}: {self.detail}" if self.detail else self.cause)


TOO_LARGE = f"over the limit of {MAX_ROW_CHARACTERS:,} characters in a row"
TOO_DEEP = f"nested over the limit of {MAX_NESTING} levels"
NOT_UTF8 = "not UTF-8 text (save the file again with UTF-8 as its encoding)"


@dataclass(frozen=True)
class Text:
    """A document, or one piece of a long one."""

    text: str
    first: bool = True  # whether it starts its document
    last: bool = True  # whether it ends its document


@dataclass(frozen=True)
class Chat:
    """A conversation: its messages in OpenAI's form, and the tools on offer."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    from_columns: bool = False  # whether it is a prompt and a response, which need no template
    is_desirable: bool | None = None  # whether its last reply is good, if the row says
    template_args: Mapping[str, Any] = field(default_factory=dict)  # the row's arguments for the chat template

    @property
    def system(self) -> str | None:
        """The system prompt, if the chat starts with one."""
        first = self.messages[0]
        return first["content"] if first["role"] == "system" else None

    @property
    def images(self) -> list[Image]:
        """The images of all the messages, in order."""
        return [image for message in self.messages for image in message.get("images", ())]


@dataclass(frozen=True)
class Pair:
    """A preference pair: two chats that differ in their last replies."""

    chosen: Chat
    rejected: Chat


@dataclass(frozen=True)
class Tokens:
    """A row that came already tokenized."""

    ids: list[int]
    is_target: list[bool] | None  # None if the row has neither labels nor a mask


@dataclass(frozen=True, eq=False)
class TokenDocument:
    """A document from a file of packed tokens, or one piece of a long one. It has at least two tokens."""

    ids: Array  # of any integer type
    is_indexed: bool = False  # whether its file says where documents start, and so needs no end tokens
    other_cells: Mapping[str, Any] = field(default_factory=dict)  # of the row that it stood in


class Pickled(bytes):
    """A cell that holds a pickle. It is never loaded, since that could run any code."""


Record = Text | Chat | Pair | Tokens


class _TypedFloat(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 isn't trained as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> "_TypedFloat":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


JSON = json.JSONDecoder(parse_float=_TypedFloat)


def parse_json(text: str) -> Any:
    """Parses JSON text. Raises `BadRow` if it is malformed or nested too deeply."""
    try:
        value = JSON.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        place = f"column {error.colno}"
        if "\n" in text.strip():
            place = f"line {error.lineno}, {place}"
        raise BadRow("not JSON", f"{error.msg.lower().removesuffix(' at')} at {place}") from None
    except ValueError:
        raise BadRow("not JSON", "a number has thousands of digits") from None
    if text.count("[") + text.count("{") > MAX_NESTING:  # with fewer brackets, it can't be too deep
        check_nesting(value)
    return value


def check_nesting(value: Any) -> None:
    """Raises `BadRow` if a value's lists and objects are nested more than `MAX_NESTING` deep."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        collections = [item for item in level if isinstance(item, dict | list)]
        if not collections:
            return
        level = []
        for collection in collections:
            level.extend(collection.values() if isinstance(collection, dict) else collection)
    raise BadRow(TOO_DEEP)


def as_text(value: Any) -> str:
    """Returns a cell as it was typed: a number in its own spelling, a list or object as JSON, and None as no text."""
    if isinstance(value, _TypedFloat):
        return value.spelling
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        raise BadRow("holds bytes where text is expected")
    return "" if value is None else str(value)
