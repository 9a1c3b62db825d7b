"""Saves checkpoints in the background, and removes old ones once a new one is whole."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self

import torch
from torch.distributed.checkpoint import CheckpointException

from sapwood import _compat, _files
from sapwood._config import schema
from sapwood._config.values import seconds
from sapwood._console import warn
from sapwood._errors import SapwoodError, first_line
from sapwood._planner.optimizer_state import MAX_COPY_TO_SAVE_ON_A_CPU
from sapwood._runs.checkpoint import Part, write_manifest
from sapwood._runs.dcp_writing import write_tensors
from sapwood._runs.milestones import Milestones
from sapwood._runs.run import Run, remove_checkpoint, step_of
from sapwood._runtime.pinned import empty_on_host, with_exact_storage
from sapwood._runtime.world import World


class Checkpointer:
    """Decides when a checkpoint is due, and writes it from another thread.

    Training waits only while the state is copied to the host, and for an earlier save that is still being written. On a
    CPU, a copy of a large state would nearly double the run's memory. So it is written from where it lies, while the
    next step's forward and backward passes run, and only that step's update waits.
    """

    def __init__(
        self, run: Run, settings: schema.Checkpoint, world: World, on_saved: Callable[[int], None] = lambda _: None
    ) -> None:
        """`on_saved` is called with each step that is on disk, in the caller's thread, before any later save begins."""
        self._run = run
        self._settings = settings
        self._world = world
        self._on_saved = on_saved
        self._announced_step = 0  # the last that `on_saved` was called with
        self._milestones = Milestones.of(run, settings.keep_every)
        self._thread = ThreadPoolExecutor(1)
        self._pending_save: Future[str | None] | None = None  # its result is why it failed, if it did
        self._staged: dict[str, Part] = {}  # the copies on the host that are written, and that each save uses again
        self._writes_in_place = False  # if so, `_staged` holds no copies, but the very tensors that train
        self.last_step: int | None = None  # that it was asked to save
        self._last_save_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Finishes a save that is under way, if the ranks can still work together."""
        orderly_errors = SapwoodError if self._world.size > 1 else Exception
        if kind is None or issubclass(kind, orderly_errors):
            self.wait()
        self._thread.shutdown(wait=False)

    def is_due(self, step: int) -> bool:
        """Returns whether to save after this step, by its number or by this rank's clock.

        It first tells `on_saved` of a save that has ended in the meantime.
        """
        self._announce_saved()
        every = self._settings.every  # a number of steps, or a duration as text
        if self._milestones.is_due(step):
            return True
        if isinstance(every, int) and step % every == 0:
            return True
        is_writing = self._pending_save is not None and not self._pending_save.done()
        if is_writing or not isinstance(every, str):
            return False
        return time.monotonic() - self._last_save_time >= seconds(every)

    def save(self, parts: dict[str, Part], state: dict[str, Any]) -> None:
        """Copies this rank's shards to the host, and starts to write them and `state`. Every rank calls it."""
        self.wait()
        if self._world.device.type == "cpu":
            local_bytes = sum(part.values.nbytes for part in parts.values())
            self._writes_in_place = max(self._world.all_gather_object(local_bytes)) > MAX_COPY_TO_SAVE_ON_A_CPU
        if self._writes_in_place:
            self._staged = {name: _without_neighbours(part) for name, part in parts.items()}
        else:
            self._stage(parts)
        self._last_save_time = time.monotonic()
        self.last_step = state["step"]
        self._pending_save = self._thread.submit(self._write, state)

    def wait_before_update(self) -> None:
        """Waits until the weights and the optimizer's state may change without spoiling a save that is under way."""
        if self._writes_in_place and self._pending_save:
            self._pending_save.result()

    def wait(self) -> str | None:
        """Waits until the save under way, if any, has ended on every rank. Returns why it failed, if it did."""
        if self._pending_save is None:
            return None
        try:
            failure = self._pending_save.result()
            self._world.barrier()
            self._announce_saved()
        finally:
            self._pending_save = None
        return failure

    def _announce_saved(self) -> None:
        """Calls `on_saved` if the last save has succeeded and hasn't been announced."""
        step = self.last_step or 0
        pending_save = self._pending_save
        if step <= self._announced_step or not pending_save or not pending_save.done():
            return
        failure = pending_save.result()
        if not failure:
            self._announced_step = step
            self._on_saved(step)

    def finish(self) -> None:
        """Waits for the save that a run ends with. If that fails, so does the run."""
        failure = self.wait()
        self._staged = {}
        if failure:
            raise SapwoodError("The run has stopped without its last steps. Mend that, and run the same command.")

    def _stage(self, parts: dict[str, Part]) -> None:
        """Copies the shards into buffers on the host, which the first save allocates."""
        device = self._world.device
        is_cuda = device.type == "cuda"
        if not self._staged:
            self._staged = _buffers_for(parts)
        buffers = [part.values for part in self._staged.values()]
        values = [part.values for part in parts.values()]
        if buffers:  # under LoRA, a pipeline's stage that has only the head trains nothing
            _compat.foreach_copy_(buffers, values, non_blocking=is_cuda)
        if is_cuda:
            torch.cuda.synchronize(device)

    def _write(self, state: dict[str, Any]) -> str | None:
        """Writes the staged shards to a draft folder, and renames it once it is whole. Returns why it failed, if so.

        It runs in the background thread of every rank, and the ranks agree on the outcome of each phase.
        """
        folder = self._run.checkpoint(state["step"])
        draft = _files.draft_of(folder)
        is_rank0 = self._world.rank == 0
        local_files: dict[str, dict[str, Any]] = {}  # the size and checksum of each file, by name
        all_files: dict[str, dict[str, Any]] = {}

        def prepare() -> None:
            for name, part in self._staged.items():
                if part.values.numel() and not torch.stack(part.values.aminmax()).isfinite().all():
                    raise SapwoodError(f"{name} isn't finite")
            if is_rank0:
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir(parents=True)

        def write_shards() -> None:
            local_files.update(write_tensors(draft, self._staged, self._world))

        def publish() -> None:
            if is_rank0:
                write_manifest(draft, state, all_files)
                self._run.sync_metrics()
                _files.publish(folder)
                self._run.update_record(saved=state["step"])
                self._prune(state["best"]["step"])

        failure = self._run_phase(prepare)
        if not failure:
            failure = self._run_phase(write_shards)
        if not failure:
            for rank_files in self._world.all_gather_object(local_files, saving=True):
                all_files.update(rank_files)
            failure = self._run_phase(publish)
        if failure and is_rank0:
            shutil.rmtree(draft, ignore_errors=True)
            kept = self._run.checkpoints()
            fallback = f"the last checkpoint is still {kept[0]}" if kept else "there is no checkpoint yet"
            warn(f"step {state['step']} couldn't be saved ({failure}); {fallback}.")
        return failure

    def _run_phase(self, phase: Callable[[], None]) -> str | None:
        """Runs one phase of a save, and returns the cause of the first failure on any rank, or None."""
        failure = None
        try:
            phase()
        except (OSError, SapwoodError, CheckpointException) as error:
            failure = _root_cause(error)
        failures_by_rank = self._world.all_gather_object(failure, saving=True)
        return next(filter(None, failures_by_rank), None)

    def _prune(self, best_step: int | None) -> None:
        """Removes all checkpoints but the newest `checkpoint.keep`, the milestones and that of the best evaluation."""
        for folder in self._run.checkpoints()[self._settings.keep :]:
            step = step_of(folder)
            if step not in self._milestones and step != best_step:
                remove_checkpoint(folder)


def _buffers_for(parts: dict[str, Part]) -> dict[str, Part]:
    """Returns an empty part on the host for each of these, in the same order. Those for a GPU's parts are pinned."""
    buffers: dict[str, torch.Tensor] = {}
    for is_pinned in (True, False):
        likes = {name: part.values for name, part in parts.items() if part.values.is_cuda == is_pinned}
        buffers.update(zip(likes, empty_on_host(list(likes.values()), is_pinned), strict=True))
    return {name: replace(part, values=with_exact_storage(buffers[name])) for name, part in parts.items()}


def _without_neighbours(part: Part) -> Part:
    """Returns a part that can be written without a copy, even if it is a view of fused or padded weights."""
    if not part.values.is_contiguous() or not part.values.numel():
        return part
    return replace(part, values=with_exact_storage(part.values))


def _root_cause(error: BaseException) -> str:
    """Returns a few words on why a save failed, from the error beneath any that wrap it."""
    if isinstance(error, CheckpointException):
        first_failure = next(iter(error.failures.values()))
        error = first_failure[0]
    while not isinstance(error, OSError) and error.__context__:  # torch.save hides a full disk behind its own error
        error = error.__context__
    if "unexpected pos" in str(error):  # all that is left of it once another rank has sent it here
        return "the disk is full or refuses to be written to"
    return getattr(error, "strerror", None) or first_line(error)
