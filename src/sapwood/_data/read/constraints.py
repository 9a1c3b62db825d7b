"""Reads a row's own choices or JSON schema, from the columns that the `sampling` settings name."""

from typing import Any, NamedTuple

from sapwood._config.sampling import MAX_CHOICES, Sampling, column_in
from sapwood._data.read.fields import Account, Fields, is_empty, structured
from sapwood._data.read.patterns import cell_at, fields_in, fill_in, require_columns
from sapwood._data.records import BadRow, as_text


class RowConstraint(NamedTuple):
    """What a row says that its reply must be. It is empty if the settings name no column for that."""

    choices: tuple[str, ...] = ()
    json_schema: dict[str, Any] | None = None


def constraint_columns(sampling: Sampling) -> set[str]:
    """Returns the names, in lower case, of the columns from which each row's constraint is read."""
    paths = {name.strip().casefold() for pattern in _patterns(sampling) for name in fields_in(pattern)}
    return paths | {path.partition(".")[0] for path in paths}


def _patterns(sampling: Sampling) -> tuple[str, ...]:
    """Returns the settings' values that may have `{column}` fields."""
    if sampling.json_schema and column_in(sampling.json_schema):
        return (sampling.json_schema,)
    return sampling.choices if isinstance(sampling.choices, tuple) else ()


def read_constraint(row: Any, sampling: Sampling) -> RowConstraint:
    """Returns a row's own choices or schema. Raises `BadRow` if it should have them and they can't be read."""
    if not constraint_columns(sampling):
        return RowConstraint()
    fields = Fields(row, "the row", Account())
    patterns = _patterns(sampling)
    for pattern in filter(fields_in, patterns):
        require_columns(pattern, tuple(fields))

    column = column_in(patterns[0])
    if column and sampling.json_schema:
        return RowConstraint(json_schema=_structured_cell(fields, column, dict, "a JSON schema"))
    if column and len(patterns) == 1:
        texts = [_choice_text(item, column) for item in _structured_cell(fields, column, list, "a list of choices")]
    else:
        texts = [fill_in(pattern, fields).strip() for pattern in patterns if not _has_only_blanks(pattern, fields)]
    choices = tuple(dict.fromkeys(texts))
    if not choices:
        raise BadRow("the row has no choices")
    if len(choices) > MAX_CHOICES:
        raise BadRow(f"the row has over {MAX_CHOICES:,} choices")
    return RowConstraint(choices=choices)


def _structured_cell(fields: Fields, column: str, kind: type, what: str) -> Any:
    """Returns a cell that is a list or an object, or is JSON text of one."""
    cell = cell_at(fields, column)
    cause = f'"{column}" should hold {what}'
    if is_empty(cell) and not isinstance(cell, kind):
        raise BadRow(cause, "it is empty")
    try:
        value = structured(cell)
    except BadRow as bad:
        raise BadRow(cause, str(bad)) from None
    if not isinstance(value, kind):
        raise BadRow(cause, f"it has {str(cell)[:60]}")
    return value


def _choice_text(item: Any, column: str) -> str:
    if is_empty(item) or isinstance(item, list | dict):
        raise BadRow(f'"{column}" has a choice that is blank, or is neither text nor a number')
    return as_text(item).strip()


def _has_only_blanks(pattern: str, fields: Fields) -> bool:
    """Returns whether a choice reads columns and all are blank, as in a row with fewer options than the others."""
    cells = [cell_at(fields, name) for name in fields_in(pattern)]
    return bool(cells) and all(map(is_empty, cells))
