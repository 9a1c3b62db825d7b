"""Rows to examples: which tokens a record becomes, and which of them are targets."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from sapwood._config.schema import Columns
from sapwood._data import containers, forms
from sapwood._data.examples import STARTS_REPLY, STARTS_SEQUENCE, TARGET, Example
from sapwood._data.records import BadRow, Chat, Pair, Record, Text, Tokens
from sapwood._data.template import Template, Turn
from sapwood._data.tokenizer import Piece, joined
from sapwood._forest import Array, common_prefix

_BATCH_CHARACTERS = 2**21
_BATCH_ROWS = 2048
_MOST_CHARACTERS_IN_A_TOKEN = 128
_BAD_ROWS_KEPT = 3
_HOPELESS_AFTER = 10_000

Ids = dict[Piece, list[int]]


@dataclass(frozen=True)
class Rules:
    """The settings, besides tokenizer, template and columns, that decide a record's tokens."""

    max_length: int
    window: int  # for plain text
    vocabulary: int
    train_on: str = "assistant"
    long_rows: str = "turns"


@dataclass
class Findings:
    """What was found in one file."""

    rows: int = 0
    truncated: int = 0
    notes: Counter[str] = field(default_factory=Counter)
    bad: Counter[str] = field(default_factory=Counter)  # rows by cause
    first_bad: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # by cause: line and detail

    def reject(self, line: int, bad: BadRow) -> None:
        self.bad[bad.cause] += 1
        kept = self.first_bad.setdefault(bad.cause, [])
        kept[:] = sorted([*kept, (line, bad.detail)])[:_BAD_ROWS_KEPT]


@dataclass(frozen=True)
class _Draft:
    """A record that waits for its text to be tokenized."""

    line: int
    pieces: list[Piece]
    finish: Callable[[Ids], list[Array]]
    is_pair: bool = False


class _SplitTurn(NamedTuple):
    turn: Turn
    context: list[Piece]
    whole: list[Piece]


class Encoder:
    """Encodes one file. The tokenizer works on a batch while Python reads the next and writes the last."""

    def __init__(self, template: Template, columns: Columns, rules: Rules) -> None:
        self.template, self.tokenizer, self.columns, self.rules = template, template.tokenizer, columns, rules
        self.findings = Findings()
        self._unwindowed = np.zeros(0, np.uint32)

    def examples(self, rows: Iterable[containers.Row], limit: int | None = None) -> Iterator[Example]:
        with ThreadPoolExecutor(1) as dataset:
            pending = None
            for batch in _batches(self._drafts(rows, limit)):
                ready, pending = pending, (batch, dataset.submit(self.tokenizer.encode_pieces, _pieces(batch)))
                if ready:
                    yield from self._finished(ready[0], ready[1].result())
            if pending:
                yield from self._finished(pending[0], pending[1].result())

    def _drafts(self, rows: Iterable[containers.Row], limit: int | None) -> Iterator[_Draft]:
        findings = self.findings
        for line, row in rows:
            if not isinstance(row, Text) or row.first:
                if findings.rows == limit or findings.rows == _HOPELESS_AFTER == findings.bad.total():
                    return
                findings.rows += 1
            try:
                if isinstance(row, BadRow):
                    raise row
                yield from self._draft(line, row if isinstance(row, Text) else forms.to_record(row, self.columns))
            except BadRow as bad:
                findings.reject(line, bad)
                if isinstance(row, Text):  # what follows a gap mustn't be joined to what came before it
                    yield _Draft(line, [], partial(self._text, Text("", first=False), []))

    def _finished(self, batch: list[_Draft], ids: Ids) -> Iterator[Example]:
        for draft in batch:
            try:
                finished = draft.finish(ids)
                if any(np.any(packed % STARTS_REPLY >= self.rules.vocabulary) for packed in finished):
                    raise BadRow(f"a token is outside the model's vocabulary of {self.rules.vocabulary:,}")
            except BadRow as bad:
                self.findings.reject(draft.line, bad)
            else:
                yield from (Example(packed, draft.is_pair, line=draft.line) for packed in finished)

    def _draft(self, line: int, record: Record) -> Iterator[_Draft]:
        if isinstance(record, Tokens):
            yield _Draft(line, [], lambda _: self._tokens(record))
        elif isinstance(record, Text):
            text = self.tokenizer.escape(record.text)
            whole = record.first and record.last
            for part in containers.pieces([text]) if whole else [Text(text, record.first, record.last)]:
                pieces = self.tokenizer.split(part.text, at_start=part.first)
                yield _Draft(line, pieces, partial(self._text, part, pieces))
        elif isinstance(record, Pair):
            sides = [self._turns(side, "assistant") for side in (record.chosen, record.rejected)]
            yield _Draft(line, _turn_pieces(sides[0] + sides[1]), partial(self._pair, sides), is_pair=True)
        else:
            turns = self._turns(record, self.rules.train_on)
            yield _Draft(line, _turn_pieces(turns), partial(self._chat, turns))

    def _turns(self, chat: Chat, train_on: str) -> list[_SplitTurn]:
        most = self.rules.max_length * _MOST_CHARACTERS_IN_A_TOKEN
        turns, notes = self.template.turns(chat, train_on, most)
        self.findings.notes.update(notes)
        split = self.tokenizer.split
        return [
            _SplitTurn(turn, split(turn.context[:most]), split((turn.context + turn.reply)[:most])) for turn in turns
        ]

    def _text(self, part: Text, pieces: list[Piece], ids: Ids) -> list[Array]:
        tokens = joined(pieces, ids)
        if part.first:
            self._unwindowed = self._unwindowed[:0]
            if tokens[: len(self.tokenizer.begin)] != self.tokenizer.begin:
                tokens = self.tokenizer.begin + tokens
        if part.last and pieces and self.tokenizer.end is not None and tokens[-1:] != [self.tokenizer.end]:
            tokens.append(self.tokenizer.end)
        packed = np.concatenate([self._unwindowed, np.array(tokens, np.uint32) | TARGET])
        stride = self.rules.window - 1
        ready = len(packed) if part.last else max(len(packed) - 1, 0) // stride * stride + 1
        self._unwindowed = packed[:0] if part.last else packed[ready - 1 :]
        return _windows(packed[:ready], self.rules.window)

    def _tokens(self, record: Tokens) -> list[Array]:
        if not all(0 <= token < self.rules.vocabulary for token in record.ids):
            raise BadRow(f"a token is outside the model's vocabulary of {self.rules.vocabulary:,}")
        packed, longest = np.array(record.ids, np.uint32), self.rules.max_length
        packed[1:] |= TARGET if record.is_target is None else np.array(record.is_target[1:], np.uint32) * TARGET
        if not np.any(packed >= TARGET):
            raise BadRow("no token is a target")
        if record.is_target is None:
            return _windows(packed, longest)
        if len(packed) > longest:
            if self.rules.long_rows != "cut" or not np.any(packed[:longest] >= TARGET):
                raise self._too_long(len(packed))
            self.findings.truncated += 1
        return [packed[:longest]]

    def _chat(self, turns: list[_SplitTurn], ids: Ids) -> list[Array]:
        sequences, needed = self._sequences(turns, ids, self.rules.long_rows == "cut", self.rules.train_on == "all")
        if not any(np.any(packed & STARTS_REPLY) for packed in sequences):
            raise self._too_long(needed)
        self.findings.truncated += needed > 0
        return [_one_after_another(sequences)]

    def _pair(self, sides: list[list[_SplitTurn]], ids: Ids) -> list[Array]:
        sequences = []
        for turns in sides:
            side, needed = self._sequences(turns, ids, cut=False, train_all=False)
            if needed:
                raise BadRow(f"the pair doesn't fit data.max_length={self.rules.max_length}", f"{needed:,} tokens")
            if len(side) > 1:
                raise BadRow("the pair differs in several turns, which this chat template can't keep in one sequence")
            sequences += side
        return [_one_after_another(sequences)]

    def _sequences(self, turns: list[_SplitTurn], ids: Ids, cut: bool, train_all: bool) -> tuple[list[Array], int]:
        """The sequences of the turns that fit, and the length that the first one left out would need.

        A turn extends the sequence before it if its context starts with that sequence, and otherwise gets its own.
        """
        longest, needed = self.rules.max_length, 0
        sequences: list[Array] = []
        previous: list[int] = []
        for turn, context_pieces, whole_pieces in turns:
            context, whole = joined(context_pieces, ids), joined(whole_pieces, ids)
            if len(context) < longest and whole[: len(context)] != context:
                # Tokenized together they merge across the join, but at inference the context stands alone.
                whole = context + self.tokenizer.encode(turn.reply, at_start=False)
            if len(whole) > longest or len(context) >= longest:
                needed = max(len(whole), longest + 1)
                if not cut or len(context) >= longest:
                    break
            packed = np.array(whole[:longest], np.uint32)
            if train_all:
                packed[max(common_prefix(np.array(previous), packed), 1) : len(context)] |= TARGET
            if turn.trained:
                packed[len(context)] |= STARTS_REPLY
                packed[max(len(context), 1) :] |= TARGET
            if sequences and context[: len(previous)] == previous:
                packed[: len(previous)] = sequences.pop()
            sequences.append(packed)
            previous = whole
            if needed:
                break
        return sequences, needed

    def _too_long(self, needed: int) -> BadRow:
        advice = "raise it" if self.rules.long_rows == "cut" else "raise it, or set data.long_rows=cut"
        cause = f"too long to keep any target in data.max_length={self.rules.max_length} ({advice})"
        return BadRow(cause, f"{needed:,} tokens")


def _turn_pieces(turns: list[_SplitTurn]) -> list[Piece]:
    return list(dict.fromkeys(piece for turn in turns for piece in turn.context + turn.whole))


def _pieces(batch: list[_Draft]) -> Iterator[Piece]:
    return itertools.chain.from_iterable(draft.pieces for draft in batch)


def _batches(drafts: Iterable[_Draft]) -> Iterator[list[_Draft]]:
    batch: list[_Draft] = []
    characters = 0
    for draft in drafts:
        batch.append(draft)
        characters += sum(len(piece) for piece in draft.pieces if isinstance(piece, str)) or _BATCH_ROWS
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _windows(packed: Array, length: int) -> list[Array]:
    """Each window starts on the last token of the one before, so that every token is a target exactly once."""
    windows = [packed[start : start + length].copy() for start in range(0, len(packed) - 1, length - 1)]
    for window in windows:
        window[0] &= ~TARGET
    return windows


def _one_after_another(sequences: list[Array]) -> Array:
    for packed in sequences[1:]:
        packed[0] |= STARTS_SEQUENCE
    return np.concatenate(sequences)
