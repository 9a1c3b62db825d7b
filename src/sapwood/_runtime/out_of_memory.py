"""Has the ranks start again with smaller microbatches when memory runs out in a step.

Ranks can't agree in the middle of a step to do it again, as a device on its own does. So the rank that ran out puts a
smaller budget of tokens in its note of the failure, and each rank then replaces its process with a new one. No launcher
notices that, so it costs none of a launcher's restarts. The new ranks find the note, as does any later start.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sapwood._console import warn
from sapwood._errors import SapwoodError
from sapwood._process import is_sapwoods_own
from sapwood._runtime import failures
from sapwood._runtime.environment import MEMORY_RESTARTS
from sapwood._runtime.world import World

# Each time that memory runs out, the microbatches shrink by the next of these factors. The last one repeats.
_SHRINK_FACTORS = (7 / 8, 3 / 4, 1 / 2)
_MAX_RESTARTS = 24  # more than any budget can be halved, so it only ends ranks that never find their notes
_NOTHING_IS_SMALLER = (
    "Memory ran out with one example in each microbatch, so none can be smaller. Set memory.recompute=full or "
    "memory.offload=all, use more devices, or lower data.max_length."
)


def smaller_budget(tokens: int, times: int) -> int:
    """Returns the budget to try when memory has run out with this many `tokens`, and so many `times` before."""
    factor = _SHRINK_FACTORS[min(times, len(_SHRINK_FACTORS) - 1)]
    return max(int(tokens * factor), 1)


class RankOutOfMemory(Exception):
    """One of several ranks ran out of memory in a batch. The library's error is its cause."""

    def __init__(self, when: str, divisible_tokens: int) -> None:
        """`divisible_tokens` is the size of any rank's largest microbatch that has several examples, or zero."""
        super().__init__(f"memory ran out in {when}")
        self.when = when
        self.divisible_tokens = divisible_tokens


class MemoryHistory:
    """The times that a run's ranks have run out of memory under the settings that it has now."""

    def __init__(self, run: Path, settings: str, world: World) -> None:
        """Reads the run's notes. `settings` is a digest of all that decides its memory. Every rank calls it.

        If a launcher has restarted ranks that had nothing smaller to try, it raises their report again.
        """
        self._settings = settings
        restarts = world.all_gather_object(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))
        self._notes = world.run_on_rank0(lambda: self._read(run, world.size, was_restarted=any(restarts)))

    def _read(self, run: Path, ranks: int, was_restarted: bool) -> list[dict[str, Any]]:
        """Returns a note from each start that ran out of memory and found a smaller budget."""
        folders = sorted(filter(Path.is_dir, run.glob("failures/*")))
        with_a_budget = []
        for folder in folders:
            notes = [note for note in failures.notes_in(folder) if note.get("settings") == self._settings]
            if notes and notes[0]["micro_tokens"]:
                with_a_budget.append(notes[0])
            elif notes and was_restarted and folder == folders[-1]:
                raise SapwoodError(failures.report(folder, ranks))
        return with_a_budget

    def micro_tokens(self, planned: int) -> int:
        """Returns the budget of tokens for this start, and warns if it is less than the `planned` one."""
        note = min(self._notes, key=lambda note: note["micro_tokens"], default=None)
        if note is None or note["micro_tokens"] >= planned:
            return planned
        warn(
            f"memory ran out on rank {note['rank']} in {note['when']}, so the ranks go on with "
            f"batch.micro_tokens={note['micro_tokens']}. The gradient is the same."
        )
        return note["micro_tokens"]

    @contextmanager
    def adding_to_the_note(self) -> Iterator[None]:
        """Has this rank's note of a failure in the block say which budget to try next, if memory ran out."""
        try:
            yield
        except RankOutOfMemory as error:
            budget = None
            advice = _NOTHING_IS_SMALLER
            if error.divisible_tokens > 1:
                budget = smaller_budget(error.divisible_tokens, len(self._notes))
                advice = f"Memory ran out, so the next start takes batch.micro_tokens={budget}, for the same gradient."
            facts = {"settings": self._settings, "when": error.when, "micro_tokens": budget, "advice": advice}
            raise failures.WithFacts(facts) from error.__cause__


def start_again_if_noted(folder: Path) -> None:
    """Replaces this process with a new one for the same command, if any rank's note in `folder` has a smaller budget.

    It returns if none has, or if the process is a program of the user's, which may do more than train.
    """
    restarts = int(os.environ.get(MEMORY_RESTARTS, 0))
    has_budget = any(note.get("micro_tokens") for note in failures.notes_in(folder))
    if not has_budget or not is_sapwoods_own() or restarts >= _MAX_RESTARTS:
        return
    sys.stdout.flush()
    os.dup2(sys.stderr.fileno(), 2)  # the watchdog has pointed it at the rank's log
    for descriptor in map(int, os.listdir("/dev/fd")):  # the device's memory and the ranks' sockets go with these
        with suppress(OSError):
            os.set_inheritable(descriptor, descriptor <= 2)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {MEMORY_RESTARTS: str(restarts + 1)})
