"""Watches over a run, so that a crash or a hang on any rank ends them all with one report.

The ranks talk through files: when it matters, their connections are the thing that is broken.
"""

import faulthandler
import math
import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from sapwood import _compat, _files
from sapwood._console import duration
from sapwood._errors import SapwoodError, first_line
from sapwood._runtime import failures
from sapwood._runtime.world import World, launcher_folder

Position = dict[str, dict[str, int]]
_POLL = 0.25
_TIME_TO_ANSWER = 4.0


@contextmanager
def watched(world: World, run: Path, pipeline_ranks: int) -> Iterator[None]:
    """Errors of our own pass through: the ranks have agreed on those."""
    folder = run / "failures" / world.run_on_rank0(lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    try:
        with _Watch(world, folder, pipeline_ranks).running() if world.size > 1 else ExitStack():
            yield
    except SapwoodError:
        raise
    except Exception as error:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            failures.leave_note(folder, 0, error)
        except OSError:
            raise SapwoodError(f"The run failed, and no trace could be written: {first_line(error)}") from error
        raise SapwoodError(failures.report(folder, 1)) from error


class _Watch:
    def __init__(self, world: World, folder: Path, pipeline_ranks: int) -> None:
        self._world, self._folder, self._pipeline_ranks = world, folder, pipeline_ranks
        self._main, self._over, self._concluding = threading.get_ident(), threading.Event(), threading.Lock()
        self._answered = ""

    @contextmanager
    def running(self) -> Iterator[None]:
        world, folder = self._world, self._folder
        folder.mkdir(parents=True, exist_ok=True)
        if world.rank == 0:
            failures.note_stages(folder, self._pipeline_ranks)
        if shared := launcher_folder():
            _files.write_json(shared / f"rank-{world.rank}.json", {"pid": os.getpid(), "notes": str(folder)})
        thread = threading.Thread(target=self._keep_watch, daemon=True)
        agreed = None
        with _libraries_writing_to(folder / f"rank-{world.rank}.log"):
            thread.start()
            try:
                try:
                    yield
                except SapwoodError as error:
                    agreed = error
                world.barrier()
            except BaseException as error:
                self._conclude(error)
            self._over.set()
            thread.join()
        world.barrier()
        if world.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                folder.parent.rmdir()
        if agreed:
            raise agreed

    def _position(self) -> Position:
        """Counts, by group or by rank: those that this rank has reached, and those that it needs others to have."""
        progress = self._world.progress
        names = (f"{group.group_name} from {dist.get_global_rank(group, 0)}" for group in progress.groups)
        entered = dict(zip(names, map(_compat.collectives_entered, progress.groups), strict=False))
        awaited = {f"ticks of {rank}": tick for rank, tick in progress.awaited.items()}
        return {"reached": entered | {f"ticks of {self._world.rank}": progress.ticks}, "needs": entered | awaited}

    def _keep_watch(self) -> None:
        position, since = Position(), 0.0
        while not self._over.wait(_POLL):
            self._look_around()
            if (now := self._position()) != position:
                position, since = now, time.monotonic()
            elif time.monotonic() - since > self._world.timeout:
                with suppress(OSError):
                    self._call_the_roll(position)
                since = time.monotonic()

    def _look_around(self) -> None:
        if (self._folder / "alarm").exists():
            self._conclude()
        with suppress(OSError):
            if (call := (self._folder / "roll-call").read_text()) != self._answered:
                self._answered = call
                answer = {"call": call, **self._position(), "where": failures.innermost(self._stack())}
                _files.write_json(self._folder / f"answer-{self._world.rank}", answer)

    def _stack(self) -> traceback.StackSummary:
        return traceback.extract_stack(sys._current_frames()[self._main])  # noqa: SLF001 (documented, despite its name)

    def _call_the_roll(self, position: Position) -> None:
        """Nothing has been sent for the whole timeout. That is a hang only if some rank is behind this one."""
        ranks = range(self._world.size)
        answers: dict[int, dict[str, Any]] = {}
        _files.write_text(self._folder / "roll-call", f"{self._world.rank} {time.time()}")

        def all_have_answered() -> bool:
            self._look_around()
            for rank in set(ranks) - answers.keys():
                with suppress(OSError):
                    if (answer := _files.read_json(self._folder / f"answer-{rank}"))["call"] == self._answered:
                        answers[rank] = answer
            return len(answers) == len(ranks) or self._over.is_set()

        _wait_until(all_have_answered)
        frozen = [rank for rank in ranks if rank not in answers]
        last = frozen[0] if frozen else _holding_up(self._world.rank, answers)
        if last is not None and position == self._position() and not self._over.is_set():
            where = "It is frozen, or its machine is gone" if frozen else f"It is in {answers[last]['where']}"
            who, late = failures.name_of(last, self._folder, len(ranks)), duration(self._world.timeout)
            self._conclude(hang=True, cause=f"{who} didn't arrive where the others have waited {late}. {where}.")

    def _conclude(self, error: BaseException | None = None, **facts: object) -> NoReturn:
        """Ends this process at once: a collective may be holding the main thread."""
        folder, size = self._folder, self._world.size
        self._concluding.acquire()  # never released, so that a second thread waits here for the end
        try:
            if error is None:
                os.write(2, "".join(["This rank was in:\n", *self._stack().format()]).encode())
            failures.leave_note(folder, self._world.rank, error, **facts)
            (folder / "alarm").touch()
            _wait_until(lambda: len(failures.notes_in(folder)) == size or (folder / failures.REPORT).exists())
            with suppress(FileExistsError), (folder / failures.REPORT).open("x", encoding="utf-8") as file:
                file.write(text := failures.report(folder, size) + "\n")
                if not launcher_folder():
                    print(text, end="", file=sys.stderr, flush=True)
        except OSError as second:
            print(f"Rank {self._world.rank} failed: {first_line(error or second)}", file=sys.stderr, flush=True)
        finally:
            os._exit(1)


def _holding_up(rank: int, positions: dict[int, Position]) -> int | None:
    """Follows who waits for whom, from this rank to one that waits for nobody. Nothing, if that is this rank itself."""
    chain = [rank]
    while True:
        needs = positions[chain[-1]]["needs"]
        behind = (
            other
            for other, position in sorted(positions.items())
            if any(position["reached"].get(key, math.inf) < count for key, count in needs.items())
        )
        if (awaited := next(behind, None)) is None or awaited in chain:
            return chain[-1] if len(chain) > 1 else None
        chain.append(awaited)


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _TIME_TO_ANSWER
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL / 2)


@contextmanager
def _libraries_writing_to(log: Path) -> Iterator[None]:
    """What compiled code writes to standard error goes to the log. Python's own messages still reach the user."""
    original = sys.stderr
    with open(os.dup(2), "w", buffering=1, errors="backslashreplace") as user, log.open("ab") as file:
        os.dup2(file.fileno(), 2)
        sys.stderr = user
        faulthandler.enable(2)
        try:
            yield
        finally:
            os.dup2(user.fileno(), 2)
            sys.stderr = original
