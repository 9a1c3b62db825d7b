"""Collects what is noticed in a file's rows as they are tokenized: bad rows, unused columns, notes and prompts."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sapwood._data.chat.chat_format import ChatFormat
from sapwood._data.read.fields import Account
from sapwood._data.records import BadRow

_BAD_ROWS_KEPT = 3  # for each cause
_HOPELESS_AFTER = 10_000  # rows
_MAX_UNUSED_NAMES = 200
_ABOUT_LENGTH = "data.max_length="  # which the cause of a row that is too long names


class PromptSettings(NamedTuple):
    """The system prompt and the template arguments of one chat."""

    system: str | None
    template_args: str  # in JSON


@dataclass
class Findings:
    """What was noticed in one file's rows. It is kept in the token store as JSON, under these names."""

    rows: int = 0
    truncated: int = 0
    notes: Counter[str] = field(default_factory=Counter)
    bad: Counter[str] = field(default_factory=Counter)  # rows by cause
    first_bad: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # by cause: line and detail
    unused: Counter[str] = field(default_factory=Counter)  # rows by the name of a column or key
    # The chats' first two different values, which is enough to tell whether all chats share one.
    systems: list[str | None] = field(default_factory=list)
    template_args: list[str | None] = field(default_factory=list)
    longest_reply: int = 0  # in tokens
    unmarked: int = 0  # the rows of packed tokens that neither an index nor an end or begin token sets apart

    @classmethod
    def from_json(cls, facts: dict[str, Any]) -> "Findings":
        """Returns the findings among the facts that a store keeps as JSON."""
        stored = {name: facts[name] for name in vars(cls()) if name in facts}
        for name in "notes", "bad", "unused":
            stored[name] = Counter(facts.get(name, {}))
        return cls(**stored)

    @property
    def is_hopeless(self) -> bool:
        """Whether so many rows were read, all of them bad, that the rest aren't worth reading."""
        return self.rows == _HOPELESS_AFTER == self.bad.total()

    @property
    def too_long(self) -> int:
        """How many of the bad rows are so only for their length."""
        return sum(rows for cause, rows in self.bad.items() if _ABOUT_LENGTH in cause)

    def reject(self, line: int, bad: BadRow) -> None:
        """Counts a bad row, and keeps its line and detail if it is among the first with its cause."""
        self.bad[bad.cause] += 1
        kept = self.first_bad.setdefault(bad.cause, [])
        kept[:] = sorted([*kept, (line, bad.detail)])[:_BAD_ROWS_KEPT]

    def note_fields(self, account: Account) -> None:
        """Counts one row's notes, and the columns and keys that it left unused."""
        self.notes.update(account.notes)
        for name in sorted(account.unused):
            has_room = name in self.unused or len(self.unused) < _MAX_UNUSED_NAMES
            self.unused[name if has_room else "others"] += 1

    def note_prompt_settings(self, settings: PromptSettings) -> None:
        """Keeps a chat's system prompt and template arguments, if they are among the first two different ones."""
        for seen, value in zip((self.systems, self.template_args), settings, strict=True):
            if len(seen) < 2 and value not in seen:
                seen.append(value)


def shared_format(files: Sequence[Findings]) -> ChatFormat:
    """Returns the system prompt and template arguments that all chats in these files share, and their longest reply."""
    system = _only({system for findings in files for system in findings.systems})
    arguments = _only({arguments for findings in files for arguments in findings.template_args})
    longest_reply = max((findings.longest_reply for findings in files), default=0)
    return ChatFormat(system, json.loads(arguments or "{}"), longest_reply)


def _only(values: set[str | None]) -> str | None:
    """Returns a set's value if it has exactly one, and otherwise None."""
    return values.pop() if len(values) == 1 else None
