"""Lists all the files that a file's name, a folder or a glob matches, on this machine or in a store."""

import glob
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from fsspec.implementations.local import LocalFileSystem

from sapwood import _remote
from sapwood._data.read.stored_files import StoredFile, give_up_soon
from sapwood._errors import Refused, ShardFailed

Shape = Literal["file", "folder", "glob"]


@dataclass(frozen=True)
class Matches:
    """The files that a name matches, in the order of their paths."""

    name: str  # for messages
    shape: Shape
    files: list[StoredFile]
    hidden: Sequence[str] = ()  # the files and folders that were passed over, since their names start with a dot
    listing: Mapping[str, Any] = field(default_factory=dict)  # a store's, as fsspec gave it
    root: Path | None = None  # the folder that the files' relative paths start from, if it is on this machine

    def has(self, relative: PurePosixPath) -> bool:
        """Returns whether there is such a file. In a store, only those that match are known."""
        return os.path.exists(self.root / relative) if self.root else relative in self._by_relative

    def text_of(self, relative: PurePosixPath) -> str | None:
        """Returns the text of a small file among the matches, or None if there is no such file."""
        file = self._by_relative.get(relative)
        if not file:
            return None
        try:
            with file.open(give_up_soon) as opened:
                text = opened.read().decode("utf-8-sig", "replace")
        except ShardFailed as failure:
            raise Refused(str(failure)) from None
        return text.replace("\r\n", "\n")

    @cached_property
    def _by_relative(self) -> dict[PurePosixPath, StoredFile]:
        return {file.relative: file for file in self.files}


def matches_of(name: str) -> Matches:
    """Returns what a path or a URL matches, which may be nothing. It reads no file."""
    if _remote.is_url(name):
        return _in_store(name)
    name = os.path.expanduser(name)
    if os.path.isdir(name):
        hidden: list[str] = []
        files = _local_files(name, _walk(name, hidden))
        return Matches(name, "folder", files, sorted(hidden), root=Path(name))
    if os.path.exists(Path(name)):
        root, relative = os.path.split(Path(name))
        return Matches(name, "file", _local_files(root, [relative]), root=Path(root))
    root = _remote.folder_before_glob(name)
    relatives = [match[len(root) :].lstrip("/") for match in glob.glob(name, recursive=True)]
    return Matches(name, "glob", _local_files(root, relatives), root=Path(root))


def _walk(folder: str, hidden: list[str]) -> Iterator[str]:
    """Yields the relative path of each file under a folder. Hidden files and folders are added to `hidden` instead."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        prefix = os.path.join(parent[len(folder) :].lstrip("/"), "")
        hidden += [prefix + name for name in folders + names if name.startswith(".")]
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (prefix + name for name in names if not name.startswith("."))


def _local_files(root: str, relatives: Iterable[str]) -> list[StoredFile]:
    """Describes those of these paths that are files, or links to files."""
    store = LocalFileSystem()
    real_root = os.path.join(os.path.realpath(root), "")
    shown_root = "" if Path(root) == Path() else os.path.join(Path(root), "")
    files = []
    for relative in _in_order(relatives):
        try:
            status = os.stat(real_root + relative)
        except OSError:  # such as a link to nothing
            continue
        if stat.S_ISREG(status.st_mode):
            details = {"name": real_root + relative, "size": status.st_size, "mtime": status.st_mtime}
            files.append(StoredFile.listed(store, details, shown_root + relative, PurePosixPath(relative)))
    return files


def _in_order(paths: Iterable[str]) -> list[str]:
    return sorted(paths, key=lambda path: path.split("/"))


def _in_store(url: str) -> Matches:
    store, path = _remote.file_system_of(url)
    listing = _remote.listing_of(url)
    shape: Shape = "folder"
    root = path
    if _remote.is_glob(path) or list(listing) == [path]:
        shape = "file" if list(listing) == [path] else "glob"
        root = _remote.folder_before_glob(path)
    pattern = path[len(root) :]
    shown_root = url.rstrip("/").removesuffix(pattern).rstrip("/")
    hidden_patterns = [part for part in pattern.split("/") if part.startswith(".")]

    def is_hidden(part: str) -> bool:  # as for a shell, a dot is matched only by a dot
        return part.startswith(".") and not any(fnmatch(part, pattern) for pattern in hidden_patterns)

    files = []
    hidden = []
    for name in _in_order(listing):
        relative = name[len(root) :].lstrip("/")
        if any(map(is_hidden, relative.split("/"))):
            hidden.append(relative)
        else:
            files.append(StoredFile.listed(store, listing[name], f"{shown_root}/{relative}", PurePosixPath(relative)))
    return Matches(url, shape, files, hidden, listing)
