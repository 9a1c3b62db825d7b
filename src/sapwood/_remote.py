"""Object stores, through fsspec: `s3://`, `gs://` and the like. Their credentials are the libraries' own."""

import re
from collections.abc import Callable
from concurrent.futures import Future
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from threading import Thread
from typing import Any, TypeVar

from sapwood import _files
from sapwood._console import say, size, warn
from sapwood._errors import Refused, first_line
from sapwood._hashing import digest

T = TypeVar("T")
SECONDS_TO_ANSWER = 60
_VERSION = ("size", "ETag", "etag", "generation", "md5Hash", "blob_id", "mtime", "LastModified")


def is_url(name: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]+://", name))


def file_system_of(url: str) -> tuple[Any, str]:
    """fsspec's file system, and the path in it. It opens no connection yet."""
    from fsspec.core import url_to_fs

    if re.search(r"//[^/]*:[^/]*@", url):
        raise Refused("A store's address has a password in it, which would be saved. Use the store's own login.")
    try:
        store, path = url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        extra = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}.get(url.partition(":")[0])
        cause = f"it needs an extra: pip install 'sapwood[{extra}]'" if extra else first_line(error)
        raise Refused(f"{url} can't be opened: {cause}") from None
    return store, path.rstrip("/")


def promptly(ask: Callable[[], T]) -> T:
    """A store that hangs raises `TimeoutError`, and is left to a thread that holds nothing up."""
    answer = Future[T]()

    def work() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    Thread(target=work, daemon=True).start()
    return answer.result(SECONDS_TO_ANSWER)


def fetched(url: str, cache: Path, patterns: list[str] | None = None) -> Path:
    """The same file, folder or glob in the cache. With `patterns`, only those of a folder's files are brought."""
    from filelock import FileLock

    store, path = file_system_of(url)
    top = PurePosixPath(re.split(r"[*?\[]", path)[0] + "_").parent
    folder = cache / "remote" / digest(url)
    local, ledger = folder / PurePosixPath(path).relative_to(top), folder.with_suffix(".json")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        held = _files.read_json(ledger) if ledger.exists() else {}
        try:
            listing = promptly(lambda: (store.glob if re.search(r"[*?\[]", path) else store.find)(path, detail=True))
        except Exception as error:  # each store has its own
            if not held.get("is_whole"):
                raise Refused(f"{url} can't be read: {first_line(error)}") from None
            warn(f"{url} can't be read ({first_line(error)}), so the copy from last time is used.")
            return local
        files = {name: facts for name, facts in listing.items() if facts["type"] == "file" and not name.endswith("/")}
        places = {name: folder / PurePosixPath(name).relative_to(top) for name in files if ".." not in name.split("/")}
        if not places:
            raise Refused(f"There is nothing at {url}.")
        for gone in {folder / file for file in _files.files_in(folder)} - set(places.values()):
            gone.unlink()
        for name, place in places.items():
            version = [str(files[name].get(key)) for key in _VERSION]
            is_wanted = patterns is None or any(fnmatch(name, f"{path}/{pattern}") for pattern in patterns)
            if is_wanted and (held.get(name) != version or not place.exists()):
                _files.write_json(ledger, held | {"is_whole": False})
                say(f"Fetching {place.name} from {url}, {size(files[name]['size'] or 0)}.")
                download(store, name, place)
                held[name] = version
        _files.write_json(ledger, held | {"is_whole": True})
    return local


def download(store: Any, name: str, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _files.drafting_file(place) as draft:
            store.get_file(name, str(draft))
    except Exception as error:
        raise Refused(f"{store.unstrip_protocol(name)} can't be fetched: {first_line(error)}") from None
