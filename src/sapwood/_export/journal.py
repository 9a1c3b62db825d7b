"""Keeps results on disk as they come, so that an interrupted command can go on."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sapwood._console import say
from sapwood._errors import Refused, SapwoodError


class Journal:
    """A hidden file beside the target. Its first line says what the work is, and each other is a list of results."""

    def __init__(self, target: Path) -> None:
        self._path = target.with_name(f".{target.name}.journal")

    def open(self, identity: str) -> int:
        """How many results it already has for this work. A line that a kill cut short is dropped."""
        head, results = f"{identity}\n".encode(), 0
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b") as file:
                file.seek(0)
                if (found := file.readline()) != head:
                    if found:
                        say("The model, rows or settings have changed since the interruption, so it starts again.")
                    file.truncate(0)
                    file.write(head)
                    return 0
                whole = len(head)
                for line in (line for line in file if line.endswith(b"\n")):
                    results, whole = results + len(json.loads(line)), whole + len(line)
                file.truncate(whole)
        except OSError as error:
            raise Refused(f"Can't write in {self._path.parent}: {error.strerror}.") from None
        except ValueError:
            raise Refused(f"{self._path} is damaged. Remove it to start again.") from None
        return results

    def add(self, results: list[Any]) -> None:
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(results) + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise SapwoodError(
                f"Can't write {self._path}: {error.strerror}. Mend that, and run the same command."
            ) from None

    def entries(self) -> Iterator[Any]:
        with self._path.open() as file:
            next(file)
            for line in file:
                yield from json.loads(line)

    def remove(self) -> None:
        self._path.unlink()
