"""Applies `data.transform`, the user's function, to a file's rows before they are made into records."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from sapwood._config.given_rows import as_json
from sapwood._console import count, say
from sapwood._data.read.containers import Row
from sapwood._data.read.headers import IsHeader
from sapwood._data.read.sources import Part
from sapwood._data.records import BadRow, Text, TokenDocument
from sapwood._errors import Refused
from sapwood._user_code import USERS_ERRORS, described, load_function


class Transform:
    """The user's function from a row to another row. A row on which it fails is a bad row like any other."""

    def __init__(self, name: str) -> None:
        self._function = load_function(name)

    def __call__(self, row: Any) -> dict[str, Any] | BadRow | None:
        """Returns the transformed row, why there is none, or None if the function drops the row."""
        if isinstance(row, BadRow):
            return row
        if isinstance(row, Text):
            raise Refused("data.transform takes rows, and a plain text file has none. Save it as JSONL.")
        if isinstance(row, TokenDocument):
            raise Refused("data.transform takes rows, and packed tokens have none. Leave it out.")
        try:
            mapped = self._function(copy.copy(row))
        except USERS_ERRORS as error:
            return BadRow(f"data.transform raised {type(error).__name__}", described(error))
        if not isinstance(mapped, Mapping | None):
            return BadRow(f"data.transform gave a {type(mapped).__name__}, and should give a dict or None")
        return as_json(mapped)

    def kept_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yields what the function makes of each row that it doesn't drop."""
        for line, original in rows:
            row = self(original)
            if row is not None:
                yield line, row

    def apply_to_part(self, part: Part, limit: int | None, is_quiet: bool) -> Part:
        """Returns a part (a file, or a span of a data set) whose rows are transformed as they are read.

        The function may depend on any code or variable, so the part's identity includes a hash of what the function
        makes of it, up to `limit` rows. That takes a pass over the rows now.
        """

        def read(_: IsHeader, advance: Callable[[int], None]) -> Iterator[Row]:
            return self.kept_rows(_rows_of(part, advance))

        hasher = hashlib.sha256()
        kept = 0
        dropped = 0
        for line, original in _rows_of(part, lambda _: None):
            row = self(original)
            hasher.update(json.dumps([line, row], default=str).encode())
            if row is None:
                dropped += 1
            else:
                kept += 1
            if kept == limit:
                break
        if dropped and not is_quiet:
            say(f"data.transform dropped {count(dropped, 'row')} of {part.name}.")
        return replace(part, identity=(part.identity, hasher.hexdigest()), read=read)


def _rows_of(part: Part, advance: Callable[[int], None]) -> Iterator[Row]:
    """Returns a part's rows. Only the function knows the file's columns, so a table's header is its likeliest line."""
    return part.read(lambda _: False, advance)
