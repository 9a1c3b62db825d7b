"""Describes a file as a listing gave it, on this machine or in a store, and reads any part of it without a copy.

Each block that is read is checked against the listing, so that a file which is replaced meanwhile is never mixed in.
"""

import io
import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

from sapwood._errors import ShardFailed, first_line
from sapwood._remote import promptly

_CONTENT_TAGS = ("ETag", "etag", "md5Hash", "blob_id")  # the entries of stores' listings that change with the content
_FIRST_BLOCK = 2**16
_LARGEST_BLOCK = 2**20
_SECONDS_TO_REAPPEAR = 15  # a store that is starting may deny that it has a file


@dataclass(frozen=True)
class StoredFile:
    """A file, as it was when it was listed."""

    store: Any = field(compare=False, repr=False)  # fsspec's file system
    path: str  # in that file system
    name: str  # for messages: a path as the user would type it, or a URL
    relative: PurePosixPath  # within its source, which stays the same when the source is moved
    size: int
    tag: str  # changes with the content; it is empty where the store has no such thing, as on a disk
    modified: str  # the time of modification, where there is no tag

    @classmethod
    def listed(cls, store: Any, details: Mapping[str, Any], name: str, relative: PurePosixPath) -> "StoredFile":
        """Returns the file that fsspec describes with these `details`, from `info`, `find` or `glob`."""
        return cls(store, details["name"], name, relative, *_version_in(details))

    @property
    def is_local(self) -> bool:
        """Whether the file is on this machine's own file systems."""
        return isinstance(self.store, LocalFileSystem)

    def open(self, on_error: "OnError") -> IO[bytes]:
        """Returns the file, open for reading and seeking."""
        return io.BufferedReader(_Blocks(self, on_error), _LARGEST_BLOCK)


# It is called when a store fails to answer, with the number of the attempt, from 1. It returns to have another made.
OnError = Callable[[StoredFile, Exception, int], None]


def give_up_soon(file: StoredFile, error: Exception, attempt: int) -> None:
    """The `OnError` of a command that someone is waiting for."""
    if file.is_local or attempt == 3 or isinstance(error, TimeoutError):
        raise ShardFailed(f"{file.name} can't be read: {first_line(error)}")
    time.sleep(attempt)


def _version_in(details: Mapping[str, Any]) -> tuple[int, str, str]:
    """Returns the size, the content's tag and the time of modification in what fsspec says of a file."""
    tag = next((str(details[key]).strip('"') for key in _CONTENT_TAGS if details.get(key)), "")
    modified = "" if tag else str(details.get("mtime", ""))
    return details["size"], tag, modified


class _Blocks(io.RawIOBase):
    """Reads a file with one request for each block. Blocks grow for as long as the file is read in order."""

    def __init__(self, file: StoredFile, on_error: OnError) -> None:
        self._file = file
        self._on_error = on_error
        self._position = 0
        self._block_size = _FIRST_BLOCK

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position != self._position:
            self._block_size = _FIRST_BLOCK
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + min(len(buffer), self._block_size), self._file.size)
        if end <= self._position:
            return 0
        block = self._fetch(self._position, end)
        buffer[: len(block)] = block
        self._position = end
        self._block_size = min(2 * self._block_size, _LARGEST_BLOCK)
        return len(block)

    def _fetch(self, start: int, end: int) -> bytes:
        """Returns some of the file's bytes, trying for as long as `on_error` allows."""
        file = self._file
        denied_since = None
        attempts = itertools.count(1)
        while True:
            try:
                if file.is_local:
                    return self._checked_block(start, end)
                return promptly(lambda: self._checked_block(start, end))
            except ShardFailed:
                raise
            except (FileNotFoundError, PermissionError) as error:
                denied_since = denied_since or time.monotonic()
                if file.is_local or time.monotonic() - denied_since > _SECONDS_TO_REAPPEAR:
                    is_gone = isinstance(error, FileNotFoundError)
                    cause = "is missing" if is_gone else f"can't be read: {first_line(error)}"
                    raise ShardFailed(f"{file.name} {cause}.") from None
                self._on_error(file, error, next(attempts))
            except Exception as error:  # each store has its own
                denied_since = None
                self._on_error(file, error, next(attempts))

    def _checked_block(self, start: int, end: int) -> bytes:
        file = self._file
        try:
            block: bytes = file.store.cat_file(file.path, start=start, end=end)
        finally:  # a file that has shrunk makes the store refuse the range
            if _version_in(file.store.info(file.path)) != (file.size, file.tag, file.modified):
                raise ShardFailed(f"{file.name} has been changed since it was listed.")
        if len(block) != end - start:
            raise OSError(f"the store gave {len(block):,} bytes in place of {end - start:,}")
        return block
