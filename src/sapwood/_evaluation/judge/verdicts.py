"""Keeps a judge's verdicts in a file that is only appended to, so that a kill at any point leaves it readable."""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sapwood import _files
from sapwood._errors import UsersCodeFailed


class Verdict(NamedTuple):
    """What a judge made of one reply."""

    score: float | None  # from 0 to 1
    why_none: str = ""
    is_refusal: bool = False  # whether the request was turned away, which may not happen again


class VerdictLog:
    """The verdicts in one file, by their keys. Each line is a JSON object of those that were added together.

    Threads and processes may add to it at once. If two give a key different verdicts, the first in the file is read.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._is_synced = True

    @cached_property
    def verdicts(self) -> dict[str, Verdict]:
        """All the verdicts, which are read on first use. A line that a crash tore is left out."""
        verdicts: dict[str, Verdict] = {}
        with self._explaining_errors(), suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                for key, verdict in _parse_line(line).items():
                    verdicts.setdefault(key, verdict)
        return verdicts

    def add(self, verdicts: Mapping[str, Verdict]) -> None:
        """Appends verdicts, which after a kill are all there or all missing."""
        if not verdicts:
            return
        # The line break comes first, so that it ends any torn line.
        line = "\n" + json.dumps(verdicts)
        with self._lock, self._explaining_errors():
            self.verdicts.update(verdicts)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.write(line.encode())
            self._is_synced = False

    def sync(self) -> None:
        """Flushes what was added to the disk."""
        with self._lock, self._explaining_errors():
            if not self._is_synced:
                _files.sync(self._path)
            self._is_synced = True

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsersCodeFailed(f"The judge's verdicts can't be kept in {self._path}: {error.strerror}.") from None


def _parse_line(line: bytes) -> dict[str, Verdict]:
    """Returns a line's verdicts, or none if it is damaged."""
    try:
        verdicts = {key: Verdict(*fields) for key, fields in json.loads(line).items()}
        is_sound = all(verdict.score is None or 0 <= verdict.score <= 1 for verdict in verdicts.values())
    except (ValueError, TypeError, AttributeError):
        return {}
    return verdicts if is_sound else {}
