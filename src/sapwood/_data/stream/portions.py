"""Defines a portion: the examples that one rank's lanes give to a window. Ranks exchange portions as files."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sapwood._data.examples import Example
from sapwood._data.stream.lanes import Cursor


class Stretch(NamedTuple):
    """Examples that follow each other in a span."""

    title: str  # of the span
    examples: int


@dataclass
class Outcome:
    """What came of reading some lanes for one window, besides the examples."""

    cursors: list[Cursor] = field(default_factory=list)  # after it, for each of those lanes
    stretches: list[Stretch] = field(default_factory=list)
    notices: dict[str, str] = field(default_factory=dict)  # warnings, each under a key that its repeats share
    failure: str | None = None


def write(file: Path, outcome: Outcome, examples: Sequence[Example]) -> None:
    """Writes a portion, as a zip archive of arrays, whose checksums show any damage."""
    with file.open("wb") as opened:
        np.savez(
            opened,
            outcome=np.frombuffer(json.dumps(asdict(outcome)).encode(), np.uint8),
            tokens=np.concatenate([np.zeros(0, np.uint32), *(example.packed for example in examples)]),
            lengths=np.array([len(example) for example in examples], np.int32),
            lines=np.array([example.line for example in examples], np.int64),
        )


def read_outcome(file: Path) -> Outcome:
    """Returns a portion's outcome, without reading its tokens."""
    with np.load(file) as arrays:
        stored = json.loads(arrays["outcome"].tobytes())
    cursors = [Cursor(*fields) for fields in stored["cursors"]]
    return Outcome(cursors, [Stretch(*fields) for fields in stored["stretches"]], stored["notices"], stored["failure"])


def read_examples(file: Path, outcome: Outcome) -> Iterator[Example]:
    """Yields a portion's examples."""
    with np.load(file) as arrays:
        tokens = arrays["tokens"]
        ends = np.cumsum(arrays["lengths"], dtype=np.int64).tolist()
        lines = arrays["lines"].tolist()
    titles = (stretch.title for stretch in outcome.stretches for _ in range(stretch.examples))
    for start, end, title, line in zip([0, *ends], ends, titles, lines, strict=False):
        yield Example(tokens[start:end], file=title, line=line)
