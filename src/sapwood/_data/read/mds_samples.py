"""Decodes a sample of MosaicML's MDS format, and reads the forms in which llm-foundry stores tokens there.

A sample has a uint32 for the size of each column that has no fixed one, and then the columns' bytes.
"""

import json
import struct
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sapwood._data.read.packed_tokens import marked_starts
from sapwood._data.read.shard import Packing
from sapwood._data.read.token_rows import IGNORED_LABEL
from sapwood._data.records import Pickled, TokenDocument, parse_json
from sapwood._forest import Array

_TOKEN_COLUMNS = ("tokens", "input_ids", "labels", "attention_mask")  # as bytes, llm-foundry's are int64
_ARRAY_DTYPES = {8: "u1", 9: "i1", 16: "<u2", 17: "<i2", 18: "<f2", 32: "<u4", 33: "<i4", 34: "<f4"}
_ARRAY_DTYPES |= {64: "<u8", 65: "<i8", 66: "<f8"}
_SCALARS = {np.dtype(dtype).name: dtype for dtype in _ARRAY_DTYPES.values()} | {"int": "<i8"}
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "str": bytes.decode,
    "str_int": int,
    "str_float": float,
    "str_decimal": bytes.decode,
    "json": lambda content: parse_json(content.decode()),
    "pkl": Pickled,
}


class Column(NamedTuple):
    """A column, as the index describes it."""

    name: str
    encoding: str
    size: int | None  # in bytes, if it is fixed

    @property
    def holds_array(self) -> bool:
        """Whether its cells are decoded as arrays."""
        return self.encoding.startswith("ndarray") or (self.encoding == "bytes" and self.name in _TOKEN_COLUMNS)


def cells_of(sample: bytes, columns: Sequence[Column]) -> dict[str, Any]:
    """Returns a sample's cells. Those in other encodings, such as images, stay bytes.

    It raises `ValueError`, `LookupError`, `struct.error` or `BadRow` if the sample is damaged.
    """
    num_sizes = sum(not column.size for column in columns)
    stored_sizes = iter(struct.unpack_from(f"<{num_sizes}I", sample))
    start = 4 * num_sizes
    cells = {}
    for column in columns:
        end = start + (column.size or next(stored_sizes))
        cells[column.name] = _decoded(sample[start:end], column)
        start = end
    if start != len(sample):
        raise ValueError("its columns' sizes don't add up")
    return cells


def _decoded(content: bytes, column: Column) -> Any:
    if column.encoding in _SCALARS:
        return np.frombuffer(content, _SCALARS[column.encoding]).item()
    if not column.holds_array:
        return _DECODERS.get(column.encoding, bytes)(content)
    if column.encoding != "bytes":
        return _array(content, column.encoding)
    if len(content) % 8:
        raise ValueError(f'the bytes of "{column.name}" aren\'t int64')
    return np.frombuffer(content, "<i8")


def _array(content: bytes, encoding: str) -> Array:
    """Decodes `ndarray:DTYPE:SHAPE`. Whichever of the two the encoding leaves out comes before the values."""
    _, *fixed = encoding.split(":")
    start = 0 if fixed else 1
    dtype = _SCALARS[fixed[0]] if fixed else _ARRAY_DTYPES[content[0]]
    if len(fixed) == 2:
        shape = json.loads(f"[{fixed[1]}]")
    else:
        num_axes, width_code = divmod(content[start], 4)
        lengths = np.frombuffer(content, f"<u{2**width_code}", num_axes, start + 1)
        shape = lengths.tolist()
        start += 1 + lengths.nbytes
    return np.frombuffer(content, dtype, offset=start).reshape(shape)


def documents_in(cells: dict[str, Any], packing: Packing) -> list[TokenDocument]:
    """Returns the documents in a sample's `tokens`. The first has the other cells, so that they are accounted for."""
    ids = cells.pop("tokens")
    if ids.dtype.kind not in "iu" or ids.ndim != 1:
        raise ValueError(f'"tokens" is an array of {ids.dtype} with the shape {ids.shape}, and no list of ids')
    other_cells = _with_lists(cells)
    documents = []
    for start, end in pairwise([0, *marked_starts(ids, packing).tolist(), len(ids)]):
        if end - start > 1:  # a lone token, such as padding, has no target
            documents.append(TokenDocument(ids[start:end], other_cells=other_cells))
            other_cells = {}
    return documents


def row_of(cells: dict[str, Any], end_token: int | None) -> dict[str, Any]:
    """Returns a sample as a row. llm-foundry's tokenized turns become `input_ids` with a label for each token.

    In such a turn, `input_ids` is the prompt and `labels` is the reply. An end token is added if the last has none.
    """
    row = _with_lists(cells)
    if _is_turn(row) and not _are_aligned(row["input_ids"], row["labels"]):
        row = {"turns": [row]}
    turns = row.get("turns")
    if not (turns and isinstance(turns, list) and all(map(_is_turn, turns))):
        return row

    ids = []
    labels = []
    for turn in row.pop("turns"):
        ids += turn["input_ids"] + turn["labels"]
        labels += [IGNORED_LABEL] * len(turn["input_ids"]) + turn["labels"]
    if end_token is not None and turns[-1]["labels"] and ids[-1] != end_token:
        ids.append(end_token)
        labels.append(end_token)
    return row | {"input_ids": ids, "labels": labels}


def _with_lists(cells: dict[str, Any]) -> dict[str, Any]:
    return {name: cell.tolist() if isinstance(cell, np.ndarray) else cell for name, cell in cells.items()}


def _is_turn(value: Any) -> bool:
    if not isinstance(value, dict) or value.keys() != {"input_ids", "labels"}:
        return False
    return all(isinstance(ids, list) for ids in value.values())


def _are_aligned(ids: list[int], labels: list[int]) -> bool:
    """Returns whether there is a label for each token, as transformers has it, or one that is shifted by a token."""
    if IGNORED_LABEL in labels:
        return True
    return len(ids) == len(labels) > 1 and (labels == ids or labels[:-1] == ids[1:])
