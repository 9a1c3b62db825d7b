"""Reads the rows of a source as tokenized prompts, one at a time, for `predict`."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from sapwood._config.data import Columns
from sapwood._config.sampling import Sampling
from sapwood._data.chat.template import Template
from sapwood._data.chat.template_tags import TemplateTags
from sapwood._data.chat.tokenizer import MAX_CHARACTERS_PER_TOKEN
from sapwood._data.read import forms
from sapwood._data.read.constraints import RowConstraint, read_constraint
from sapwood._data.read.fields import Account
from sapwood._data.read.sources import Part
from sapwood._data.read.transform import Transform
from sapwood._data.records import BadRow, Chat, Text, TokenDocument
from sapwood._data.store.encode import row_digest
from sapwood._data.store.originals import Original, read_prompt
from sapwood._data.store.tasks import Task
from sapwood._errors import Refused
from sapwood._hashing import digest
from sapwood._image import Image


class InputRow(NamedTuple):
    """A row as it was read from its file. Its content is a `BadRow` if it couldn't be read."""

    file: str
    line: int
    content: Any


class Prompt(NamedTuple):
    """A row's prompt, tokenized as it would be in training."""

    sequences: list[list[int]]  # its context, or a preference pair's two sides
    images: Sequence[Image]
    chat: Chat | None = None  # unless it is plain text or a pair
    constraint: RowConstraint = RowConstraint()
    original: Original | None = None  # its row, if an episode is played on it
    file: str = ""
    line: int = 0


def fingerprint_of(prompt: Prompt | BadRow) -> str:
    """Returns a digest of all that the model is asked. An image's tokens come from its content."""
    if isinstance(prompt, BadRow):
        return digest(prompt.cause)
    constraint = json.dumps(prompt.constraint, default=str)  # as text, since the order of a schema's keys matters
    if prompt.original:
        return digest(prompt.sequences, constraint, row_digest(prompt.original.columns, keeps_ids=True))
    return digest(prompt.sequences, constraint)


@dataclass(frozen=True)
class Prompts:
    """The rows of a source, and the way to make a prompt of each. A row's answer, if it has one, is left out."""

    parts: list[Part]
    columns: Columns
    template: Template
    task: Task
    longest: int  # the most tokens that a prompt may have
    ignored: tuple[str, ...] = ()
    transform: Transform | None = None
    sampling: Sampling = field(default_factory=Sampling)  # for the columns that constrain a row's reply

    def rows(self) -> Iterator[InputRow]:
        """Yields the rows of all the source's files, as they stand there."""
        is_header = partial(forms.is_header, columns=self.columns, of_prompts=self.task.kind != "reward")
        if self.task.kind == "prompts":
            is_header = partial(self.task.is_header, columns=self.columns)
        for part in self.parts:
            for line, row in part.read(is_header, lambda _: None):
                if isinstance(row, Text):
                    raise Refused(f"{part.name} is plain text, which has no rows. Save the prompts as CSV or JSONL.")
                if isinstance(row, TokenDocument):
                    raise Refused(f"{part.name} is packed tokens, which have no prompts. Save those as CSV or JSONL.")
                yield InputRow(part.name, line, row)

    @cached_property
    def _image_finders(self) -> dict[str, Callable[[Any], Image]]:
        """The function that finds a row's images, by the name of the row's file."""
        reader = self.template.images
        if not reader:
            return {}
        return {part.name: reader.finder(part.images_folder(self.columns)) for part in self.parts}

    @cached_property
    def _tags(self) -> TemplateTags:
        return TemplateTags(self.template)

    def prompt(self, row: InputRow) -> Prompt | BadRow:
        """Returns the row's prompt, or why it has none."""
        try:
            return self._tokenize(row)
        except BadRow as bad:
            return bad

    def _tokenize(self, row: InputRow) -> Prompt:
        content = self.transform(row.content) if self.transform else row.content
        if isinstance(content, BadRow):
            raise content
        if content is None and self.transform:
            raise BadRow("data.transform dropped it")

        # The account holds the settings for reading this row, and collects its unused fields.
        account = Account(self.ignored, self._image_finders.get(row.file))
        record = self.task.record(content, self.columns, account)
        record = self._tags.resolved(record, account)
        rendered = self.task.rendered(record, self.template)

        tokenizer = self.template.tokenizer
        max_characters = (self.longest + 1) * MAX_CHARACTERS_PER_TOKEN  # enough to show that a text is too long
        sequences = []
        for rendering in rendered:
            encoding = tokenizer.encode(rendering.text[:max_characters])
            sequences.append(self.task.tokens(rendering, encoding, tokenizer.begin))
        if max(map(len, sequences)) > self.longest:
            raise BadRow(f"the prompt is over the {self.longest:,} tokens that leave the model room to reply")
        images = rendered[0].images
        chat = record if isinstance(record, Chat) else None
        sequences = [self.template.with_image_tokens(tokens, images) for tokens in sequences]
        original = None
        if self.task.kind == "prompts" and isinstance(content, dict):
            original = read_prompt(content, self.task, self.columns, account)
        return Prompt(sequences, images, chat, read_constraint(content, self.sampling), original, row.file, row.line)
