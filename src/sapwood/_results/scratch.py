"""Gives a command a place for large temporary files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sapwood import _files, _locks
from sapwood._config.schema import Config
from sapwood._errors import Refused


@contextmanager
def scratch_in_cache(config: Config) -> Iterator[Path]:
    """Yields a temporary folder in the cache, since the system's temporary folder is often too small for a model."""
    cache = _files.cache_folder(config.data.cache)
    with ExitStack() as stack:
        try:
            scratch = stack.enter_context(_locks.scratch_folder(cache))
        except OSError as error:
            raise Refused(
                f"Can't export into the cache, {cache}: {error.strerror}. Choose another data.cache."
            ) from None
        yield scratch
