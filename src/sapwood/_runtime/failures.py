"""One short report for a failure on any rank, from the notes that the ranks leave in a folder."""

import os
import re
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sapwood import _files
from sapwood._errors import SapwoodError, first_line

REPORT, _STAGES = "report.txt", "stages.json"
_DEVICE_MEMORY = re.compile(r"(CUDA|HIP|XPU|MPS).{0,20}out of memory|HSA_STATUS_ERROR_OUT_OF_RESOURCES|_ALLOC_FAILED")
_HOST_MEMORY = re.compile(r"can't allocate memory|Cannot allocate memory|MemoryError|bad_alloc|[Oo]ut of memory")
_ECHO = re.compile(r"gloo|NCCL|Connection (closed|reset)|Broken pipe|DistNetworkError|DistBackendError")
_LESS_MEMORY = "Lower batch.micro_tokens, or set memory.recompute=full; neither changes the result."


def is_out_of_memory(error: BaseException) -> bool:
    text = f"{type(error).__name__}: {error}"
    return bool(_DEVICE_MEMORY.search(text) or _HOST_MEMORY.search(text))


def innermost(frames: traceback.StackSummary) -> str:
    """The last frame outside the libraries."""
    own = [frame for frame in frames if not re.search(r"/(torch|python3[.\d]*)/(?!site-packages)", frame.filename)]
    frame = (own or frames)[-1]
    return f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})"


def leave_note(folder: Path, rank: int, error: BaseException | None = None, **facts: Any) -> None:
    """With no error and no facts, the note only says that the rank was alive."""
    if error is not None:
        cause = first_line(error)
        if not isinstance(error, SapwoodError):
            cause = f"{type(error).__name__}: {cause}".removesuffix(f": {type(error).__name__}")
        facts |= {"cause": cause[:300], "where": innermost(traceback.extract_tb(error.__traceback__))}
        facts["echo"] = bool(_ECHO.search(cause)) and not is_out_of_memory(error)
        with (folder / f"rank-{rank}.log").open("a", encoding="utf-8") as log:
            traceback.print_exception(error, file=log)
    _files.write_json(folder / f"rank-{rank}.json", {"rank": rank, "time": time.time(), **facts})


def note_stages(folder: Path, pipeline_ranks: int) -> None:
    if pipeline_ranks > 1:
        _files.write_json(folder / _STAGES, pipeline_ranks)


def name_of(rank: int, folder: Path, ranks: int) -> str:
    if not (folder / _STAGES).exists():
        return f"Rank {rank}"
    return f"Rank {rank} (pipeline stage {rank * _files.read_json(folder / _STAGES) // ranks})"


def notes_in(folder: Path) -> list[dict[str, Any]]:
    return sorted(map(_files.read_json, folder.glob("rank-*.json")), key=lambda note: note["time"])


def report(folder: Path, ranks: int, signals: Mapping[int, str] | None = None) -> str:
    """`signals` names what ended each rank, where a launcher knows."""
    notes = notes_in(folder)
    silent = sorted(set(range(ranks)) - {note["rank"] for note in notes}, key=lambda rank: rank not in (signals or {}))
    failed = [note for note in notes if "cause" in note]
    first = next((note for note in failed if not note.get("echo")), None if silent else next(iter(failed), None))
    if first is not None:
        who = f"{name_of(first['rank'], folder, ranks)} failed first" if ranks > 1 else "The run failed"
        lines = [first["cause"]] if "hang" in first else [f"{who}, in {first['where']}:", f"  {first['cause']}"]
        advice = "Check that machine. If its work is only slow, raise parallel.timeout." if "hang" in first else ""
        return _finish(folder, lines, advice or _advice(first["cause"]))
    rank = silent[0] if silent else 0
    log, ending = folder / f"rank-{rank}.log", (signals or {}).get(rank)
    words = log.read_text(errors="replace") if log.exists() else ""
    how = f"was ended by {ending}" if ending else "ended without a word"
    lines = [f"{name_of(rank, folder, ranks)} failed first: it {how}."]
    if last := next((line for line in words.splitlines() if _advice(line)), None):
        return _finish(folder, [*lines, f"  {last[:300]}"], _advice(last))
    killed = f"If nobody killed it, the kernel did, for want of memory. {_LESS_MEMORY}"
    return _finish(folder, lines, killed if ending in (None, "SIGKILL") else "")


def _advice(cause: str) -> str:
    if _DEVICE_MEMORY.search(cause):
        return f"The device ran out of memory. {_LESS_MEMORY}"
    if _HOST_MEMORY.search(cause):
        return f"The machine ran out of memory. {_LESS_MEMORY}"
    return "Make room on the disk." if "No space left" in cause else ""


def _finish(folder: Path, lines: list[str], advice: str) -> str:
    run = folder.parent.parent
    saved = max(run.glob("checkpoints/step-*"), key=lambda path: (len(path.name), path.name), default=None)
    if (run / "config.yaml").exists():
        lines.append(f"The last checkpoint is {saved}." if saved else "There is no checkpoint yet.")
        advice += f" Run the same command to {'go on from it' if saved else 'start again'}."
    return "\n".join([*lines, advice.strip(), f"Full traces: {folder}{os.sep}"]).replace("\n\n", "\n")
