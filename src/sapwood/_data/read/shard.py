"""Defines a shard: one of a corpus's files, whose rows can be read from any place that an earlier reading reached."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

from sapwood._data.read.containers import Row
from sapwood._data.read.headers import IsHeader
from sapwood._data.read.stored_files import OnError, StoredFile, give_up_soon

BYTES_PER_TOKEN = 4  # in the cache, and roughly in text


class Place(NamedTuple):
    """A place between a shard's rows. Runs store it, so what a kind of shard means by it must never change."""

    offset: int = 0  # in a unit that the kind of shard chooses; zero is the start of the span that is being read
    line: int = 0  # the number of the row before it


class Chunk(NamedTuple):
    """Rows that are only ever read together. Nearly always, that is one row."""

    rows: list[Row]
    size: int  # about how many bytes of text they hold, with `BYTES_PER_TOKEN` for each ready token; at least 1
    after: Place


class Packing(NamedTuple):
    """What decides where packed tokens are cut into documents."""

    end_token: int | None
    begin_token: int | None  # if the tokenizer puts one before every text
    window: int  # the length of the windows that the documents will become


NO_PACKING = Packing(None, None, window=2048)  # for a command that has no use for packed tokens


@dataclass(frozen=True)
class Reading:
    """What reading a shard needs to know besides the shard."""

    is_header: IsHeader
    packing: Packing = NO_PACKING
    on_error: OnError = give_up_soon

    def open(self, file: StoredFile) -> IO[bytes]:
        """Returns a file, open for reading and seeking."""
        return file.open(self.on_error)


class Shard(ABC):
    """A file of rows. Making one reads nothing, so that a corpus can be listed quickly.

    A span is a range of the file's bytes. Spans that cover the file without overlapping give each row exactly once.
    """

    is_divisible = False  # whether a span may be less than the whole file
    expansion = 1.0  # a fixed guess at its chunks' total size over the file's size

    def __init__(self, file: StoredFile) -> None:
        self.file = file

    @property
    def files(self) -> tuple[StoredFile, ...]:
        """All the files that decide its rows, such as an index beside it."""
        return (self.file,)

    @abstractmethod
    def chunks(self, span: range, place: Place, reading: Reading) -> Iterator[Chunk]:
        """Yields a span's chunks from a place on. They are the same chunks wherever the reading starts.

        It raises `ShardFailed`, with the file's name, if the file is damaged.
        """

    @abstractmethod
    def bytes_before(self, span: range, place: Place, reading: Reading) -> float:
        """Returns about how many of a span's bytes come before a place. A corpus's size is estimated from it."""

    def title(self, span: range) -> str:
        """Returns the name under which the lines of a span's rows are shown."""
        return self.file.name
