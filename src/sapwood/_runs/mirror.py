"""Keeps a mirror, which is a copy of a run's checkpoints in an object store or another folder.

A checkpoint's manifest is uploaded last, and the checkpoint counts as complete in the mirror once that is there.
"""

import json
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import Self

from sapwood import _files, _locks, _remote
from sapwood._config import given_rows
from sapwood._console import say, warn
from sapwood._errors import Refused, SapwoodError, first_line
from sapwood._runs.checkpoint import MANIFEST, Checkpoint
from sapwood._runs.migrations import read_record
from sapwood._runs.milestones import Milestones
from sapwood._runs.record import RunRecord
from sapwood._runs.resume import changes
from sapwood._runs.run import Run, step_of

_RECORD = "run.json"
_PROBE = ".sapwood-probe"
# The files of a run's folder that are sent with each checkpoint.
_RUN_FILE = re.compile(
    r"(run|shards)\.json|config\.yaml|(metrics|samples|verdicts|general-chats)\.jsonl"
    r"|reference-\w+\.bin|general-chats-\w+\.npz"
)
# These are restored if a mirror holds them, and never sent.
_GIVEN_ROWS_FILE = re.compile(rf"{given_rows.FOLDER}/\w+\.(jsonl|arrow)")
_CHECKPOINT_FILE = re.compile(r"checkpoints/step-(\d+)/(manifest\.json|\.metadata|__\d+_\d+\.distcp)")
_DRAFT = re.compile(r"(.*/)?\.(.+)\.\d+\.partial")
_POLL_SECONDS = 0.2
_RETRY_SECONDS = 5
_MIN_BYTES_PER_SECOND = 20_000  # an upload that is slower than this is taken to hang

Listing = dict[str, int]  # the size of each file, by its name within the mirror


class Mirror:
    """The copy of a run at `checkpoint.mirror`. Only rank 0 has one.

    As a context manager, it uploads new checkpoints in a thread, which training never waits for.
    """

    def __init__(self, url: str, run: Run, keep_every: int | None) -> None:
        self._url = url
        self._run = run
        self._milestones = Milestones(keep_every)
        self._store, self._root = _remote.file_system_of(url)
        self._is_folder = "file" in self._store.protocol  # such as a mounted disk
        if self._is_folder and Path(self._root).resolve() == run.folder.resolve():
            raise Refused("checkpoint.mirror is the run's own folder. Name another place, such as s3://bucket/run")
        self._thread = Thread(target=self._upload_loop, daemon=True)
        self._ending = Event()
        self._sent_steps = set[int]()
        self._steps_at_last_prune = set[int]()  # the run's checkpoints when the mirror was last pruned
        self._upload_deadline = 0.0  # by which the file under way arrives, unless its upload hangs
        self._last_error = ""

    def __enter__(self) -> Self:
        """Refuses a place that can't be used, and fetches its newest checkpoint if the run has none as new."""
        try:
            listing = _remote.promptly(self._checked_listing)
        except Exception as error:  # each store has its own
            raise Refused(
                f"checkpoint.mirror, {self._url}, can't be used: {_cause(error)}. "
                "Mend that, name another place, or go on without one: checkpoint.mirror=null"
            ) from None
        steps = _complete_steps(listing)
        if steps and steps[0] > self._newest_step():
            self._restore(steps, listing)
        self._milestones = Milestones.of(self._run, self._milestones.every)
        self._thread.start()
        return self

    def _checked_listing(self) -> Listing:
        """Returns the mirror's listing, after checking that it holds nobody else's files and can be written to."""
        probe = f"{self._root}/{_PROBE}"
        if self._is_folder:
            Path(self._root).mkdir(parents=True, exist_ok=True)
        listing = self._listing()
        self._refuse_foreign_files(listing)
        self._store.pipe_file(probe, b"")
        with suppress(OSError):  # a store may let files be added and not removed
            self._store.rm_file(probe)
        return listing

    def _newest_step(self) -> int:
        """Returns the step of the newest checkpoint in the run's own folder, or 0 if it has none."""
        return max(map(step_of, self._run.checkpoints()), default=0)

    def _restore(self, steps: list[int], listing: Listing) -> None:
        """Fetches the newest whole checkpoint, and that of the best evaluation."""
        names = [name for name in listing if _RUN_FILE.fullmatch(name) or _GIVEN_ROWS_FILE.fullmatch(name)]
        for name in _record_first(names):
            _remote.download(self._store, f"{self._root}/{name}", self._run.folder / name)
        self._run.update_record(finished=False)  # since the result isn't here
        newer_steps = [step for step in steps if step > self._newest_step()]
        for step in newer_steps:
            if not self._fetch(step, listing):
                continue
            best_step = Checkpoint(self._run.checkpoint(step)).manifest["best"]["step"]
            if best_step in newer_steps and best_step != step:
                self._fetch(best_step, listing)
            return

    def _fetch(self, step: int, listing: Listing) -> bool:
        """Downloads a step's checkpoint, and returns whether it is whole. A damaged one isn't kept."""
        say(f"Fetching step {step} from {self._url}.")
        try:
            with _files.drafting(self._run.checkpoint(step)) as draft:
                for name in _checkpoint_files(step, listing):
                    _remote.download(self._store, f"{self._root}/{name}", draft / Path(name).name)
                if damage := Checkpoint(draft).damage():
                    raise ValueError(damage)
        except ValueError as damage:
            warn(f"step {step} in {self._url} is damaged: {damage}.")
            return False
        return True

    def finish(self) -> None:
        """Waits for the last upload. If that fails, so does the run."""
        if failure := self._wait():
            raise SapwoodError(failure)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._ending.set()
        elif not self._ending.is_set():
            failure = self._wait()
            if failure:
                warn(failure)

    def _wait(self) -> str | None:
        """Ends the uploads. Returns a message if the mirror then lacks the newest checkpoint, and otherwise None.

        Libraries report an upload's progress seldom or never, so it waits for as long as the store answers.
        """
        self._ending.set()
        self._thread.join(_remote.SECONDS_TO_ANSWER)
        while self._thread.is_alive() and self._may_be_progressing():
            self._thread.join(_remote.SECONDS_TO_ANSWER)
        step = self._newest_step()
        if not step or step in self._sent_steps:
            return None
        cause = self._last_error or "no answer"
        return f"{self._url} lacks step-{step} ({cause}). It is in {self._run.folder}; the same command sends it."

    def _may_be_progressing(self) -> bool:
        """Returns whether the store still answers, and the upload under way isn't overdue."""
        try:
            _remote.promptly(self._listing)
        except Exception:  # each store has its own
            return False
        return time.monotonic() < self._upload_deadline

    def _upload_loop(self) -> None:
        """Keeps the mirror up to date from its thread, and makes one last try once it is told to end."""
        while True:
            is_last = self._ending.is_set()
            try:
                self._catch_up()
                self._last_error = ""
            except Exception as error:
                if not self._last_error and not is_last:
                    warn(f"checkpoints can't be sent to {self._url} ({first_line(error)}). Training goes on.")
                self._last_error = first_line(error)
            if is_last:
                return
            self._ending.wait(_RETRY_SECONDS if self._last_error else _POLL_SECONDS)

    def _catch_up(self) -> None:
        """Sends the checkpoints that haven't been sent, and then removes from the mirror those that the run dropped.

        The newest is sent first. One that the run removes before its turn is never sent.
        """
        while unsent := self._unsent_checkpoints():
            listing = self._listing()
            self._refuse_foreign_files(listing)
            self._send(unsent[0], listing)
        kept = set(map(step_of, self._run.checkpoints()))
        if kept and kept <= self._sent_steps and kept != self._steps_at_last_prune:
            listing = self._listing()
            self._refuse_foreign_files(listing)
            older = {step for step in _steps(listing) if step < max(kept) and step not in self._milestones}
            self._remove(list(filter(_is_our_draft, listing)))
            self._prune(listing, older - kept)
            self._steps_at_last_prune = kept

    def _unsent_checkpoints(self) -> list[Path]:
        return [folder for folder in self._run.checkpoints() if step_of(folder) not in self._sent_steps]

    def _refuse_foreign_files(self, listing: Listing) -> None:
        """Raises if a file that the mirror would replace or remove isn't a copy of this run's."""
        at_risk = sorted(filter(_is_mirrored, listing))
        if not at_risk:
            return
        if _locks.LOCK in listing:
            raise SapwoodError("it is a run's own folder")
        mirrored_record = self._mirrored_record() if _RECORD in listing else None
        if not mirrored_record:
            raise SapwoodError(f"it holds {at_risk[0]}, which Sapwood didn't write")
        if not self._newest_step():  # a run with no checkpoint takes up the one that is there
            return
        record = self._run.record()
        # A run's identity is the settings and fingerprints that decide its result.
        has_begun_again = not _complete_steps(listing) and not changes(mirrored_record.identity, record.identity)
        if mirrored_record.tracker_id != record.tracker_id and not has_begun_again:
            raise SapwoodError("it holds another run")

    def _mirrored_record(self) -> RunRecord | None:
        """Returns the mirror's record, or None if its run.json is another program's."""
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            content = self._store.cat_file(f"{self._root}/{_RECORD}")
            return read_record(json.loads(content), self._url)
        return None

    def _send(self, checkpoint: Path, listing: Listing) -> None:
        """Uploads a checkpoint from links and copies, since the run goes on writing and pruning."""
        folder = self._run.folder
        step = step_of(checkpoint)
        staging = checkpoint.with_name(".mirror.partial")
        shutil.rmtree(staging, ignore_errors=True)
        try:
            # The manifest goes last.
            files = sorted(checkpoint.iterdir(), key=lambda file: (file.name == MANIFEST, file.name))
            all_names = [str(file.relative_to(folder)) for file in files]
            names = [name for name in all_names if _CHECKPOINT_FILE.fullmatch(name)]
            for name in names:
                _files.link_or_copy(folder / name, staging / name)
        except FileNotFoundError:  # the run has just removed it
            return
        try:
            if not self._is_uploaded(staging, names, listing):
                self._prune(listing, {step})
                for name in [*self._stage_run_files(staging), *names]:
                    self._put(staging / name, name)
            self._sent_steps.add(step)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _is_uploaded(self, staging: Path, names: list[str], listing: Listing) -> bool:
        """Returns whether the mirror has a staged checkpoint: files of the same sizes, and the same manifest."""
        sizes = {name: (staging / name).stat().st_size for name in names}
        has_same_sizes = sizes.items() <= listing.items()
        if not has_same_sizes:
            return False
        manifest = names[-1]
        return self._store.cat_file(f"{self._root}/{manifest}") == (staging / manifest).read_bytes()

    def _stage_run_files(self, staging: Path) -> list[str]:
        """Copies the run's files that go with a checkpoint, and returns their names in the order of their upload."""
        names = [file.name for file in self._run.folder.iterdir() if _RUN_FILE.fullmatch(file.name)]
        for name in names:
            shutil.copyfile(self._run.folder / name, staging / name)
        return _record_first(names)

    def _put(self, file: Path, name: str) -> None:
        """Uploads a file under a name within the mirror, and sets the deadline by which it should arrive."""
        seconds = 2 * _remote.SECONDS_TO_ANSWER + file.stat().st_size / _MIN_BYTES_PER_SECOND
        self._upload_deadline = time.monotonic() + seconds
        place = f"{self._root}/{name}"
        if self._is_folder:  # where a file doesn't appear whole by itself
            Path(place).parent.mkdir(parents=True, exist_ok=True)
            with _files.drafting_file(Path(place)) as draft:
                self._store.put_file(str(file), str(draft))
        else:
            self._store.put_file(str(file), place)

    def _prune(self, listing: Listing, steps: set[int]) -> None:
        """Removes the checkpoints of some steps from the mirror, with their manifests first."""
        names = []
        for step in steps:
            names.extend(_checkpoint_files(step, listing))
        self._remove(sorted(names, key=lambda name: not name.endswith(MANIFEST)))
        if self._is_folder:
            for folder in Path(self._root).glob("checkpoints/step-*"):
                with suppress(OSError):  # only an empty folder is removed
                    folder.rmdir()

    def _remove(self, names: list[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._store.rm_file(f"{self._root}/{name}")

    def _listing(self) -> Listing:
        """Returns the size of every file in the mirror, by name."""
        options = {}
        if self._is_folder:  # without this, an unreadable folder looks empty
            options["on_error"] = _raise_unless_gone
        files = self._store.find(self._root, detail=True, **options)
        return {name.removeprefix(f"{self._root}/"): info["size"] for name, info in files.items()}


def _record_first(names: list[str]) -> list[str]:
    """Returns file names with the record's first, since the record marks a place as this run's."""
    return sorted(names, key=lambda name: name != _RECORD)


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _cause(error: Exception) -> str:
    """Returns a few words on why a store failed."""
    if isinstance(error, TimeoutError):
        return "no answer"
    return getattr(error, "strerror", None) or first_line(error)


def _is_mirrored(name: str) -> bool:
    """Returns whether a name is that of a file which a mirror uploads."""
    return bool(_RUN_FILE.fullmatch(name) or _CHECKPOINT_FILE.fullmatch(name))


def _is_our_draft(name: str) -> bool:
    """Returns whether a name is that of an unfinished upload of a mirrored file."""
    draft = _DRAFT.fullmatch(name)
    if not draft:
        return False
    folder = draft[1] or ""
    file_name = draft[2]
    return _is_mirrored(f"{folder}{file_name}")


def _checkpoint_files(step: int, listing: Listing) -> list[str]:
    """Returns the names of the files that the mirror has of a step's checkpoint."""
    names = []
    for name in listing:
        match = _CHECKPOINT_FILE.fullmatch(name)
        if match and int(match[1]) == step:
            names.append(name)
    return names


def _steps(listing: Listing) -> set[int]:
    """Returns the steps of which the mirror has any checkpoint file."""
    return {int(match[1]) for match in map(_CHECKPOINT_FILE.fullmatch, listing) if match}


def _complete_steps(listing: Listing) -> list[int]:
    """Returns the steps whose manifests are in the mirror, newest first."""
    steps = [step for step in _steps(listing) if f"checkpoints/step-{step}/{MANIFEST}" in listing]
    return sorted(steps, reverse=True)
