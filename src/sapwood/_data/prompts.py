"""The rows of a source as prompts, one at a time, for `predict`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from sapwood._config.schema import Columns
from sapwood._data import forms
from sapwood._data.fields import Account
from sapwood._data.records import BadRow, Text
from sapwood._data.sources import Part
from sapwood._data.template import NO_TEMPLATE, Template
from sapwood._errors import Refused

_MOST_CHARACTERS_IN_A_TOKEN = 128


class InputRow(NamedTuple):
    """A row as it was read, or why it couldn't be."""

    file: str
    line: int
    content: Any


@dataclass(frozen=True)
class Prompts:
    """A row may have its answer too, which is then left out of the prompt."""

    parts: list[Part]
    columns: Columns
    template: Template
    longest: int  # in tokens
    ignored: tuple[str, ...] = ()

    def rows(self) -> Iterator[InputRow]:
        for part in self.parts:
            for line, row in part.read(partial(forms.is_header, columns=self.columns, of_prompts=True), lambda _: None):
                if isinstance(row, Text):
                    raise Refused(f"{part.name} is plain text, which has no rows. Save the prompts as CSV or JSONL.")
                yield InputRow(part.name, line, row)

    def text(self, row: InputRow) -> tuple[str, list[int]]:
        """The prompt, and the tokens that it must start with. Raises `BadRow`."""
        if isinstance(row.content, BadRow):
            raise row.content
        record, tokenizer = forms.to_prompt(row.content, self.columns, Account(self.ignored)), self.template.tokenizer
        if isinstance(record, Text):
            return tokenizer.escape(record.text), tokenizer.begin
        if self.template.missing and not record.from_columns:
            raise BadRow(NO_TEMPLATE)
        return self.template.prompt(record), []

    def tokens(self, row: InputRow) -> list[int]:
        """The context that the row would be trained in. Raises `BadRow`."""
        text, begin = self.text(row)
        tokens = self.template.tokenizer.encode(text[: (self.longest + 1) * _MOST_CHARACTERS_IN_A_TOKEN])
        tokens = tokens if tokens[: len(begin)] == begin else begin + tokens
        if len(tokens) > self.longest:
            raise BadRow(f"the prompt is over the {self.longest:,} tokens that leave the model room to reply")
        return tokens
