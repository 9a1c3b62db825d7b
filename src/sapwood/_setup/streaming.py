"""Opens a run's stream on every rank."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sapwood import _files, _locks
from sapwood._config.schema import Config
from sapwood._data.stream.batches import STATE_KEY, StreamedBatches
from sapwood._data.stream.stream import Stream
from sapwood._data.stream.windows import Exchange
from sapwood._errors import Refused
from sapwood._runs.run import Run
from sapwood._runtime.world import World
from sapwood._setup.start import Start


@contextmanager
def open_streamed_batches(
    stream: Stream, config: Config, run: Run, start: Start, world: World
) -> Iterator[StreamedBatches]:
    """Yields the batches from a run's start on. Every rank calls it.

    The ranks exchange tokens in the cache if all of them see the same one, and otherwise in the run's folder.
    """
    saved = None
    if start.checkpoint and start.batches.position:  # a branch with other data starts it from the beginning
        saved = start.checkpoint.manifest[STATE_KEY]
    with ExitStack() as stack:

        def new_folder(parent: Path) -> Path:
            try:
                folder = stack.enter_context(_locks.scratch_folder(parent.absolute())) / "windows"
                folder.mkdir()
            except OSError as error:
                raise Refused(f"Can't keep tokens in {parent}: {error.strerror}. Choose another data.cache.") from None
            stack.callback(_files.remove, folder)  # which first moves it from under the ranks that still write
            return folder

        folder = world.run_on_rank0(lambda: new_folder(_files.cache_folder(config.data.cache) / "streams"))
        if not all(world.all_gather_object(folder.exists())):
            folder = run.folder / world.run_on_rank0(lambda: new_folder(run.folder).relative_to(run.folder.absolute()))
        exchange = Exchange(folder, world.rank, world.size)
        yield stack.enter_context(StreamedBatches(stream, start.batches, config.seed, saved, exchange))
