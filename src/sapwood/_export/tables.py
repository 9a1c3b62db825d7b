"""Writes rows as JSONL, CSV or Parquet, in memory that doesn't grow with their number."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from sapwood._config.given_rows import as_json
from sapwood._data.records import as_text

Row = dict[str, Any]
Rows = Callable[[], Iterator[Row]]  # is called again for each pass
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_ROWS_IN_A_GROUP = 4096


def _json_lines(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(row, ensure_ascii=False, default=_as_json) + "\n" for row in rows())


def _csv(path: Path, rows: Rows) -> None:
    names = list(dict.fromkeys(name for row in rows() for name in row))
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, names))
        writer.writerows([_cell(row.get(name)) for name in names] for row in rows())


def _text(value: Any) -> str:
    return _as_json(value) if isinstance(value, bytes) else as_text(value)


def _as_json(value: Any) -> str:
    """Bytes, such as an image's, become a data URL."""
    return as_json(value) if isinstance(value, bytes) else str(value)


def _cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    text = _text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _parquet(path: Path, rows: Rows) -> None:
    """A column whose cells have no type in common is written as text."""
    import pyarrow
    from pyarrow import parquet

    types: dict[str, Any] = {}
    for group in _groups(rows()):
        for name in dict.fromkeys(name for row in group for name in row):
            types[name] = _common_type(types.get(name, pyarrow.null()), [row.get(name) for row in group])
    schema = pyarrow.schema({name: pyarrow.string() if kind is None else kind for name, kind in types.items()})

    def cell(value: Any, name: str) -> Any:
        is_kept = value is None or types[name] is not None
        return value if is_kept else _text(value).encode(errors="backslashreplace").decode()

    with parquet.ParquetWriter(path, schema) as writer:
        for group in _groups(rows()):
            writer.write_table(
                pyarrow.table({name: [cell(row.get(name), name) for row in group] for name in types}, schema)
            )


def _groups(rows: Iterator[Row]) -> Iterator[list[Row]]:
    return iter(lambda: list(islice(rows, _ROWS_IN_A_GROUP)), [])


def _common_type(so_far: Any, cells: list[Any]) -> Any:
    import pyarrow

    if so_far is None:
        return None
    try:
        schemas = [pyarrow.schema({"column": kind}) for kind in (so_far, pyarrow.array(cells).type)]
        kind = pyarrow.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return None
    return None if "struct<>" in str(kind) else kind  # which Parquet can't hold


WRITERS = {".jsonl": _json_lines, ".ndjson": _json_lines, ".csv": _csv, ".parquet": _parquet}
