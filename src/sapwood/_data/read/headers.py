"""Finds the header of a table, in a CSV file or a workbook, and names each row's cells by it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from sapwood._errors import Refused

IsHeader = Callable[[list[str]], bool]  # whether a row's cells name the columns that a run wants

HEADER_SEARCH_ROWS = 30  # a title or notes may stand above the header


class HeaderCandidate(NamedTuple):
    """A row near the top of a table, which may be its header."""

    rows_above: int
    cells: list[str]
    separator: str = ""  # what a CSV file's line was split at


def guess_header(candidates: Iterable[HeaderCandidate], is_header: IsHeader) -> HeaderCandidate:
    """Returns the candidate that names the wanted columns, or else the likeliest, whose names an error can then list.

    The likeliest is the topmost row that has at least two filled cells. Of the ways to split one line, it is the one
    that fills the most cells. With no candidates, the result is a first row without cells.
    """

    def likelihood(candidate: HeaderCandidate) -> tuple[bool, int, int, int]:
        filled = sum(bool(cell.strip()) for cell in candidate.cells)
        return is_header(candidate.cells), min(filled, 2), -candidate.rows_above, filled

    return max(candidates, key=likelihood, default=HeaderCandidate(0, []))


def check_header(path: Path | str, line: int, header: list[str]) -> list[str]:
    """Returns a header's names as they are compared, stripped and case-folded. Refuses a name that stands twice."""
    names = [name.strip().casefold() for name in header]
    repeated = [name for name, times in Counter(names).items() if name and times > 1]
    if repeated:
        raise Refused(f'{path}, line {line}: two columns are named "{repeated[0]}". Rename one.')
    return names


def table_row(header: list[str], folded_names: list[str], cells: list[str]) -> dict[str, str] | None:
    """Returns a row's cells by their columns' names, or None if the row is empty or repeats the header.

    `folded_names` comes from `check_header`. A column with no name, such as pandas' index, goes by its number.
    """
    repeats_header = [cell.strip().casefold() for cell in cells] == folded_names
    if repeats_header or not any(cell.strip() for cell in cells):
        return None
    row = {}
    for number, (name, cell) in enumerate(itertools.zip_longest(header, cells, fillvalue=""), 1):
        name = name.strip()
        if name:
            row[name] = cell
        elif cell.strip():
            row[f"column {number}"] = cell
    return row
