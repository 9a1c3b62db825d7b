"""Turns rows into examples: it decides which tokens a row becomes, and which of them are targets.

A row is read as a record (a text, a chat, a preference pair or ready tokens), and rendered as a draft, whose text is
split into pieces at its special tokens. The pieces of many drafts are tokenized together. Each draft is then finished
as `packed` arrays: uint32 token ids whose high bits are flags, such as `TARGET` and `STARTS_REPLY`.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sapwood._config.data import Columns
from sapwood._data.chat.renderer import Turn
from sapwood._data.chat.template import Template
from sapwood._data.chat.template_tags import TemplateTags
from sapwood._data.chat.tokenizer import MAX_CHARACTERS_PER_TOKEN, Piece, join_piece_ids
from sapwood._data.examples import DESIRABLE, IMAGE, STARTS_REPLY, STARTS_SEQUENCE, TARGET, UNDESIRABLE, Example
from sapwood._data.read import containers, forms
from sapwood._data.read.content_keys import chats_in
from sapwood._data.read.fields import Account, Fields, is_empty
from sapwood._data.records import BadRow, Chat, Pair, Record, Text, TokenDocument, Tokens, as_text
from sapwood._data.store.findings import Findings, PromptSettings
from sapwood._data.store.tasks import Task
from sapwood._errors import Refused
from sapwood._forest import Array, common_prefix
from sapwood._image import Image

_BATCH_CHARACTERS = 2**21
_BATCH_ROWS = 2048
_ID_COLUMN = re.compile(r"(.*[_ ])?(id|uuid|idx|index|timestamp|created_at)|column \d+")

PieceIds = dict[Piece, list[int]]  # the token ids of each piece


class WrongTokens(Refused):
    """Packed tokens that the run can't train on, whatever `data.bad_rows` says. Its message lacks the file's name."""


@dataclass(frozen=True)
class Rules:
    """The settings, besides tokenizer, template and columns, that decide a record's tokens."""

    max_length: int
    window: int  # the length of the windows into which plain text is cut
    vocabulary: int
    train_on: str = "assistant"
    long_rows: str = "turns"


@dataclass(frozen=True)
class _Draft:
    """A record that waits for its text to be tokenized."""

    line: int
    pieces: list[Piece]
    finish: Callable[[PieceIds], list[Array]]  # returns the packed tokens of each of its examples
    is_pair: bool = False
    images: Sequence[Sequence[Image]] = ()  # of its chat, or of each side of a pair
    row_digest: int | None = None
    content_key: int | None = None
    prompt_settings: PromptSettings | None = None


class _SplitTurn(NamedTuple):
    """A rendered turn, with its text split into pieces."""

    turn: Turn
    context: list[Piece]
    whole: list[Piece]  # the context and the reply


class Encoder:
    """Encodes one file. The tokenizer works on a batch while Python reads the next and writes the last."""

    def __init__(
        self,
        template: Template,
        columns: Columns,
        rules: Rules,
        ignored: Collection[str] = (),
        task: Task | None = None,
        find_image: Callable[[Any], Image] | None = None,
        is_literal: bool = False,
    ) -> None:
        self._is_literal = is_literal
        self._tags = TemplateTags(template)
        self._task = task or Task()
        self._find_image = find_image
        self.template = template
        self.tokenizer = template.tokenizer
        self.columns = columns
        self.rules = rules
        self.findings = Findings()
        self._ignored = ignored
        self.bad_row_digests: list[int] = []  # which count when rows are held out by the whole row
        self._unwindowed = np.zeros(0, np.uint32)  # the tokens of a long text that wait for its next part

    def examples(self, rows: Iterable[containers.Row], limit: int | None = None) -> Iterator[Example]:
        """Yields the examples of the first `limit` rows. Bad rows yield none, and are counted in `findings`."""
        rows = iter(rows)
        first_rows = list(itertools.islice(rows, 1))
        rows = itertools.chain(first_rows, rows)
        if any(isinstance(row, TokenDocument) for _, row in first_rows):  # then so are all the file's
            yield from self._examples_of_documents(itertools.islice(rows, limit))
            return
        batches = _batches(self._drafts(rows, limit))
        batch = next(batches, [])
        is_the_only_batch = len(batch) < _BATCH_ROWS and sum(map(_characters_in, batch)) < _BATCH_CHARACTERS
        if is_the_only_batch:  # which isn't worth a thread
            yield from self._finish_batch(batch, self.tokenizer.encode_pieces(_batch_pieces(batch)))
            return
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(self.tokenizer.encode_pieces, _batch_pieces(batch))
            for next_batch in batches:
                next_future = thread.submit(self.tokenizer.encode_pieces, _batch_pieces(next_batch))
                yield from self._finish_batch(batch, future.result())
                batch = next_batch
                future = next_future
            yield from self._finish_batch(batch, future.result())

    def _examples_of_documents(self, rows: Iterable[tuple[int, TokenDocument]]) -> Iterator[Example]:
        """Yields the windows of documents that are tokens already. Each has its digest as its content key."""
        if self._task.kind != "replies":
            raise WrongTokens("it is packed tokens, and this run needs rows with prompts. Save those as JSONL.")
        vocabulary = self.rules.vocabulary
        begin = self.tokenizer.begin[:1]
        for line, document in rows:
            self.findings.rows += 1
            ids = document.ids
            if ids.min() < 0 or ids.max() >= vocabulary:
                stranger = ids[(ids < 0) | (ids >= vocabulary)][0]
                raise WrongTokens(
                    f"line {line} has the id {stranger}, and the model's vocabulary has only {vocabulary:,} tokens. "
                    "The file was most likely made with another tokenizer. Train a model that has that one."
                )
            if not (document.is_indexed or ids[-1] == self.tokenizer.end or ids[:1].tolist() == begin):
                self.findings.unmarked += 1
            if document.other_cells:
                account = Account(self._ignored)
                try:
                    Fields(document.other_cells, "the row", account).close()
                except BadRow as bad:
                    raise WrongTokens(f"beside the tokens on line {line}, {bad}.") from None
                self.findings.note_fields(account)
            for packed in _windows(ids.astype(np.uint32) | TARGET, self.rules.window):
                yield Example(packed, line=line)

    # From rows to drafts

    def _drafts(self, rows: Iterable[containers.Row], limit: int | None) -> Iterator[_Draft]:
        """Yields the drafts of each row, and counts the rows, good and bad."""
        findings = self.findings
        for line, row in rows:
            starts_row = not isinstance(row, Text) or row.first  # a long text comes in several parts
            if starts_row:
                if findings.rows == limit or findings.is_hopeless:
                    return
                findings.rows += 1
            digest = row_digest(row, self._task.reads_whole_rows) if isinstance(row, dict) else None
            try:
                if isinstance(row, BadRow):
                    raise row
                record = self._read_record(row)
                if self._task.kind == "replies":
                    drafts = list(self._drafts_for_replies(line, record))
                else:
                    drafts = [self._draft_for_task(line, row, record)]
                if len(drafts) == 1:
                    draft = replace(drafts[0], row_digest=digest)
                    drafts = [self._with_row_details(draft, row, record)]
                yield from drafts
            except BadRow as bad:
                self._reject(line, bad, digest)
                if isinstance(row, Text) and self._task.kind == "replies":
                    # What follows a gap mustn't be joined to what came before it, so an empty part ends the text.
                    yield _Draft(line, [], partial(self._finish_text, Text("", first=False), []))

    def _read_record(self, row: object) -> Record:
        """Reads a row as the record that the task needs, and notes what the row leaves unused."""
        if isinstance(row, Text):
            if self._task.kind != "replies":
                raise BadRow("plain text has no rows (save them as CSV or JSONL)")
            return row
        # The account holds the settings for reading this row, and collects its unused fields and notes for the user.
        account = Account(self._ignored, self._find_image, self._is_literal)
        read = forms.to_record if self._task.kind == "replies" else self._task.record
        record = self._tags.resolved(read(row, self.columns, account), account)
        self.findings.note_fields(account)
        return record

    def _drafts_for_replies(self, line: int, record: Record) -> Iterator[_Draft]:
        """Yields the drafts of a record whose tokens are to be learned: one, or one for each part of a long text."""
        if isinstance(record, Tokens):
            yield _Draft(line, [], lambda _: self._finish_tokens(record))
        elif isinstance(record, Text):
            text = self.tokenizer.escape(record.text)
            is_whole_document = record.first and record.last
            parts = containers.pieces([text]) if is_whole_document else [Text(text, record.first, record.last)]
            for part in parts:
                pieces = self.tokenizer.split(part.text, at_start=part.first)
                yield _Draft(line, pieces, partial(self._finish_text, part, pieces))
        elif isinstance(record, Pair):
            chosen = self._split_turns(record.chosen, "assistant")
            rejected = self._split_turns(record.rejected, "assistant")
            yield _Draft(
                line,
                _turn_pieces(chosen + rejected),
                partial(self._finish_pair, [chosen, rejected]),
                is_pair=True,
                images=[record.chosen.images, record.rejected.images],
            )
        elif record.is_desirable is not None:
            turns = self._split_turns(record, "last")
            finish = partial(self._finish_labelled, turns, record.is_desirable)
            yield _Draft(line, _turn_pieces(turns), finish, images=[record.images])
        else:
            turns = self._split_turns(record, self.rules.train_on)
            yield _Draft(line, _turn_pieces(turns), partial(self._finish_chat, turns), images=[record.images])

    def _split_turns(self, chat: Chat, train_on: str) -> list[_SplitTurn]:
        """Renders a chat's turns, and splits their text into pieces."""
        max_characters = self.rules.max_length * MAX_CHARACTERS_PER_TOKEN
        turns, notes = self.template.turns(chat, train_on, max_characters)
        self.findings.notes.update(notes)

        def split(text: str, preceding_token: str) -> list[Piece]:
            """Splits a text as it stands after a special token, if one is given, which may strip its spaces."""
            pieces = self.tokenizer.split(preceding_token + text[:max_characters])
            return pieces[1:] if preceding_token else pieces

        split_turns = []
        end_of_previous_turn = ""
        for turn in turns:
            preceding_token = end_of_previous_turn if turn.continues else ""
            context = split(turn.context, preceding_token)
            whole = split(turn.context + turn.reply, preceding_token)
            split_turns.append(_SplitTurn(turn, context, whole))
            end_of_previous_turn = self.tokenizer.last_special(turn.reply)
        return split_turns

    def _draft_for_task(self, line: int, row: object, record: Record) -> _Draft:
        """Returns the draft of a record that is a prompt to sample from, or the input of a scoring head."""
        assert not isinstance(record, Tokens)
        task = self._task
        max_characters = self.rules.max_length * MAX_CHARACTERS_PER_TOKEN
        rendered = task.rendered(record, self.template)
        label = task.label_of(row, self.columns)
        if task.kind == "reward" and len(rendered) != 2:
            raise BadRow("a reward model learns from preference pairs: rows with a chosen and a rejected reply")
        pieces_by_side = [self.tokenizer.split(side.text[:max_characters]) for side in rendered]

        def finish(ids: PieceIds) -> list[Array]:
            sequences = [
                task.tokens(side, join_piece_ids(pieces, ids), self.tokenizer.begin)
                for side, pieces in zip(rendered, pieces_by_side, strict=True)
            ]
            room = self.rules.max_length - 1
            longest = max(map(len, sequences))
            if longest > room:
                if task.kind != "classify" or self.rules.long_rows != "cut":
                    advice = "raise it, or set data.long_rows=cut" if task.kind == "classify" else "raise it"
                    cause = f"too long for data.max_length={self.rules.max_length} ({advice})"
                    raise BadRow(cause, f"{longest:,} tokens")
                self.findings.truncated += 1
            return [task.packed([tokens[:room] for tokens in sequences], label)]

        all_pieces = [piece for pieces in pieces_by_side for piece in pieces]
        return _Draft(line, all_pieces, finish, is_pair=len(rendered) == 2, images=[rendered[0].images])

    def _with_row_details(self, draft: _Draft, row: Any, record: Record) -> _Draft:
        """Adds to a draft that is all of its row the row's content key, and its chat's prompt settings."""
        if not isinstance(row, dict):
            return draft
        draft = replace(draft, content_key=self._task.content_key(row, record, self.columns))
        if chats := chats_in(record):
            chat = chats[0]
            system = None if "images" in chat.messages[0] else chat.system
            arguments = json.dumps(self.template.arguments_for(chat), sort_keys=True, default=str)
            draft = replace(draft, prompt_settings=PromptSettings(system, arguments))
        return draft

    def _reject(self, line: int, bad: BadRow, digest: int | None) -> None:
        self.findings.reject(line, bad)
        if digest is not None:
            self.bad_row_digests.append(digest)

    # From drafts to examples

    def _finish_batch(self, batch: list[_Draft], ids: PieceIds) -> Iterator[Example]:
        """Yields the examples of some drafts, given their pieces' token ids."""
        for draft in batch:
            try:
                finished = draft.finish(ids)
                images = self._place_images(finished[0], draft) if any(draft.images) else ()
                for packed in finished:
                    tokens = packed % UNDESIRABLE  # the lowest flag, so this drops them all
                    if np.any((tokens >= self.rules.vocabulary) & (tokens != IMAGE)):
                        raise BadRow(f"a token is outside the model's vocabulary of {self.rules.vocabulary:,}")
            except BadRow as bad:
                self._reject(draft.line, bad, draft.row_digest)
                continue
            if draft.prompt_settings:
                self.findings.note_prompt_settings(draft.prompt_settings)
            if len(finished) > 1:  # windows of a long text go their own ways
                draft = replace(draft, row_digest=None, content_key=None)
            for packed in finished:
                yield Example(packed, draft.is_pair, "", draft.line, draft.row_digest, images, draft.content_key)

    def _place_images(self, packed: Array, draft: _Draft) -> tuple[Image, ...]:
        """Marks the images' tokens in `packed`, in place, and returns the images in the order in which they stand.

        An image's tokens are never targets. Each sequence has the chat's first images, and each of them whole.
        """
        assert self.template.images
        is_placeholder = packed % UNDESIRABLE == self.template.images.token_id
        packed[is_placeholder] = (packed[is_placeholder] & ~TARGET) | IMAGE
        sequence_starts = np.flatnonzero(packed & STARTS_SEQUENCE)
        placed_images: list[Image] = []
        for number, placeholders in enumerate(np.split(is_placeholder, sequence_starts)):
            images = draft.images[number if draft.is_pair else 0]
            cumulative_tokens = list(itertools.accumulate((image.tokens for image in images), initial=0))
            num_placeholders = placeholders.sum()
            if num_placeholders not in cumulative_tokens:
                raise BadRow("the text spells the token that stands for an image")
            num_images = cumulative_tokens.index(num_placeholders)
            placed_images += images[:num_images]
        return tuple(placed_images)

    def _finish_text(self, part: Text, pieces: list[Piece], ids: PieceIds) -> list[Array]:
        """Returns the windows that one part of a text completes. The tokens left over wait for the next part."""
        tokens = join_piece_ids(pieces, ids)
        begin = self.tokenizer.begin
        end = self.tokenizer.end
        if part.first:
            self._unwindowed = self._unwindowed[:0]
            if tokens[: len(begin)] != begin:
                tokens = begin + tokens
        if part.last and pieces and end is not None and tokens[-1:] != [end]:
            tokens.append(end)
        packed = np.concatenate([self._unwindowed, np.array(tokens, np.uint32) | TARGET])
        if part.last:
            num_ready = len(packed)
            self._unwindowed = packed[:0]
        else:
            stride = self.rules.window - 1  # as windows overlap by one token
            num_full_windows = max(len(packed) - 1, 0) // stride
            num_ready = num_full_windows * stride + 1
            self._unwindowed = packed[num_ready - 1 :]
        return _windows(packed[:num_ready], self.rules.window)

    def _finish_tokens(self, record: Tokens) -> list[Array]:
        """Packs a row that came already tokenized. One that doesn't say which are targets is cut into windows."""
        if not all(0 <= token < self.rules.vocabulary for token in record.ids):
            raise BadRow(f"a token is outside the model's vocabulary of {self.rules.vocabulary:,}")
        packed = np.array(record.ids, np.uint32)
        max_length = self.rules.max_length
        if record.is_target is None:
            packed[1:] |= TARGET
        else:
            packed[1:] |= np.array(record.is_target[1:], np.uint32) * TARGET
        if not np.any(packed >= TARGET):
            raise BadRow("no token is a target")
        if record.is_target is None:
            return _windows(packed, max_length)
        if len(packed) > max_length:
            if self.rules.long_rows != "cut" or not np.any(packed[:max_length] >= TARGET):
                raise self._too_long(len(packed))
            self.findings.truncated += 1
        return [packed[:max_length]]

    def _finish_chat(self, turns: list[_SplitTurn], ids: PieceIds) -> list[Array]:
        """Packs as much of a chat as fits into one example."""
        sequences, needed_length = self._pack_turns(
            turns, ids, cut=self.rules.long_rows == "cut", train_all=self.rules.train_on == "all"
        )
        if not any(np.any(packed & STARTS_REPLY) for packed in sequences):
            raise self._too_long(needed_length)
        if needed_length > 0:
            self.findings.truncated += 1
        return [_concatenate_sequences(sequences)]

    def _finish_labelled(self, turns: list[_SplitTurn], is_desirable: bool, ids: PieceIds) -> list[Array]:
        """Packs a chat whose last reply is labelled as desirable or not. The label is a flag on its first token."""
        (packed,) = self._finish_chat(turns, ids)
        packed[0] |= DESIRABLE if is_desirable else UNDESIRABLE
        return [packed]

    def _finish_pair(self, sides: list[list[_SplitTurn]], ids: PieceIds) -> list[Array]:
        """Packs a preference pair into one example of two sequences, the chosen and the rejected."""
        sequences = []
        for turns in sides:
            side, needed_length = self._pack_turns(turns, ids, cut=False, train_all=False)
            if needed_length:
                cause = f"the pair doesn't fit data.max_length={self.rules.max_length}"
                raise BadRow(cause, f"{needed_length:,} tokens")
            if len(side) > 1:
                raise BadRow("the pair differs in several turns, which this chat template can't keep in one sequence")
            sequences += side
        return [_concatenate_sequences(sequences)]

    def _pack_turns(
        self, turns: list[_SplitTurn], ids: PieceIds, cut: bool, train_all: bool
    ) -> tuple[list[Array], int]:
        """Returns the sequences of the turns that fit, and the length that the first that doesn't would need, or zero.

        A turn extends the sequence before it if its context starts with that sequence, and otherwise gets its own.
        With `cut`, the start of a reply that doesn't fit is kept. With `train_all`, the context is a target too.
        """
        max_length = self.rules.max_length
        needed_length = 0
        sequences: list[list[Array]] = []  # each as the parts that its turns added
        previous: list[int] = []  # the last sequence's tokens
        for turn, context, whole, continues in self._tokenize_turns(turns, ids):
            extends = continues or bool(sequences and context[: len(previous)] == previous)
            if extends and not continues:
                context = context[len(previous) :]
                whole = whole[len(previous) :]
            used = len(previous) if extends else 0
            room = max_length - used
            if len(whole) > room or len(context) >= room:
                needed_length = max(used + len(whole), max_length + 1)
                if not cut or len(context) >= room:
                    break

            packed = np.array(whole[:room], np.uint32)
            first_target = 0 if extends else 1  # a sequence's first token is never a target
            if train_all:
                start = 0
                if not extends:  # what it shares with the sequence before is trained there
                    start = max(common_prefix(np.array(previous), packed), 1)
                packed[start : len(context)] |= TARGET
            if turn.trained:
                self.findings.longest_reply = max(self.findings.longest_reply, len(packed) - len(context))
                packed[len(context)] |= STARTS_REPLY
                packed[max(len(context), first_target) :] |= TARGET

            if not extends:
                sequences.append([])
                previous = []
            sequences[-1].append(packed)
            previous += whole
            if needed_length:
                break
        return list(map(np.concatenate, sequences)), needed_length

    def _tokenize_turns(
        self, turns: list[_SplitTurn], ids: PieceIds
    ) -> Iterator[tuple[Turn, list[int], list[int], bool]]:
        """Yields each turn with the tokens of its context, and those of its context and reply.

        The last value says whether those tokens are only what follows the turn before.
        """
        so_far: list[int] = []  # the chat's tokens, as the next turn's context has them
        merged = False  # whether the last turn's context and reply merged across their join
        for turn, context_pieces, whole_pieces in turns:
            context = join_piece_ids(context_pieces, ids)
            whole = join_piece_ids(whole_pieces, ids)
            continues = turn.continues
            if continues and merged:
                context = so_far + context
                whole = so_far + whole
                continues = False
            if not continues:
                so_far = []
            so_far += whole
            merged = len(context) < self.rules.max_length and whole[: len(context)] != context
            if merged:
                # Tokenized together they merge across the join, but at inference the context stands alone.
                whole = context + self.tokenizer.encode(turn.reply, at_start=False)
            yield turn, context, whole, continues

    def _too_long(self, needed_length: int) -> BadRow:
        """Returns the error for a row of which no target fits."""
        advice = "raise it" if self.rules.long_rows == "cut" else "raise it, or set data.long_rows=cut"
        cause = f"too long to keep any target in data.max_length={self.rules.max_length} ({advice})"
        return BadRow(cause, f"{needed_length:,} tokens")


def row_digest(row: dict[str, object], keeps_ids: bool = False) -> int:
    """Returns a digest of a row's cells as they were typed, whatever the file's format.

    Columns of ids are left out, so that duplicates agree, unless it `keeps_ids` or the row has no other.
    """
    cells = {str(name).strip().casefold(): cell for name, cell in row.items() if not is_empty(cell)}
    names = sorted(name for name in cells if not _ID_COLUMN.fullmatch(name))
    if keeps_ids or not names:
        names = sorted(cells)
    content = hashlib.blake2b(digest_size=8)
    for name in names:
        cell = cells[name]
        text = repr(cell) if isinstance(cell, bytes) else as_text(cell)
        content.update(f"{name}\0{text}\0".encode(errors="replace"))
    return int.from_bytes(content.digest())


def _turn_pieces(turns: list[_SplitTurn]) -> list[Piece]:
    """Returns the distinct pieces of some turns."""
    return list(dict.fromkeys(piece for turn in turns for piece in turn.context + turn.whole))


def _batch_pieces(batch: list[_Draft]) -> Iterator[Piece]:
    return itertools.chain.from_iterable(draft.pieces for draft in batch)


def _characters_in(draft: _Draft) -> int:
    """Returns how much of a batch a draft takes up. One without text still counts for something."""
    return sum(len(piece) for piece in draft.pieces if isinstance(piece, str)) or _BATCH_ROWS


def _batches(drafts: Iterable[_Draft]) -> Iterator[list[_Draft]]:
    """Groups drafts into batches for the tokenizer, limited in characters and in rows."""
    batch: list[_Draft] = []
    characters = 0
    for draft in drafts:
        batch.append(draft)
        characters += _characters_in(draft)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _windows(packed: Array, length: int) -> list[Array]:
    """Cuts tokens into windows of up to `length`.

    Each window starts on the last token of the one before, so that every token is a target exactly once.
    """
    windows = [packed[start : start + length].copy() for start in range(0, len(packed) - 1, length - 1)]
    for window in windows:
        window[0] &= ~TARGET
    return windows


def _concatenate_sequences(sequences: list[Array]) -> Array:
    """Joins sequences into one example's tokens, flagging the start of each but the first."""
    for packed in sequences[1:]:
        packed[0] |= STARTS_SEQUENCE
    return np.concatenate(sequences)
