"""A copy of a run's checkpoints in a store. A checkpoint counts there once its manifest does, which goes last."""

import json
import math
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import Self

from sapwood import _files, _remote
from sapwood._checkpoint.format import MANIFEST, Checkpoint
from sapwood._checkpoint.resume import changes
from sapwood._checkpoint.run import Run, step_of
from sapwood._config import given_rows
from sapwood._console import say, warn
from sapwood._errors import Refused, SapwoodError, first_line

_RECORD = "run.json"
_BESIDE = re.compile(
    rf"run\.json|config\.yaml|(metrics|samples)\.jsonl|reference-\w+\.bin|{given_rows.FOLDER}/\w+\.(jsonl|arrow)"
)
_IN_A_CHECKPOINT = re.compile(r"checkpoints/step-(\d+)/(manifest\.json|\.metadata|__\d+_\d+\.distcp)")
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_TRIES = 0.2, 5


class Mirror:
    """Only the first rank has one. As a context it uploads in a thread, which training never waits for."""

    def __init__(self, url: str, run: Run, keep_every: int | None) -> None:
        self._url, self._run, self._keep_every = url, run, keep_every
        self._store, self._root = _remote.file_system_of(url)
        self._is_a_folder = "file" in self._store.protocol  # such as a mounted disk
        if self._is_a_folder and Path(self._root).resolve() == run.folder.resolve():
            raise Refused("checkpoint.mirror is the run's own folder. Name another place, such as s3://bucket/run")
        self._thread, self._ending = Thread(target=self._follow, daemon=True), Event()
        self._sent, self._pruned_to = set[int](), set[int]()
        self._last_progress, self._trouble = time.monotonic(), ""

    def restore(self) -> None:
        """Into a run that has no checkpoint: the newest whole one, and that of the best evaluation."""
        try:
            listing = _remote.promptly(self._listing)
        except Exception as error:  # each store has its own
            warn(f"{self._url} can't be read ({first_line(error)}), so nothing is resumed from it.")
            return
        if not (steps := _complete(listing)):
            return
        for name in sorted(filter(_BESIDE.fullmatch, listing), key=lambda name: name != _RECORD):
            _remote.download(self._store, f"{self._root}/{name}", self._run.folder / name)
        self._run.note(finished=False)  # since the result isn't here
        if newest := next((step for step in steps if self._fetch(step, listing)), None):
            best = Checkpoint(self._run.checkpoint(newest)).manifest.get("best", {}).get("step")
            if best in steps and best != newest:
                self._fetch(best, listing)

    def _fetch(self, step: int, listing: dict[str, int]) -> bool:
        say(f"Fetching step {step} from {self._url}.")
        try:
            with _files.drafting(self._run.checkpoint(step)) as draft:
                for name in _names_in(step, listing):
                    _remote.download(self._store, f"{self._root}/{name}", draft / Path(name).name)
                if damage := Checkpoint(draft).damage():
                    raise ValueError(damage)
        except ValueError as damage:
            warn(f"step {step} in {self._url} is damaged: {damage}.")
            return False
        return True

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Waits for the last upload while that gets on."""
        self._ending.set()
        self._note_progress()
        while kind is not KeyboardInterrupt and self._thread.is_alive():
            self._thread.join(1)
            if time.monotonic() - self._last_progress > _remote.SECONDS_TO_ANSWER:
                break
        if (kept := self._run.checkpoints()) and step_of(kept[0]) not in self._sent:
            cause = self._trouble or "no answer"
            warn(f"{self._url} lacks {kept[0].name} ({cause}). It is in {self._run.folder}; the same command sends it.")

    def _follow(self) -> None:
        while True:
            is_last = self._ending.is_set()
            try:
                self._catch_up()
                self._trouble = ""
            except Exception as error:
                if not self._trouble and not is_last:
                    warn(f"checkpoints can't be sent to {self._url} ({first_line(error)}). Training goes on.")
                self._trouble = first_line(error)
            if is_last:
                return
            self._ending.wait(_SECONDS_BETWEEN_TRIES if self._trouble else _SECONDS_BETWEEN_LOOKS)

    def _catch_up(self) -> None:
        """The newest first. One that is cleared away here before its turn is never sent."""
        while unsent := [one for one in self._run.checkpoints() if step_of(one) not in self._sent]:
            listing = self._listing()
            self._refuse_anothers(listing)
            self._send(unsent[0], listing)
        kept = set(map(step_of, self._run.checkpoints()))
        if kept and kept <= self._sent and kept != self._pruned_to:
            listing = self._listing()
            older = {step for step in _steps(listing) if step < max(kept) and step % (self._keep_every or math.inf)}
            self._prune(listing, older - kept)
            self._pruned_to = kept

    def _refuse_anothers(self, listing: dict[str, int]) -> None:
        if not (steps := _complete(listing)):
            return
        theirs = json.loads(self._store.cat_file(f"{self._root}/{_RECORD}"))
        if changes(theirs["identity"], self._run.record()["identity"]):
            raise SapwoodError("it holds another run")
        if steps[0] > step_of(self._run.checkpoints()[0]):
            raise SapwoodError(f"it already has step {steps[0]}, which a run in an empty output would resume from")

    def _send(self, checkpoint: Path, listing: dict[str, int]) -> None:
        """From links and copies, since the run goes on writing and pruning."""
        folder, step = self._run.folder, step_of(checkpoint)
        held = checkpoint.with_name(".mirror.partial")
        shutil.rmtree(held, ignore_errors=True)
        try:
            files = sorted(checkpoint.iterdir(), key=lambda file: (file.name == MANIFEST, file.name))
            own = list(filter(_IN_A_CHECKPOINT.fullmatch, (str(file.relative_to(folder)) for file in files)))
            for name in own:
                _files.link_or_copy(folder / name, held / name)
        except FileNotFoundError:
            return
        try:
            sizes = {name: (held / name).stat().st_size for name in own}
            is_there = sizes.items() <= listing.items()
            if not is_there or self._store.cat_file(f"{self._root}/{own[-1]}") != (held / own[-1]).read_bytes():
                self._prune(listing, {step})
                for name in [*self._beside(held, listing), *own]:
                    self._put(held / name, name)
            self._sent.add(step)
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _beside(self, held: Path, listing: dict[str, int]) -> list[str]:
        folder = self._run.folder
        names = [str(file.relative_to(folder)) for file in (*folder.iterdir(), *folder.glob(f"{given_rows.FOLDER}/*"))]
        names = [name for name in names if _BESIDE.fullmatch(name) and not ("/" in name and name in listing)]
        for name in names:
            (_files.link_or_copy if "/" in name else shutil.copyfile)(folder / name, held / name)
        return names

    def _put(self, file: Path, name: str) -> None:
        from fsspec.callbacks import Callback

        place = f"{self._root}/{name}"
        if self._is_a_folder:  # where a file doesn't appear whole by itself
            Path(place).parent.mkdir(parents=True, exist_ok=True)
            with _files.drafting_file(Path(place)) as draft:
                self._store.put_file(str(file), str(draft), callback=Callback(hooks={"": self._note_progress}))
        else:
            self._store.put_file(str(file), place, callback=Callback(hooks={"": self._note_progress}))
        self._note_progress()

    def _note_progress(self, *_: object, **__: object) -> None:
        self._last_progress = time.monotonic()

    def _prune(self, listing: dict[str, int], steps: set[int]) -> None:
        names = [name for step in steps for name in _names_in(step, listing)]
        for name in sorted(names, key=lambda name: not name.endswith(MANIFEST)):
            with suppress(FileNotFoundError):
                self._store.rm_file(f"{self._root}/{name}")
        for step in steps if self._is_a_folder else ():
            with suppress(OSError):
                Path(self._root, "checkpoints", f"step-{step}").rmdir()

    def _listing(self) -> dict[str, int]:
        """Sizes, by name within the mirror."""
        found = self._store.find(self._root, detail=True)
        return {name.removeprefix(f"{self._root}/"): facts["size"] for name, facts in found.items()}


def _names_in(step: int, listing: dict[str, int]) -> list[str]:
    return [name for name in listing if (found := _IN_A_CHECKPOINT.fullmatch(name)) and int(found[1]) == step]


def _steps(listing: dict[str, int]) -> set[int]:
    return {int(found[1]) for found in map(_IN_A_CHECKPOINT.fullmatch, listing) if found}


def _complete(listing: dict[str, int]) -> list[int]:
    """Newest first."""
    return sorted((step for step in _steps(listing) if f"checkpoints/step-{step}/{MANIFEST}" in listing), reverse=True)
