"""Finds the rows that examples came from, for code that wants their other columns."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from sapwood._config.data import Columns
from sapwood._data.chat.template_tags import TemplateTags
from sapwood._data.read import forms
from sapwood._data.read.fields import Account
from sapwood._data.read.messages import TYPED_MARK
from sapwood._data.records import IMAGE_MARK, OPENING, Chat, Message, Pair, Text, as_text
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.encode import row_digest
from sapwood._data.store.tasks import Task
from sapwood._data.store.token_store import Recipe
from sapwood._errors import Refused

Place = tuple[str, int, int | None]  # a file, a line, and the row's digest if the store has it


class Original(NamedTuple):
    """The row that an example came from, as scorers see it."""

    columns: dict[str, Any]
    prompt: str | list[Message]  # text if it came from a column of text; else all that comes before the last reply
    messages: list[Message]  # the prompt as messages, in either case
    expected: str = ""  # the expected reply, of a row that is read as a prompt
    expected_calls: tuple[dict[str, Any], ...] = ()  # its expected calls, where it gives them apart from the text
    chat: Chat | None = None  # for its tools and template arguments, without its messages
    opening: str = ""  # the start of the reply, if the row gives that
    conversation: Sequence[Message] = ()  # all of a trained chat's messages
    trained_turns: Sequence[int] = ()  # the indices of those that are trained

    def at_turn(self, turn: int) -> "Original":
        """Returns the row with all that comes before one of its trained turns as its prompt. Turns count from 0."""
        if not self.chat or not self.trained_turns:
            return self
        index = self.trained_turns[turn]
        messages = [_as_typed(message) for message in self.conversation[:index]]
        prompt = messages[-1]["content"] if self.chat.from_columns else messages
        return self._replace(prompt=prompt, messages=messages, opening=self.conversation[index].get(OPENING, ""))


class Rows:
    """Every row of some datasets' files, in memory."""

    def __init__(self, datasets: Sequence[TokenDataset]) -> None:
        recipes = {}  # datasets may share a store, whose file is read once
        for dataset in datasets:
            for store in dataset.stores:
                recipes[store.folder, store.file] = store.recipe

        # For each file and line, the rows there by their digests.
        self._by_line: dict[tuple[str, int], dict[int, dict[str, Any]]] = {}
        for recipe in recipes.values():
            for line, row in islice(recipe.rows(), recipe.limit):
                if isinstance(row, dict):
                    rows_on_line = self._by_line.setdefault((recipe.part.name, line), {})
                    rows_on_line[row_digest(row, recipe.task.reads_whole_rows)] = row

    def at(self, place: Place) -> dict[str, Any]:
        """Returns an example's row. A window of a long text has its own digest, and a text file has no columns."""
        file, line, digest = place
        rows_on_line = self._by_line.get((file, line), {})
        if digest not in rows_on_line and len(rows_on_line) > 1:
            raise Refused(f"{file} has long texts in several rows on line {line}. Save it as JSONL.")
        if row := rows_on_line.get(digest or 0):
            return row
        return next(iter(rows_on_line.values()), {})


def places_in(dataset: TokenDataset) -> list[Place]:
    """Returns where each example came from, in file order."""
    places: list[Place] = []
    for store, entries in dataset.entries():
        lines_and_digests = entries[["line", "row_digest"]].tolist()
        places += [(store.file, line, digest) for line, digest in lines_and_digests]
    return places


def columns_fingerprint(rows: Iterable[Mapping[str, Any]], names: Collection[str]) -> str:
    """Returns a digest of these columns of each row, whatever the file's format."""
    content = hashlib.sha256()
    for row in rows:
        cells = {name: repr(cell) if isinstance(cell, bytes) else as_text(cell) for name, cell in row.items()}
        chosen_cells = sorted((name, text) for name, text in cells.items() if name in names and text)
        content.update(json.dumps(chosen_cells).encode())
    return content.hexdigest()[:32]


def all_originals(datasets: Sequence[TokenDataset]) -> dict[Place, Original]:
    """Returns the row of every example in some datasets, by its place."""
    by_place: dict[Place, Original] = {}
    for dataset in datasets:
        places = places_in(dataset)
        by_place.update(zip(places, originals(dataset, places), strict=True))
    return by_place


def originals(dataset: TokenDataset, places: Sequence[Place]) -> list[Original]:
    """Finds the rows at these places, reading each file once.

    The digest tells apart the rows of a JSON array that stands on one line.
    """
    missing = set(places)
    lines_by_file: dict[str, set[int]] = {}
    for file, line, _ in places:
        lines_by_file.setdefault(file, set()).add(line)

    by_place: dict[Place, Original] = {}
    for store in dataset.stores:
        if store.file not in lines_by_file:
            continue
        recipe = store.recipe
        tags = TemplateTags(recipe.template)
        file = recipe.part.name
        lines = lines_by_file[file]
        last_line = max(lines)
        for line, row in recipe.rows():
            if line > last_line:
                break
            if line in lines and isinstance(row, dict):
                place = file, line, row_digest(row, recipe.task.reads_whole_rows)
                if place in missing:
                    missing.remove(place)
                    by_place[place] = _read_original(row, recipe, tags)
    if missing:
        file, line, _ = next(iter(missing))
        raise Refused(f"{file} has changed at line {line} since it was tokenized.")
    return [by_place[place] for place in places]


def _read_original(row: dict[str, Any], recipe: Recipe, tags: TemplateTags) -> Original:
    """Reads a row as the prompt for its last trained turn, or as a prompt with its expected reply if rows are such."""
    find_image = _leave_image_unread if recipe.template.images else None
    account = Account(recipe.ignored, find_image, recipe.is_literal)
    if recipe.task.kind == "prompts":
        return read_prompt(row, recipe.task, recipe.columns, account)

    record = tags.resolved(forms.to_record(row, recipe.columns, account), account)
    if not isinstance(record, Chat | Pair):
        return Original(row, "", [])
    chat = record.chosen if isinstance(record, Pair) else record
    trained_turns = [
        index
        for index, message in enumerate(chat.messages)
        if index and message["role"] == "assistant" and message.get("weight", 1)
    ]
    trains_only_last = recipe.rules.train_on == "last" or chat.is_desirable is not None
    if trains_only_last and not isinstance(record, Pair):
        trained_turns = trained_turns[-1:]
    without_messages = replace(chat, messages=[])
    original = Original(row, "", [], chat=without_messages, conversation=chat.messages, trained_turns=trained_turns)
    return original.at_turn(-1)


def read_prompt(row: dict[str, Any], task: Task, columns: Columns, account: Account) -> Original:
    """Reads a row as a prompt, with the reply that it expects if it has one."""
    chat = task.record(row, columns, account)
    assert not isinstance(chat, Pair)
    expected = forms.expected_reply(row, columns)
    expected_text = expected["content"].strip()
    if isinstance(chat, Text):
        return Original(row, chat.text, [{"role": "user", "content": chat.text}], expected_text)
    messages = [_as_typed(message) for message in chat.messages]
    prompt = messages[-1]["content"] if chat.from_columns else messages
    calls = tuple(call["function"] for call in expected.get("tool_calls", ()))
    return Original(row, prompt, messages, expected_text, calls, replace(chat, messages=[]))


def _leave_image_unread(given: Any) -> Any:
    return given


def _as_typed(message: Message) -> Message:
    """Returns a message as a user would type it: without the keys for training, and with images' marks spelled out."""
    fields = {key: value for key, value in message.items() if key not in ("weight", "images", OPENING)}
    return fields | {"content": message["content"].replace(IMAGE_MARK, TYPED_MARK)}
