"""Reads and writes the files in a run's folder.

Only rank 0 changes the folder, apart from each rank's own files in a checkpoint. A draft is a file or folder that is
written under a hidden name, and renamed once it is whole.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sapwood import _files, _locks
from sapwood._config import given_rows
from sapwood._console import size
from sapwood._errors import Refused
from sapwood._models.files.pretrained import PretrainedModel
from sapwood._models.files.sources import TensorSource
from sapwood._models.spec import ModelSpec
from sapwood._models.weights.initial_weights import result_weights
from sapwood._runs.general_chats import GeneralChat
from sapwood._runs.migrations import read_record, with_current_names
from sapwood._runs.record import RunRecord
from sapwood._runtime.world import World

_RECORD = "run.json"
_METRICS = "metrics.jsonl"
_LOCK = _locks.LOCK
_SAMPLES = "samples.jsonl"
_EVALUATIONS = "evaluations.jsonl"
_GENERAL_CHATS = "general-chats.jsonl"
TRAINED_ROWS = "trained-rows.bin"
SHARDS = "shards.json"  # the listing of a corpus that is streamed
_DRAFTED = ("model", "adapter", "config.yaml", _RECORD, _METRICS, _SAMPLES, TRAINED_ROWS)


def step_of(checkpoint: Path) -> int:
    """Returns the step of a checkpoint, given its folder."""
    return int(checkpoint.name.removeprefix("step-"))


def remove_checkpoint(folder: Path) -> None:
    """Removes a checkpoint. Any other file that someone has put in it is first moved to a folder beside it."""
    for file in _files.files_in(folder):
        if not re.fullmatch(r"manifest\.json|\.metadata|__\d+_\d+\.distcp", str(file)):
            os.renames(folder / file, folder.with_name(f"kept-from-{folder.name}") / file)
    _files.remove(folder)


def _is_our_draft(path: Path) -> bool:
    """Returns whether a path in a run's folder is named as Sapwood's drafts and probes are."""
    draft_prefixes = [f".{name}." for name in _DRAFTED]
    return path.name.startswith((".probe-", ".reference-", ".general-chats", *draft_prefixes))


class Run:
    """A run's folder, which holds its record, its metrics and its checkpoints."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find_record(self) -> RunRecord | None:
        """Returns the run's record, or None if the run hasn't begun."""
        try:
            return read_record(_files.read_json(self.folder / _RECORD), self.folder)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Refused(f"{self.folder / _RECORD} is damaged, or isn't Sapwood's. Choose another output.") from None

    def record(self) -> RunRecord:
        """Returns the run's record, and refuses a folder in which no run has begun."""
        record = self.find_record()
        if record is None:
            raise Refused(f"{self.folder} has no {_RECORD}, so no run has begun there.")
        return record

    def write_record(self, record: RunRecord) -> None:
        """Writes the run's record to `run.json`."""
        _files.write_json(self.folder / _RECORD, record.model_dump())

    def update_record(self, **changes: Any) -> None:
        """Changes some fields of the record."""
        fields = dict(self.record()) | changes
        self.write_record(RunRecord.model_validate(fields))

    def result_weights(self, spec: ModelSpec) -> TensorSource:
        """Returns what the run trained, read back from its `adapter` or `model` folder."""
        name = "adapter" if spec.lora else "model"
        stored = result_weights(spec, PretrainedModel(name, self.folder / name))
        return with_current_names(stored, spec.trainable_shapes)

    def checkpoint(self, step: int) -> Path:
        """Returns the folder for a step's checkpoint, which needn't exist."""
        return self.folder / "checkpoints" / f"step-{step}"

    def checkpoints(self) -> list[Path]:
        """Returns the folders of the run's checkpoints, newest first."""
        folders = [path for path in self.folder.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(folders, key=step_of, reverse=True)

    def metrics(self) -> list[dict[str, Any]]:
        """Returns the entries of `metrics.jsonl`."""
        return list(self._read_jsonl(_METRICS))

    def samples(self) -> Iterator[dict[str, Any]]:
        """Yields the entries of `samples.jsonl`, which are the samples that were logged in training."""
        return self._read_jsonl(_SAMPLES)

    def evaluations(self) -> list[dict[str, Any]]:
        """Returns the results that `sapwood eval` has logged."""
        return list(self._read_jsonl(_EVALUATIONS))

    def log_evaluation(self, entry: dict[str, Any]) -> None:
        """Appends a result of `sapwood eval` to `evaluations.jsonl`."""
        with (self.folder / _EVALUATIONS).open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def general_chats(self) -> list[GeneralChat]:
        """Returns the model-written chats on which `drift` is measured, or an empty list if the run has none."""
        return [GeneralChat(**entry) for entry in self._read_jsonl(_GENERAL_CHATS)]

    def write_general_chats(self, chats: list[GeneralChat]) -> None:
        """Replaces `general-chats.jsonl`. A full disk is ignored here, since it is reported for the metrics."""
        with suppress(OSError):
            _files.write_json_lines(self.folder / _GENERAL_CHATS, map(asdict, chats))

    def _read_jsonl(self, name: str) -> Iterator[dict[str, Any]]:
        """Yields a file's entries, without a last line that is still being written or that a crash tore."""
        with suppress(FileNotFoundError), (self.folder / name).open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    yield json.loads(line)

    def log(self, entry: dict[str, Any]) -> None:
        """Appends an entry to `metrics.jsonl`."""
        with (self.folder / _METRICS).open("a") as file:
            file.write(json.dumps(entry, allow_nan=False) + "\n")

    def log_samples(self, lines: list[dict[str, Any]]) -> None:
        """Appends entries to `samples.jsonl`. A full disk is ignored here, since it is reported for the metrics."""
        if not lines:
            return
        with suppress(OSError), (self.folder / _SAMPLES).open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)

    def sync_metrics(self) -> None:
        """Flushes `metrics.jsonl` to the disk."""
        _files.sync(self.folder / _METRICS)

    def rewind(self, step: int) -> None:
        """Removes the metrics, samples and checkpoints after this step, which will be made again, and any drafts."""
        # A run that starts again from step 0 keeps no metrics, not even those of that step.
        kept = [entry for entry in self.metrics() if entry["step"] <= step and step != 0]
        _files.write_text(self.folder / _METRICS, "".join(json.dumps(entry) + "\n" for entry in kept))
        if (self.folder / _SAMPLES).exists():
            with _files.drafting_file(self.folder / _SAMPLES) as draft, draft.open("w") as file:
                file.writelines(json.dumps(line) + "\n" for line in self.samples() if line["step"] <= step)
        for folder in self.checkpoints():
            if step_of(folder) > step:
                remove_checkpoint(folder)
        leftovers = [
            *self.folder.glob("checkpoints/.step-*"),
            *self.folder.glob(f"{given_rows.FOLDER}/.*.partial"),
            *filter(_is_our_draft, self.folder.glob(".*.partial")),
        ]
        for leftover in leftovers:
            _files.delete(leftover)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Creates the folder if need be, and holds its lock, which the system releases however the process ends.

        Refuses a folder that holds something else, that can't be written to, or that another run is using.
        """
        folder = self.folder
        is_new = not folder.exists()
        if not is_new and not self.find_record() and (folder.is_file() or self._holds_other_files()):
            raise Refused(f"{folder} holds something that isn't a Sapwood run. Choose another output.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = (folder / _LOCK).open("a")
        except OSError as error:
            raise Refused(f"Can't write to {folder}: {error.strerror}. Choose another output.") from None
        with lock:
            try:
                _locks.take(lock)
            except BlockingIOError:
                raise Refused(f"Another run is using {folder}. Wait for it, or choose another output.") from None
            try:
                yield
            finally:
                if not (folder / _RECORD).exists():  # the run never began
                    with suppress(OSError):
                        (folder / _LOCK).unlink()
                        if is_new:
                            folder.rmdir()

    def _holds_other_files(self) -> bool:
        """Returns whether the folder holds more than a run leaves there before it has begun."""
        expected_prefixes = (_LOCK, ".probe-", f".{_RECORD}.", "failures", "lost+found")
        return any(not path.name.startswith(expected_prefixes) for path in self.folder.iterdir())

    def prove_saving(self, world: World, needed: int) -> None:
        """Checks that every rank can write here, that it is one folder for all of them, and that `needed` bytes fit."""
        token = world.run_on_rank0(lambda: uuid.uuid4().hex)
        probes = [self.folder / f".probe-{token}-{rank}.partial" for rank in range(world.size)]
        not_shared = f"{self.folder} isn't the same folder on every machine. Put output on a shared file system."
        try:
            with world.sync_errors():
                try:
                    probes[world.rank].write_text(token)
                    _files.sync(probes[world.rank])
                except OSError as error:
                    if isinstance(error, FileNotFoundError):
                        raise Refused(not_shared) from None
                    raise Refused(f"Can't write to {self.folder}: {error.strerror}.") from None
            with world.sync_errors():
                # Rank 0 looks for every rank's probe, and the others look for rank 0's.
                expected_probes = probes if world.rank == 0 else probes[:1]
                if not all(probe.exists() for probe in expected_probes):
                    raise Refused(not_shared)
        finally:
            with suppress(OSError):
                probes[world.rank].unlink()
        world.run_on_rank0(lambda: self._check_room(needed))

    def _check_room(self, needed: int) -> None:
        """Refuses the run unless the disk's free bytes and those that the folder already uses come to `needed`."""
        used = _files.bytes_in(self.folder)
        free = shutil.disk_usage(self.folder).free
        if free + used < needed:
            raise Refused(
                f"The checkpoints and the result need {size(needed)}, and {self.folder} has room for "
                f"{size(free + used)}. Choose another output, lower checkpoint.keep, "
                "raise checkpoint.keep_every, or set export.dtype=bf16."
            )
