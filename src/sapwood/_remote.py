"""Opens object stores such as `s3://` and `gs://` through fsspec, and keeps local copies of their files.

Credentials are left to each store's own library.
"""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from threading import Thread
from typing import Any, TypeVar

from sapwood import _files
from sapwood._console import say, size, warn
from sapwood._errors import Refused, Unlisted, first_line
from sapwood._hashing import digest

T = TypeVar("T")
SECONDS_TO_ANSWER = 60
_GLOB_CHARACTER = r"[*?\[]"
# The entries in a store's listing that tell one version of a file from another.
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "md5Hash", "blob_id", "mtime", "LastModified")
_STORE_OPTIONS = {"hf": {"block_size": 1}}  # or else it reads megabytes past each range that is asked for


def is_url(name: str) -> bool:
    """Returns whether a name starts with a scheme, such as `s3://`."""
    return bool(re.match(r"[a-z][a-z0-9+]+://", name))


def is_glob(path: str) -> bool:
    """Returns whether a path has a wildcard."""
    return bool(re.search(_GLOB_CHARACTER, path))


def folder_before_glob(path: str) -> str:
    """Returns the last folder before a path's first wildcard, or its parent if it has none."""
    return posixpath.dirname(re.split(_GLOB_CHARACTER, path)[0])


def file_system_of(url: str) -> tuple[Any, str]:
    """Returns fsspec's file system for a URL, and the path in it. It opens no connection yet."""
    from fsspec.core import url_to_fs

    if re.search(r"//[^/]*:[^/]*@", url):
        raise Refused("A store's address has a password in it, which would be saved. Use the store's own login.")
    try:
        store, path = url_to_fs(url, use_listings_cache=False, **_STORE_OPTIONS.get(url.partition(":")[0], {}))
    except (ImportError, ValueError) as error:
        extra = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}.get(url.partition(":")[0])
        cause = f"it needs an extra: pip install 'sapwood[{extra}]'" if extra else first_line(error)
        raise Refused(f"{url} can't be opened: {cause}") from None
    return store, path.rstrip("/")


def promptly(ask: Callable[[], T]) -> T:
    """Returns `ask()`, or raises `TimeoutError` if the store hangs. A call that hangs is left to a daemon thread."""
    answer = Future[T]()

    def work() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    Thread(target=work, daemon=True).start()
    return answer.result(SECONDS_TO_ANSWER)


def listing_of(url: str) -> dict[str, Any]:
    """Returns fsspec's details of each file at a URL, which may be a glob. A path with `..` in it is left out."""
    store, path = file_system_of(url)
    list_files = store.glob if is_glob(path) else store.find
    try:
        listing = promptly(lambda: list_files(path, detail=True))
    except Exception as error:  # each store has its own
        raise Unlisted(f"{url} can't be read: {first_line(error)}") from None
    return {
        name: details
        for name, details in listing.items()
        if details["type"] == "file" and not name.endswith("/") and ".." not in name.split("/")
    }


def fetched(url: str, cache: Path, patterns: list[str] | None = None) -> Path:
    """Brings the cache's copy of a store's file, folder or glob up to date, and returns its local path.

    With `patterns`, only a folder's files that match one of them are downloaded. If the store can't be read, a complete
    copy from an earlier call is used.
    """
    copy = LocalCopy(url, cache)
    try:
        listing = listing_of(url)
    except Unlisted as failure:
        if not copy.is_whole:
            raise
        warn_of_old_copy(failure)
        return copy.path
    if not listing:
        raise Refused(f"There is nothing at {url}.")
    _, path = file_system_of(url)
    wanted = [name for name in listing if any(fnmatch(name, f"{path}/{pattern}") for pattern in patterns or ())]
    copy.update(listing, list(listing) if patterns is None else wanted)
    return copy.path


def warn_of_old_copy(failure: Unlisted) -> None:
    """Says that a store has failed, and that its files are read from the cache."""
    warn(f"{str(failure).rstrip('.')}, so the copy from last time is used.")


class LocalCopy:
    """The cache's copy of the files at a URL. A ledger has each file's version, and what the copy is complete for."""

    def __init__(self, url: str, cache: Path) -> None:
        self._url = url
        self._store, path = file_system_of(url)
        self._remote_root = PurePosixPath(folder_before_glob(path))
        self._folder = cache / "remote" / digest(url)
        self._ledger_file = self._folder.with_suffix(".json")
        self.path = self._place_of(path)

    @property
    def is_whole(self) -> bool:
        """Whether the copy can stand for all that is at the URL."""
        return bool(self._ledger().get("is_whole"))

    def files_for(self, use: str) -> list[Path]:
        """Returns the files that were last fetched for a use, or none if they aren't all there."""
        files = [self._place_of(name) for name in self._ledger().get("uses", {}).get(use, ())]
        return files if all(file.exists() for file in files) else []

    def update(
        self, listing: Mapping[str, Any], names: Sequence[str], use: str | None = None, also: Iterable[str] = ()
    ) -> list[Path]:
        """Downloads those of `names` and `also` that have changed, and returns the local paths of `names`.

        With a `use`, they are remembered under it. With none, they are all that anyone wants of the listing.
        """
        from filelock import FileLock

        self._folder.mkdir(parents=True, exist_ok=True)
        wanted = dict.fromkeys([*names, *also])
        with FileLock(self._folder.with_suffix(".lock")):
            ledger = self._ledger()
            ledger["is_whole"] = False
            uses = ledger.setdefault("uses", {})
            uses.pop(use, None)
            cached_files = {self._folder / file for file in _files.files_in(self._folder)}
            for stale_file in cached_files - set(map(self._place_of, listing)):
                stale_file.unlink()

            for name in wanted:
                local_file = self._place_of(name)
                version = [str(listing[name].get(key)) for key in _VERSION_KEYS]
                if ledger.get(name) != version or not local_file.exists():
                    _files.write_json(self._ledger_file, ledger)
                    say(f"Fetching {local_file.name} from {self._url}, {size(listing[name]['size'] or 0)}.")
                    download(self._store, name, local_file)
                    ledger[name] = version
            if use:
                uses[use] = list(names)
            _files.write_json(self._ledger_file, ledger | {"is_whole": not use or len(wanted) == len(listing)})
        return [self._place_of(name) for name in names]

    def _ledger(self) -> dict[str, Any]:
        return _files.read_json(self._ledger_file) if self._ledger_file.exists() else {}

    def _place_of(self, name: str) -> Path:
        return self._folder / PurePosixPath(name).relative_to(self._remote_root)


def download(store: Any, name: str, place: Path) -> None:
    """Downloads one of a store's files to `place`, atomically."""
    place.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _files.drafting_file(place) as draft:
            store.get_file(name, str(draft))
    except Exception as error:
        raise Refused(f"{store.unstrip_protocol(name)} can't be fetched: {first_line(error)}") from None
