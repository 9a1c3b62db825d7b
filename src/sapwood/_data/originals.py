"""Finds the rows that examples came from, for code that wants their other columns."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from sapwood._data import forms
from sapwood._data.dataset import TokenDataset
from sapwood._data.encode import row_digest
from sapwood._data.examples import Example
from sapwood._data.fields import Account
from sapwood._data.messages import TYPED_MARK
from sapwood._data.records import IMAGE_MARK, Chat, Message, Pair, Text
from sapwood._data.store import Recipe
from sapwood._errors import Refused

Place = tuple[str, int, int | None]  # a file, a line, and the row's digest if the store has it


class Original(NamedTuple):
    """A row, as scorers see it."""

    columns: dict[str, Any]
    prompt: str | list[Message]  # text if it came from a column of text; else all that comes before the last reply
    messages: list[Message]  # those, in either case
    expected: str = ""  # of a row that is read as a prompt


class Rows:
    """Every row of some datasets' files, in memory."""

    def __init__(self, datasets: Sequence[TokenDataset]) -> None:
        self._by_line: dict[tuple[str, int], dict[int, dict[str, Any]]] = {}
        for recipe in {
            (store.folder, store.file): store.recipe for dataset in datasets for store in dataset.stores
        }.values():
            for line, row in islice(recipe.rows(), recipe.limit):
                if isinstance(row, dict):
                    self._by_line.setdefault((recipe.part.name, line), {})[row_digest(row)] = row

    def of(self, example: Example) -> dict[str, Any]:
        """A window of a long text has its own digest, and a text file has no columns."""
        rows = self._by_line.get((example.file, example.line), {})
        if example.row_digest not in rows and len(rows) > 1:
            raise Refused(f"{example.file} has long texts in several rows on line {example.line}. Save it as JSONL.")
        return rows.get(example.row_digest or 0) or next(iter(rows.values()), {})


def all_originals(datasets: Sequence[TokenDataset]) -> dict[Place, Original]:
    found: dict[Place, Original] = {}
    for dataset in datasets:
        entries = [(store.file, own[["line", "row_digest"]].tolist()) for store, own in dataset.entries()]
        places = [(file, line, digest) for file, own in entries for line, digest in own]
        found.update(zip(places, originals(dataset, places), strict=True))
    return found


def originals(dataset: TokenDataset, places: Sequence[Place]) -> list[Original]:
    """Reads each file once. The digest tells apart the rows of a JSON array that stands on one line."""
    wanted, lines, found = set(places), {place[:2] for place in places}, dict[Place, Original]()
    for recipe in (store.recipe for store in dataset.stores):
        file, last = recipe.part.name, max((line for file, line in lines if file == recipe.part.name), default=0)
        for line, row in recipe.rows():
            if line > last:
                break
            if (file, line) in lines and isinstance(row, dict):
                for place in wanted & {(file, line, row_digest(row)), (file, line, None)} - found.keys():
                    found[place] = _original(row, recipe)
    for file, line, _ in wanted - found.keys():
        raise Refused(f"{file} has changed at line {line} since it was tokenized.")
    return [found[place] for place in places]


def _original(row: dict[str, Any], recipe: Recipe) -> Original:
    account, expected = Account(recipe.ignored, (lambda given: given) if recipe.template.images else None), ""
    if recipe.task.kind == "prompts":
        chat, expected = forms.to_prompt(row, recipe.columns, account), forms.answer_of(row, recipe.columns)
        if isinstance(chat, Text):
            return Original(row, chat.text, [{"role": "user", "content": chat.text}], expected)
        before = list(map(_as_typed, chat.messages))
    else:
        record = forms.to_record(row, recipe.columns, account)
        if not isinstance(record, Chat | Pair):
            return Original(row, "", [])
        chat = record.chosen if isinstance(record, Pair) else record
        replies = [n for n, one in enumerate(chat.messages) if one["role"] == "assistant" and one.get("weight", 1)]
        before = list(map(_as_typed, chat.messages[: replies[-1]]))
    return Original(row, before[-1]["content"] if chat.from_columns else before, before, expected)


def _as_typed(message: Message) -> Message:
    own = {key: value for key, value in message.items() if key not in ("weight", "images")}
    return own | {"content": message["content"].replace(IMAGE_MARK, TYPED_MARK)}
