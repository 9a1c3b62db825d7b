"""Reads rows as something other than replies to learn: as prompts to sample from, or as input for a scoring head."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from sapwood._config.data import Columns
from sapwood._data.chat.template import NO_TEMPLATE, Template
from sapwood._data.examples import STARTS_SEQUENCE, TARGET
from sapwood._data.read import forms
from sapwood._data.read.content_keys import chats_in, content_key
from sapwood._data.read.fields import Account, is_empty
from sapwood._data.records import BadRow, Chat, Pair, Record, Text, as_text
from sapwood._errors import did_you_mean
from sapwood._forest import Array
from sapwood._image import Image

_PROMPT_COLUMNS = ("prompt", "messages", "conversations")


class Rendered(NamedTuple):
    """One sequence as text, before it is tokenized."""

    text: str
    is_plain: bool = False  # no template has put the tokenizer's first tokens before it
    images: Sequence[Image] = ()


@dataclass(frozen=True)
class Task:
    """What a run makes of its rows. Unless it is the default, its `repr` is part of the token store's key."""

    kind: Literal["replies", "prompts", "classify", "reward"] = "replies"
    tools: str = "null"  # in JSON, the definitions that every prompt offers
    labels: tuple[str, ...] = ()
    padding: int | None = None  # transformers reads a head at the last token that isn't this

    @property
    def has_head(self) -> bool:
        """Whether the model scores a sequence with a head, as a classifier or a reward model does."""
        return self.kind in ("classify", "reward")

    @property
    def reads_whole_rows(self) -> bool:
        """Whether any column may decide what the model is asked, so that rows with the same tokens still differ."""
        return False

    def is_header(self, cells: list[str], columns: Columns) -> bool:
        """Returns whether a table's row names the columns that the task needs."""
        return forms.is_header(cells, columns, of_prompts=self.kind == "prompts")

    def record(self, row: Any, columns: Columns, account: Account) -> Chat | Pair | Text:
        """Reads what the model is given of a row: its prompt, or for a reward model its replies too."""
        if self.kind != "reward":
            return forms.to_prompt(row, columns, account)
        record = forms.to_record(row, columns, account)
        if not isinstance(record, Chat | Pair):
            raise BadRow("a reward model scores a prompt with its reply, and the row has none")
        return record

    def rendered(self, prompt: Chat | Pair | Text, template: Template) -> list[Rendered]:
        """Renders a `record` as one sequence, or as a preference pair's two."""
        if isinstance(prompt, Pair) or self.kind == "reward":
            return [_render_whole(chat, template) for chat in chats_in(prompt)]
        if isinstance(prompt, Text):
            return [Rendered(template.tokenizer.escape(prompt.text), is_plain=True)]
        if self.kind != "classify":
            chat = self._with_tools(prompt)
            _require_template(chat, template)
            return [Rendered(template.prompt(chat), images=prompt.images)]
        if prompt.from_columns and len(prompt.messages) == 1:  # as a text-classification pipeline gives it
            return [Rendered(template.tokenizer.escape(prompt.messages[0]["content"]), is_plain=True)]
        return [_render_whole(prompt, template)]

    def _with_tools(self, chat: Chat) -> Chat:
        """Returns a chat with the task's tools in place of its own, if the task has any."""
        return replace(chat, tools=json.loads(self.tools) or chat.tools)

    def tokens(self, rendered: Rendered, ids: list[int], begin: list[int]) -> list[int]:
        """Returns a sequence's tokens, given the `ids` of its text alone.

        Plain text gets `begin`, the tokenizer's first tokens, before it. For a head, padding at the end is removed.
        """
        needs_begin = rendered.is_plain and ids[: len(begin)] != begin
        tokens = begin + ids if needs_begin else list(ids)
        while self.has_head and len(tokens) > 1 and tokens[-1] == self.padding:
            tokens.pop()
        return tokens

    def content_key(self, row: dict[str, Any], record: Record, columns: Columns) -> int:
        """Returns the hash that decides whether a row is held out. It covers the record and any expected answer."""
        answer = forms.answer_of(row, columns) if self.kind in ("prompts", "classify") else ""
        return content_key(row, record, columns, answer)

    def label_of(self, row: Any, columns: Columns) -> int:
        """Returns the number of a row's label, whatever its letter case, or zero unless the task is to classify."""
        if self.kind != "classify":
            return 0
        label = forms.answer_of(row, columns)
        known = [name.casefold() for name in self.labels]
        if label.casefold() not in known:
            hint = did_you_mean(label, known)
            cause = "the label isn't one of the model's" if label else "the label is empty"
            raise BadRow(cause, f"{label[:60]}{hint}")
        return known.index(label.casefold())

    def packed(self, sequences: list[list[int]], label: int) -> Array:
        """Returns a row's sequences as the token store keeps them.

        A head's target is the label's number, which stands as a token after each sequence's last.
        """
        if not self.has_head:
            return np.array(sequences[0], np.uint32)
        parts = [np.array([*tokens, label | int(TARGET)], np.uint32) for tokens in sequences]
        for part in parts[1:]:
            part[0] |= STARTS_SEQUENCE
        return np.concatenate(parts)


@dataclass(frozen=True)
class EpisodeTask(Task):
    """Rows for an environment or an agent, which is given all their columns. They need no prompt."""

    reads_whole_rows: bool = True

    def is_header(self, cells: list[str], columns: Columns) -> bool:
        if columns.prompt:
            return super().is_header(cells, columns)
        return any(map(_is_a_prompt_column, cells))

    def record(self, row: Any, columns: Columns, account: Account) -> Chat | Pair | Text:
        """Reads a row's prompt if it has one by name, and else gives an empty one. No other column is taken for it."""
        if columns.prompt or not isinstance(row, dict) or any(map(_is_a_prompt_column, _filled_cells(row))):
            return forms.to_prompt(row, columns, account)
        system = [{"role": "system", "content": columns.system}] if columns.system else []
        return Chat([*system, {"role": "user", "content": ""}])

    def content_key(self, row: dict[str, Any], record: Record, columns: Columns) -> int:
        """Returns a hash of all of a row's cells, since any of them may decide its episode."""
        return content_key(row, Text(json.dumps(_filled_cells(row), sort_keys=True)), Columns())


def _is_a_prompt_column(name: str) -> bool:
    return name.strip().casefold() in _PROMPT_COLUMNS


def _filled_cells(row: dict[str, Any]) -> dict[str, str]:
    """Returns the text of each of a row's cells that isn't empty, by its column's name in lower case."""
    return {
        str(name).strip().casefold(): repr(cell) if isinstance(cell, bytes) else as_text(cell)
        for name, cell in row.items()
        if not is_empty(cell)
    }


def _render_whole(chat: Chat, template: Template) -> Rendered:
    _require_template(chat, template)
    return Rendered(template.whole(chat), is_plain=not template.source)


def _require_template(chat: Chat, template: Template) -> None:
    """Raises BadRow if a chat needs a template and the model has none."""
    if template.missing and not chat.from_columns:
        raise BadRow(NO_TEMPLATE)


def labels_among(answers: Iterable[str], max_labels: int) -> tuple[str, ...]:
    """Returns the distinct labels among some answers, sorted. It stops reading once it has more than `max_labels`.

    Spellings that differ in letter case are one label, spelled the commonest way.
    """
    counts: Counter[str] = Counter()
    folded: set[str] = set()
    for answer in filter(None, answers):
        counts[answer] += 1
        folded.add(answer.casefold())
        if len(folded) > max_labels:
            break
    # The commonest spelling comes last, and so replaces the others.
    spellings = {answer.casefold(): answer for answer, _ in reversed(counts.most_common())}
    return tuple(spellings[key] for key in sorted(spellings))
