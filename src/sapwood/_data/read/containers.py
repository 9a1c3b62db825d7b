"""Reads the rows of a file, each with its line number, in memory that doesn't grow with the file.

A container is a file format: JSON, JSON Lines, CSV, Parquet, Arrow or a document. What the rows mean is no concern
here. A row that can't be read is yielded as a `BadRow` and not raised, so that one pass finds them all.
"""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import IO, Any

from sapwood._data.read import documents
from sapwood._data.read.headers import (
    HEADER_SEARCH_ROWS,
    HeaderCandidate,
    IsHeader,
    check_header,
    guess_header,
    table_row,
)
from sapwood._data.records import (
    JSON,
    MAX_ROW_CHARACTERS,
    NOT_UTF8,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    Text,
    check_nesting,
    parse_json,
)
from sapwood._errors import Refused, first_line

Row = tuple[int, Any]  # a line number, and a row's value, a piece of text or a BadRow

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
PLAIN_SUFFIXES = (".txt", ".text", ".md")
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
SUFFIXES = (*ROW_SUFFIXES, *PLAIN_SUFFIXES)
_SEPARATORS = ",\t;|"
_TOTALS = re.compile(r"(?i)(grand |sub)?(totals?|sum):?[-+\d\s.,%]*")
_STARTS_WITH_A_CHAT = re.compile(  # a list of messages, on one line
    r'\s*\[ *\{ *("(content|value)": *"(\\.|[^"\\])*+", *)?"(role|from)": *"(?i:system|developer|user|human)"'
)
_BETWEEN_JSON_VALUES = re.compile(r"[\s,]*")
_PIECE = 2**15  # characters in one read of a file, and at most in one piece of a document
# Tokenizers don't merge across a space between words, or across a lone line break.
_SAFE_CUTS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\S)"))


def suffix_of(path: PurePath | str) -> str:
    """Returns the suffix that names a file's format, such as `.jsonl` for `chats.jsonl.gz`."""
    stem, suffix = os.path.splitext(path)
    if suffix.lower() in _COMPRESSIONS:
        suffix = os.path.splitext(stem)[1]
    return suffix.lower()


def is_compressed(path: PurePath | str) -> bool:
    """Returns whether a file's name says that the whole of it is compressed."""
    return os.path.splitext(path)[1].lower() in _COMPRESSIONS


def decompressed(raw: IO[bytes], path: Path) -> IO[bytes]:
    """Returns the content of an open file that has this name, decompressed if the name says so."""
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(raw, compression=_COMPRESSIONS.get(path.suffix.lower())))


def read(path: Path, is_header: IsHeader, advance: Callable[[int], None]) -> Iterator[Row]:
    """Yields a file's rows. `advance` is told now and then how many of the file's bytes have been read."""
    import pyarrow

    try:
        with path.open("rb") as raw:
            for index, row in enumerate(rows_in(raw, str(path), is_header)):
                if index % 64 == 0 and not raw.closed:  # a reader may close it before its last rows
                    advance(raw.tell())
                yield row
    except (OSError, pyarrow.ArrowException) as error:
        raise Refused(f"Can't read {path}: {first_line(error)}") from None


def rows_in(raw: IO[bytes], name: str, is_header: IsHeader) -> Iterator[Row]:
    """Returns the rows of an open file, whose path or URL is `name`."""
    from pyarrow import ipc

    suffix = suffix_of(Path(name))
    if suffix == ".parquet":
        return arrow_rows(open_parquet(raw).iter_batches(batch_size=256))
    if suffix == ".arrow":
        return arrow_rows(ipc.open_stream(raw))
    if suffix in documents.SUFFIXES:
        return _converted_rows(decompressed(raw, Path(name)), suffix)
    file = io.TextIOWrapper(decompressed(raw, Path(name)), encoding="utf-8-sig", errors="surrogateescape")
    return _text_file_rows(name, file, is_header)


def _text_file_rows(name: str, file: IO[str], is_header: IsHeader) -> Iterator[Row]:
    """Returns the rows of a document, a CSV file or JSON."""
    chunks = iter(lambda: file.read(_PIECE), "")
    head = next(chunks, "")
    suffix = suffix_of(name)
    if suffix not in SUFFIXES and (cause := _why_no_document(head)):  # only its content could tell
        return iter([(1, BadRow(cause))])
    if "\0" in head[:200]:
        raise Refused(f"{name} is {NOT_UTF8}.")
    if suffix not in ROW_SUFFIXES:
        return _document_rows(itertools.chain([head], chunks))
    if suffix in (".csv", ".tsv"):
        return _csv_rows(name, _bounded_lines(head, file), is_header)
    if are_json_lines(head):
        lines = enumerate(_bounded_lines(head, file), 1)
        return (row for number, line in lines for row in json_line_rows(number, line))
    return ((line, _as_row(value)) for line, value in _json_values(name, head, file))


def _why_no_document(head: str) -> str | None:
    if "\0" in head:
        return NOT_UTF8
    return "the file holds a private key" if documents.has_private_key(head) else None


def _converted_rows(file: IO[bytes], suffix: str) -> Iterator[Row]:
    """Yields the pieces of the text in a PDF, HTML or Word file, or else one bad row."""
    try:
        text = documents.text_of(file, suffix)
    except BadRow as bad:
        yield 1, bad
        return
    yield from _document_rows([text])


def are_json_lines(head: str) -> bool:
    """Returns whether JSON that starts like this has a row on each line, and isn't an array or indented objects."""
    opens_array_or_indented_object = re.match(r"\s*(\[|\{[ \t]*\r?\n)", head)
    return not opens_array_or_indented_object or bool(_STARTS_WITH_A_CHAT.match(head))


def _as_row(value: Any) -> Any:
    return {"messages": value} if _is_a_chat(value) else value


def _is_a_chat(row: Any) -> bool:
    """Returns whether a row is a bare list of messages."""
    if not isinstance(row, list) or not row:
        return False
    return isinstance(row[0], dict) and bool(row[0].keys() & {"role", "from"})


def _bounded_lines(head: str, file: IO[str]) -> Iterator[str]:
    """Yields the lines of a file whose `head` has already been read.

    A line over the size limit for a row is cut just past that limit, and the rest of it is never kept.
    """
    *whole_lines, line = head.split("\n")
    for text in whole_lines:
        yield f"{text}\n"
    while True:
        line += file.readline(MAX_ROW_CHARACTERS + 2 - len(line))
        if not line:
            return
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(MAX_ROW_CHARACTERS)
        line = ""


def json_line_rows(number: int, line: str) -> list[Row]:
    """Returns the row on a line of JSON Lines, or none if the line is blank."""
    if len(line) > MAX_ROW_CHARACTERS + 1:
        return [(number, BadRow(TOO_LARGE))]
    if line.isspace():
        return []
    try:
        return [(number, _as_row(parse_json(line.lstrip("\ufeff").rstrip())))]
    except BadRow as bad:
        return [(number, bad)]


def _json_values(name: str, buffer: str, file: IO[str]) -> Iterator[Row]:
    """Yields the items of a JSON array, or objects that each span several lines. `buffer` is what was read so far.

    The standard library's `raw_decode` does the parsing. This function only moves a buffer along the file and counts
    lines, which none of our dependencies does: `json.load` and pydantic's `from_json` need the whole text in memory,
    and `pyarrow.json` reads no array of rows and wants one type for each column. None gives a row's line number.

    A fault refuses the whole file, since the next row can't be found after it.
    """
    is_in_array = buffer.lstrip().startswith("[")
    position = buffer.index("[") + 1 if is_in_array else 0
    line = 1
    counted_to = 0  # `line` is the number of the line at this place in the buffer
    while True:
        position = _BETWEEN_JSON_VALUES.match(buffer, position).end()  # type: ignore[union-attr]
        line += buffer.count("\n", counted_to, position)
        counted_to = position
        if is_in_array and buffer.startswith("]", position):
            is_in_array = False
            position += 1
            continue
        try:
            value, position = JSON.raw_decode(buffer, position)
            check_nesting(value)
        except (RecursionError, BadRow):
            raise Refused(f"{name}, line {line}: the row is {TOO_DEEP}.") from None
        except ValueError as error:
            # The value may only be cut off by the buffer's end, so double what there is of it, up to the limit.
            unparsed = len(buffer) - position
            room = max(MAX_ROW_CHARACTERS - unparsed, 0)
            if more := file.read(min(max(unparsed, _PIECE), room)):
                buffer = buffer[position:] + more
                position = counted_to = 0
                continue
            if not unparsed and not is_in_array:
                return
            line += buffer.count("\n", position, getattr(error, "pos", position))
            raise Refused(f"{name}, line {line}: {_describe_json_fault(error, unparsed)}.") from None
        yield line, value


def _describe_json_fault(error: ValueError, unparsed: int) -> str:
    """Returns why the last `unparsed` characters that were read aren't a row."""
    if not unparsed:
        fault = "the array never ends"
    elif isinstance(error, json.JSONDecodeError):
        fault = error.msg.lower().removesuffix(" at")
    else:
        fault = "a bad number"
    cause = f"not JSON ({fault})"
    if unparsed >= MAX_ROW_CHARACTERS:
        cause += f", or {TOO_LARGE}"
    return cause


def _csv_rows(file_name: str, lines: Iterator[str], is_header: IsHeader) -> Iterator[Row]:
    """Yields the rows below a CSV file's header. The header's line and the separator are both guessed."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top_lines = list(itertools.islice(lines, HEADER_SEARCH_ROWS))
    if not any(line.strip() for line in top_lines):
        return
    lines_above, header, separator = guess_header(_header_candidates(top_lines), is_header)
    if len(header) <= 1:  # one column has no separator
        separator = "\0"
    header_line = lines_above + 1
    folded_names = check_header(file_name, header_line, header)
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # typed as "a, b, c"

    body = itertools.chain(top_lines[header_line:], lines)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    while True:
        number = header_line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                yield number, BadRow(TOO_LARGE)
            else:
                yield number, BadRow("a quotation mark isn't closed or doubled")
            continue
        if sum(map(len, cells)) + len(cells) > MAX_ROW_CHARACTERS:
            yield number, BadRow(TOO_LARGE)
        elif any(cell.strip() for cell in cells[len(header) :]):
            yield number, BadRow(f"more cells than the header (put a cell that holds {separator!r} in quotes)")
        elif row := table_row(header, folded_names, cells):
            yield number, row


def _header_candidates(lines: list[str]) -> list[HeaderCandidate]:
    """Returns each line that starts a row, split at each possible separator."""
    continuations: set[int] = set()
    for separator in _SEPARATORS:
        continuations.update(_lines_within_cells(lines, separator))
    candidates = []
    for index, line in enumerate(lines):
        if index in continuations or len(line) > MAX_ROW_CHARACTERS:
            continue
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator), [])
            candidates.append(HeaderCandidate(index, cells, separator))
    return candidates


def _lines_within_cells(lines: list[str], separator: str) -> Iterator[int]:
    """Yields the index of each line that continues a quoted cell from the line before."""
    reader = csv.reader(lines, delimiter=separator)
    row_start = 0
    with suppress(csv.Error):
        for _ in reader:
            yield from range(row_start + 1, reader.line_num)
            row_start = reader.line_num


def with_totals_refused(rows: Iterator[Row]) -> Iterator[Row]:
    """Yields a table's rows, with a `BadRow` in place of the last if it only adds up the others."""
    last = next(rows, None)
    if last is None:
        return
    for row in rows:
        yield last
        last = row
    line, cells = last
    if isinstance(cells, dict) and _TOTALS.fullmatch(" ".join(cells.values()).strip()):
        yield line, BadRow("the last row looks like a row of totals")
    else:
        yield last


def open_parquet(raw: IO[bytes]) -> Any:
    """Returns pyarrow's reader of an open Parquet file, which holds no whole row group in memory."""
    from pyarrow import parquet

    return parquet.ParquetFile(
        raw, buffer_size=2**20, pre_buffer=False, arrow_extensions_enabled=True, page_checksum_verification=True
    )


def arrow_rows(batches: Iterable[Any], first: int = 1, num_skipped: int = 0) -> Iterator[Row]:
    """Yields the rows of Arrow's record batches, numbered from `first`, but for the first `num_skipped`."""
    wanted = first + num_skipped
    for batch in batches:
        columns = [(column.name, column.type) for column in batch.schema]
        start = max(wanted - first, 0)
        for number, row in enumerate(batch[start:].to_pylist(), first + start):
            try:
                decoded = {name: _decode_arrow_json(row[name], arrow_type) for name, arrow_type in columns}
                yield from columnar([decoded], number)
            except BadRow as bad:
                yield number, bad
        first += len(batch)


def _decode_arrow_json(value: Any, arrow_type: Any) -> Any:
    """Decodes whatever Arrow holds as JSON text within a cell, as it does for `datasets`' Json feature."""
    if isinstance(value, str):
        is_json = getattr(arrow_type, "extension_name", "") == "arrow.json"
        return parse_json(value) if is_json else value
    if isinstance(value, dict) and hasattr(arrow_type, "fields"):
        return {field.name: _decode_arrow_json(value[field.name], field.type) for field in arrow_type.fields}
    is_typed_list = isinstance(value, list) and hasattr(arrow_type, "value_type")
    if is_typed_list and value and not isinstance(value[0], int | float):
        return [_decode_arrow_json(item, arrow_type.value_type) for item in value]
    return value


def columnar(rows: Iterable[dict[str, Any]], first: int = 1) -> Iterator[Row]:
    """Numbers rows that come from Arrow, starting at `first`, and checks their size and depth.

    Arrow gives every row every key that any row has, as nulls. Those within a cell weren't in the original data, so
    they are dropped.
    """
    characters = 0

    def drop_nulls_and_count(value: Any) -> Any:
        nonlocal characters
        if isinstance(value, dict):
            return {key: drop_nulls_and_count(item) for key, item in value.items() if item is not None}
        characters += len(value) if isinstance(value, str) else 1
        if isinstance(value, list):
            return [drop_nulls_and_count(item) for item in value]
        return value

    for number, row in enumerate(rows, first):
        characters = 0
        try:
            check_nesting(row)
            row = {name: drop_nulls_and_count(cell) for name, cell in row.items()}
            if characters > MAX_ROW_CHARACTERS:
                yield number, BadRow(TOO_LARGE)
            else:
                yield number, row
        except BadRow as bad:
            yield number, bad


def _document_rows(chunks: Iterable[str]) -> Iterator[Row]:
    """Yields the pieces of a plain text file, each with the line that it starts on. A blank file has none."""
    line = 1
    for piece in pieces(chunks):
        is_blank_document = piece.first and piece.last and not piece.text.strip()
        if not is_blank_document:
            yield line, piece
        line += piece.text.count("\n")


def pieces(chunks: Iterable[str]) -> Iterator[Text]:
    """Joins the chunks of one document, and cuts it into pieces that can be tokenized apart."""
    buffer = ""
    is_first = True
    for chunk in chunks:
        buffer += chunk
        start = 0
        while len(buffer) - start > _PIECE:
            end = _end_of_piece(buffer, start)
            yield Text(buffer[start:end], is_first, last=False)
            start = end
            is_first = False
        buffer = buffer[start:]
    yield Text(buffer, is_first, last=True)


def _end_of_piece(text: str, start: int) -> int:
    """Returns a safe place to end the piece that begins at `start`, or its greatest length's end if there is none."""
    limit = start + _PIECE
    for safe_cut in _SAFE_CUTS:
        if match := safe_cut.match(text, start, limit):
            return match.end()
    return limit
