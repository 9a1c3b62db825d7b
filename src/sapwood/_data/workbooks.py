"""The rows of a sheet in an Excel or OpenDocument workbook, as text."""

import datetime
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from sapwood._console import say
from sapwood._data.containers import LINES_ABOVE_HEADER, IsHeader, Row, check_header, table_row
from sapwood._data.records import BadRow
from sapwood._errors import Refused, first_line

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_MOST_BYTES = 2**27  # a sheet is read whole
_TOTALS = re.compile(r"(?i)(grand |sub)?(totals?|sum):?[-+\d\s.,%]*")

Grid = list[list[str]]


def read(path: Path, sheet: str | None, is_header: IsHeader, advance: Callable[[int], None]) -> Iterator[Row]:
    """Rows have the numbers that the sheet shows."""
    if (size := path.stat().st_size) > _MOST_BYTES:
        raise Refused(f"{path} is over the limit of {_MOST_BYTES // 2**20} MiB for a workbook. Save it as CSV.")
    if not (grid := _chosen(path, _sheets(path, sheet), is_header)):
        return
    above = _header_row(grid, is_header)
    names = check_header(path, above + 1, grid[above])
    last = max(number for number, cells in enumerate(grid, 1) if any(map(str.strip, cells)))
    for number, cells in enumerate(grid[above + 1 :], above + 2):
        advance(size * number // len(grid))
        if number == last and _TOTALS.fullmatch(" ".join(cells).strip()):
            yield number, BadRow("the last row looks like a row of totals")
        elif row := table_row(grid[above], names, cells):
            yield number, row


def _sheets(path: Path, asked: str | None) -> dict[str, Grid]:
    """The one that is asked for, or else all that are shown and hold anything."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with CalamineWorkbook.from_path(str(path)) as book:
            sheets = [one for one in book.sheets_metadata if one.typ == SheetTypeEnum.WorkSheet]
            names = [one.name for one in sheets if one.visible == SheetVisibleEnum.Visible]
            if asked and not (names := [one.name for one in sheets if _folded(one.name) == _folded(asked)]):
                every = [one.name for one in sheets]
                raise Refused(f'{path} has no sheet "{asked}"; it has {", ".join(every)}.')
            reads_merges = path.suffix.lower() != ".ods"  # calamine can't find merged cells there
            grids = {name: _grid(book, name, reads_merges) for name in names}
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            _fill_in_errors(path, grids)
    except (CalamineError, OSError, zipfile.BadZipFile, ElementTree.ParseError, KeyError) as error:
        raise Refused(f"Can't read {path}: {first_line(error)}") from None
    return {name: grid for name, grid in grids.items() if any(cell.strip() for row in grid for cell in row)}


def _folded(name: str) -> str:
    return name.strip().casefold()


def _grid(book: Any, name: str, reads_merges: bool) -> Grid:
    """A cell that is merged over several rows stands in each."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=reads_merges)
    grid = [list(map(_as_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    merged = sheet.merged_cell_ranges if reads_merges else []
    for (top, column), (bottom, _) in merged:
        for row in grid[top + 1 : bottom + 1]:
            row[column : column + 1] = grid[top][column : column + 1]
    return grid


def _fill_in_errors(path: Path, grids: dict[str, Grid]) -> None:
    """calamine gives a cell such as #N/A as an empty one."""
    with zipfile.ZipFile(path) as book:
        links = {
            one.get("Id"): one.get("Target", "") for one in ElementTree.XML(book.read("xl/_rels/workbook.xml.rels"))
        }
        for sheet in ElementTree.XML(book.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
            target = next(links[value] for key, value in sheet.items() if key.endswith("}id"))
            grid = grids.get(sheet.get("name", ""))
            if not grid or b't="e"' not in (xml := book.read(target[1:] if target[0] == "/" else f"xl/{target}")):
                continue
            for cell in ElementTree.XML(xml).iterfind(".//{*}c[@t='e'][@r]"):
                letters, row = re.findall(r"[A-Z]+|\d+", cell.get("r", ""))
                column = sum(26**place * (ord(letter) - 64) for place, letter in enumerate(reversed(letters)))
                with suppress(IndexError):
                    grid[int(row) - 1][column - 1] = cell.findtext("{*}v") or "#N/A"


def _as_text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e17 else f"{cell:.15g}"
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return str(cell)


def _chosen(path: Path, sheets: dict[str, Grid], is_header: IsHeader) -> Grid:
    if len(sheets) <= 1:
        return next(iter(sheets.values()), [])
    fitting = [name for name, grid in sheets.items() if any(map(is_header, grid[:LINES_ABOVE_HEADER]))]
    if len(fitting) != 1:
        raise Refused(f"{path} has several sheets: {', '.join(sheets)}. Name one with data.sheet=NAME.")
    say(f'Of the sheets in {path}, only "{fitting[0]}" has the columns, and is read.')
    return sheets[fitting[0]]


def _header_row(grid: Grid, is_header: IsHeader) -> int:
    """Where the wanted columns appear; failing that, the likeliest, for the message."""

    def likelihood(index: int) -> tuple[bool, int, int]:
        return is_header(grid[index]), min(sum(bool(cell.strip()) for cell in grid[index]), 2), -index

    return max(range(min(len(grid), LINES_ABOVE_HEADER)), key=likelihood)
