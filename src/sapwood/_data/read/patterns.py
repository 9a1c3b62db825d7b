"""Reads from a row what `data.prompt`, `data.response` and settings like them name.

Such a setting holds a pattern: a column's name, a dotted path into a column, or text with `{column}` fields.
"""

from collections.abc import Iterable
from typing import Any

from sapwood._config.data import Columns
from sapwood._config.values import COLUMN_FIELD
from sapwood._data.read.fields import Account, Fields, is_empty, structured
from sapwood._data.read.messages import TYPED_MARK
from sapwood._data.records import BadRow, as_text
from sapwood._errors import did_you_mean


def fields_in(pattern: str | None) -> list[str]:
    """Returns the names in a pattern's `{column}` fields, each once."""
    return list(dict.fromkeys(COLUMN_FIELD.findall(pattern or "")))


def cells_filled_in(row: Any, columns: Columns) -> list[Any]:
    """Returns the cells that the named columns take from a row, if the settings put text of their own around them."""
    if not (columns.text or columns.prompt):
        return []
    patterns = [pattern for pattern in (columns.text, columns.prompt, columns.response) if pattern]
    if not any(COLUMN_FIELD.search(pattern) or TYPED_MARK in pattern for pattern in patterns):
        return []
    fields = Fields(row, "the row", Account())
    cells = []
    for pattern in patterns:
        cells += [cell_at(fields, name) for name in dict.fromkeys(_columns_in(pattern))]
    return cells


def in_pattern(pattern: str | None, text: str) -> str:
    """Returns a pattern with `text` in place of its one column.

    The text is returned as it is if it already has the pattern's wording around it, or if there isn't just one column.
    """
    names = fields_in(pattern)
    if not pattern or len(names) != 1:
        return text
    wording = pattern.split(f"{{{names[0]}}}")
    if len(wording) == 2 and text.startswith(wording[0]) and text.endswith(wording[-1]):
        return text
    return text.join(wording)


def _columns_in(pattern: str) -> list[str]:
    """Returns the columns that a pattern reads."""
    if names := COLUMN_FIELD.findall(pattern):
        return names
    if TYPED_MARK in pattern:  # a question about an image may be the same for every row
        return []
    return [pattern]


def require_columns(pattern: str, names: tuple[str, ...]) -> None:
    """Raises `BadRow` if a pattern reads a column that isn't among a row's `names`."""
    for name in _columns_in(pattern):
        path = name.strip().casefold()
        outermost = path.partition(".")[0]
        if path not in names and outermost not in names:
            raise BadRow(f'no column "{name}"{did_you_mean(name, names)}; the columns are {list_columns(names)}')


def list_columns(names: tuple[str, ...]) -> str:
    """Returns the names of columns for an error message, shortened if they are long or many."""
    text = ", ".join(name[:40] for name in names[:20])
    if len(names) > 20:
        text += f" and {len(names) - 20:,} more"
    return text


def cell_at(fields: Fields, path: str) -> Any:
    """Returns a row's cell by its column's name, or what a dotted path such as `answers.0.text` leads to within one."""
    name = path.strip().casefold()
    if name in fields:
        return fields.take(name)
    column, *steps = name.split(".")
    value = fields.take(column)
    for step in steps:
        if is_empty(value):
            return None
        children = _children_of(value)
        if step not in children:
            raise BadRow(f'"{path}" leads nowhere: there is no "{step}"{did_you_mean(step, children)}')
        value = children[step]
    return value


def _children_of(value: Any) -> dict[str, Any]:
    """Returns the items of a list or an object, which may be JSON text, by the step of a path that leads to each."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = structured(value)
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, list):
        items = enumerate(value)
    elif isinstance(value, dict):
        items = value.items()
    return {str(key).casefold(): item for key, item in items}


def fill_in(pattern: str, fields: Fields) -> str:
    """Returns a pattern with each of its `{column}` fields replaced by the row's cell."""
    return COLUMN_FIELD.sub(lambda match: as_text(cell_at(fields, match[1])), pattern)


def text_of(pattern: str, fields: Fields, what: str) -> str:
    """Returns the text that a pattern gives for a row. Raises `BadRow`, about `what`, if all its cells are blank."""
    cells = {name: as_text(cell_at(fields, name)) for name in _columns_in(pattern)}
    if TYPED_MARK not in pattern and not any(cell.strip() for cell in cells.values()):
        raise BadRow(f"the {what} is empty")
    return cells[pattern] if pattern in cells else fill_in(pattern, fields)
