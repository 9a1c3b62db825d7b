"""Makes one short report of a failure on any rank, from the notes that the ranks leave in a folder.

A note is a rank's `rank-N.json`: when it ended and, if it failed, why and where. An echo is a communication error,
which may only be the result of another rank's failure.
"""

import os
import re
import time
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood import _files
from sapwood._errors import SapwoodError, first_line

REPORT = "report.txt"
_PLACES = "places.json"
_MAX_NAMED = 4
_DEVICE_MEMORY = re.compile(r"(CUDA|HIP|XPU|MPS).{0,20}out of memory|HSA_STATUS_ERROR_OUT_OF_RESOURCES|_ALLOC_FAILED")
_HOST_MEMORY = re.compile(r"can't allocate memory|Cannot allocate memory|MemoryError|bad_alloc|[Oo]ut of memory")
_ECHO = re.compile(r"gloo|NCCL|Connection (closed|reset)|Broken pipe|DistNetworkError|DistBackendError")
_LIBRARY_FILE = re.compile(r"/(torch|python3[.\d]*)/(?!site-packages)")
_LESS_MEMORY = "Lower batch.micro_tokens, or set memory.recompute=full; neither changes the result."


class WithFacts(Exception):
    """Carries more facts for the note about the error that is its cause. Any `advice` among them goes in the report."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self.facts = facts


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error says that the device or the machine ran out of memory."""
    text = f"{type(error).__name__}: {error}"
    return bool(_DEVICE_MEMORY.search(text) or _HOST_MEMORY.search(text))


def is_echo(error: BaseException) -> bool:
    """Returns whether an error is one of communication, which may only be the result of another rank's failure."""
    return bool(_ECHO.search(f"{type(error).__name__}: {first_line(error)}")) and not is_out_of_memory(error)


def innermost_frame(frames: traceback.StackSummary) -> str:
    """Returns the function, file and line of the last frame outside PyTorch and the standard library, if any is."""
    outside_libraries = [frame for frame in frames if not _LIBRARY_FILE.search(frame.filename)]
    frame = outside_libraries[-1] if outside_libraries else frames[-1]
    return f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})"


def leave_note(folder: Path, rank: int, error: BaseException | None = None, **facts: Any) -> None:
    """Writes a rank's note, and appends the error's traceback to the rank's log.

    With no error and no facts, the note only says that the rank was alive.
    """
    if isinstance(error, WithFacts):
        facts |= error.facts
        error = error.__cause__
    if error is not None:
        cause = first_line(error)
        if not isinstance(error, SapwoodError):
            cause = f"{type(error).__name__}: {cause}".removesuffix(f": {type(error).__name__}")
        facts["cause"] = cause[:300]
        facts["where"] = innermost_frame(traceback.extract_tb(error.__traceback__))
        facts["echo"] = is_echo(error)
        with (folder / f"rank-{rank}.log").open("a", encoding="utf-8") as log:
            traceback.print_exception(error, file=log)
    _files.write_json(folder / f"rank-{rank}.json", {"rank": rank, "time": time.time(), **facts})


def note_places(folder: Path, ranks: int, pipeline_ranks: int, host_names: Sequence[str]) -> None:
    """Records each rank's machine and pipeline stage, where there are several, so that a report can name them."""
    places: list[dict[str, str]] = [{} for _ in range(ranks)]
    for rank, place in enumerate(places):
        if host_names:
            place["machine"] = f"on {host_names[rank]}"
        if pipeline_ranks > 1:
            place["stage"] = f"pipeline stage {rank * pipeline_ranks // ranks}"
    _files.write_json(folder / _PLACES, places)


def _place_of(rank: int, folder: Path) -> dict[str, str]:
    return _files.read_json(folder / _PLACES)[rank] if (folder / _PLACES).exists() else {}


def name_of(rank: int, folder: Path) -> str:
    """Returns a rank's name in a report, with its machine and pipeline stage if the run has several."""
    place = ", ".join(_place_of(rank, folder).values())
    return f"Rank {rank} ({place})" if place else f"Rank {rank}"


def name_ranks(ranks: Sequence[int]) -> str:
    """Returns words such as "rank 3", "ranks 8-15" or "ranks 0, 2" for ranks in rising order."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"ranks {ranks[0]}-{ranks[-1]}"
    return f"ranks {first_few([str(rank) for rank in ranks])}"


def first_few(names: Sequence[str]) -> str:
    """Returns a list of names that is short enough for a report."""
    unnamed = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {unnamed} more" if unnamed > 0 else "")


def advice_on_cut(is_far_end_alive: bool) -> str:
    """Returns what to do about machines that can't reach each other."""
    if is_far_end_alive:
        return "Both ends were still running, so the link between them is cut. Check the network."
    return "A link is cut or blocked, or a machine is down. Check them."


def notes_in(folder: Path) -> list[dict[str, Any]]:
    """Returns the notes that the ranks have left, the earliest first."""
    return sorted(map(_files.read_json, folder.glob("rank-*.json")), key=lambda note: note["time"])


def report(folder: Path, ranks: int, signals: Mapping[int, str] | None = None) -> str:
    """Returns the report of a failure: the rank that failed first, why, and what to do.

    `signals` names the signal that ended each rank, where a launcher knows.
    """
    signals = signals or {}
    notes = notes_in(folder)
    ranks_with_notes = {note["rank"] for note in notes}
    # Those that a signal is known to have ended come first.
    silent_ranks = sorted(set(range(ranks)) - ranks_with_notes, key=lambda rank: rank not in signals)
    failed = [note for note in notes if "cause" in note]
    not_echoes = [note for note in failed if not note.get("echo")]

    if not_echoes:
        return _report_note(folder, ranks, not_echoes[0])
    if failed and not silent_ranks:
        return _report_note(folder, ranks, failed[0])
    rank = silent_ranks[0] if silent_ranks else 0
    return _report_silent_rank(folder, rank, signals.get(rank))


def _report_note(folder: Path, ranks: int, note: dict[str, Any]) -> str:
    """Returns the report of a crash or a hang that a rank left a note about."""
    if "cut_from" in note:
        ranks_with_notes = {other["rank"] for other in notes_in(folder)}
        return _finish_report(folder, [note["cause"]], advice_on_cut(ranks_with_notes.issuperset(note["cut_from"])))
    if "hang" in note:
        return _finish_report(folder, [note["cause"]], note["advice"])
    who = f"{name_of(note['rank'], folder)} failed first" if ranks > 1 else "The run failed"
    lines = [f"{who}, in {note['where']}:", f"  {note['cause']}"]
    return _finish_report(folder, lines, note.get("advice") or _advice(note["cause"]))


def _report_silent_rank(folder: Path, rank: int, signal_name: str | None) -> str:
    """Returns the report of a rank that ended without leaving a note. Its log may still say why."""
    log = folder / f"rank-{rank}.log"
    log_text = log.read_text(errors="replace") if log.exists() else ""
    how = f"was ended by {signal_name}" if signal_name else "ended without a word"
    lines = [f"{name_of(rank, folder)} failed first: it {how}."]
    for line in log_text.splitlines():
        if advice := _advice(line):
            return _finish_report(folder, [*lines, f"  {line[:300]}"], advice)
    advice = ""
    if signal_name in (None, "SIGKILL"):
        advice = f"If nobody killed it, the kernel did, for want of memory. {_LESS_MEMORY}"
        if "machine" in _place_of(rank, folder):
            advice = f"Check that its machine is up, and reaches the run's folder. {advice}"
    return _finish_report(folder, lines, advice)


def _advice(cause: str) -> str:
    """Returns what to do about an error's text, or an empty string if it isn't a known one."""
    if _DEVICE_MEMORY.search(cause):
        return f"The device ran out of memory. {_LESS_MEMORY}"
    if _HOST_MEMORY.search(cause):
        return f"The machine ran out of memory. {_LESS_MEMORY}"
    return "Make room on the disk." if "No space left" in cause else ""


def _finish_report(folder: Path, lines: list[str], advice: str) -> str:
    """Returns a report made of `lines`, the last checkpoint, the advice and the folder of the traces."""
    run = folder.parent.parent
    checkpoint = max(run.glob("checkpoints/step-*"), key=lambda path: (len(path.name), path.name), default=None)
    if (run / "config.yaml").exists():
        if checkpoint:
            lines.append(f"The last checkpoint is {checkpoint}.")
            advice += " Run the same command to go on from it."
        else:
            lines.append("There is no checkpoint yet.")
            advice += " Run the same command to start again."
    text = "\n".join([*lines, advice.strip(), f"Full traces: {folder}{os.sep}"])
    return text.replace("\n\n", "\n")  # empty advice leaves a blank line
