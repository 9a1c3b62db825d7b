"""Watches over a run, so that a crash or a hang on any rank ends them all with one report.

Each rank has a watchdog thread. The watchdogs talk through files in one folder: when it matters, the ranks' connections
are the thing that is broken. A rank that fails creates the file `alarm`, which ends the others. A rank that has made no
progress for the whole timeout writes `roll-call`, and each rank answers with how far it has come.
Across machines, `Links` tells the watchdog of a cut, and the folder itself may be beyond that cut.
"""

import faulthandler
import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from sapwood import _files
from sapwood._console import duration
from sapwood._errors import SapwoodError, first_line
from sapwood._runtime import failures
from sapwood._runtime.deadline import within
from sapwood._runtime.environment import launcher_folder
from sapwood._runtime.links import Loss
from sapwood._runtime.out_of_memory import start_again_if_noted
from sapwood._runtime.positions import Position, blame, position_of
from sapwood._runtime.world import World

_POLL_SECONDS = 0.25
_SECONDS_TO_ANSWER = 4.0
_MAX_SECONDS_FOR_FILES = 60.0  # beyond the waits for other ranks; a network file system that is cut off blocks for ever
_READINGS_PER_TIMEOUT = 10
_IF_SLOW = "If its work is only slow, raise parallel.timeout."


@contextmanager
def watched(world: World, run: Path, pipeline_ranks: int) -> Iterator[None]:
    """Turns a crash or a hang in the block, on any rank, into one report. Traces go under `failures` in `run`.

    Sapwood's own errors pass through: the ranks have agreed on those.
    """
    folder_name = world.run_on_rank0(lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    folder = run / "failures" / folder_name
    try:
        watchdog = _Watchdog(world, folder, pipeline_ranks).running() if world.size > 1 else ExitStack()
        with watchdog:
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


class _Watchdog:
    """One rank's watchdog, which ends the process when any rank crashes or hangs."""

    def __init__(self, world: World, folder: Path, pipeline_ranks: int) -> None:
        self._world = world
        self._folder = folder
        self._pipeline_ranks = pipeline_ranks
        self._main_thread_id = threading.get_ident()
        self._block_ended = threading.Event()
        self._exit_lock = threading.Lock()
        self._answered_call = ""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Runs the watchdog's thread during the block, and removes its folder if no rank fails."""
        world = self._world
        folder = self._folder
        folder.mkdir(parents=True, exist_ok=True)
        if world.rank == 0:
            failures.note_places(
                folder, world.size, self._pipeline_ranks, world.links.host_names if world.links else ()
            )
        if shared := launcher_folder():
            _files.write_json(shared / f"rank-{world.rank}.json", {"pid": os.getpid(), "notes": str(folder)})
        thread = threading.Thread(target=self._keep_watch, daemon=True)
        agreed_error = None
        with self._hearing_of_losses(), _libraries_writing_to(folder / f"rank-{world.rank}.log"):
            thread.start()
            try:
                try:
                    yield
                except SapwoodError as error:
                    agreed_error = error
                world.barrier()
            except BaseException as error:
                if world.links and failures.is_echo(error):
                    world.links.end_if_cut()
                self._report_and_exit(error)
            self._block_ended.set()
            thread.join()
        world.barrier()
        if world.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                folder.parent.rmdir()
        if agreed_error:
            raise agreed_error

    @contextmanager
    def _hearing_of_losses(self) -> Iterator[None]:
        """Has the loss of a machine end in this watchdog's report during the block."""
        links = self._world.links
        if links:
            links.on_loss = self._report_loss_and_exit
        try:
            yield
        finally:
            if links:
                links.on_loss = links.say_and_exit

    def _position(self) -> Position:
        return position_of(self._world.rank, self._world.progress)

    def _keep_watch(self) -> None:
        """Polls until the block ends, and calls the roll whenever this rank has stood still for the whole timeout."""
        last_position = None
        since = 0.0
        last_reading = 0.0
        while not self._block_ended.wait(_POLL_SECONDS):
            self._check_files()
            if last_position and time.monotonic() - last_reading < self._world.timeout / _READINGS_PER_TIMEOUT:
                continue
            position = self._position()
            last_reading = time.monotonic()
            if position != last_position:
                last_position = position
                since = last_reading
            elif last_reading - since > self._world.timeout:
                with suppress(OSError):
                    self._call_the_roll(position)
                since = time.monotonic()

    def _check_files(self) -> None:
        """Ends this process if another rank has raised the alarm, and answers any new roll call."""
        with suppress(OSError):
            # Listing a folder makes NFS ask its server. A name that was looked up in vain stays missing for a while.
            if "alarm" in os.listdir(self._folder):
                self._report_and_exit()
            call = (self._folder / "roll-call").read_text()
            if call != self._answered_call:
                self._answered_call = call
                where = failures.innermost_frame(self._main_thread_stack())
                answer = {"call": call, "position": self._position(), "where": where}
                _files.write_json(self._folder / f"answer-{self._world.rank}", answer)

    def _main_thread_stack(self) -> traceback.StackSummary:
        frame = sys._current_frames()[self._main_thread_id]  # noqa: SLF001 (documented, despite its name)
        return traceback.extract_stack(frame)

    def _call_the_roll(self, position: Position) -> None:
        """Asks every rank where it is, and ends the run if something holds this rank up.

        This rank has stood still for the whole timeout. That is no hang if it is only busy on its own.
        """
        ranks = range(self._world.size)
        answers: dict[int, dict[str, Any]] = {}
        _files.write_text(self._folder / "roll-call", f"{self._world.rank} {time.time()}")

        def all_have_answered() -> bool:
            self._check_files()
            for rank in set(ranks) - answers.keys():
                with suppress(OSError):
                    answer = _files.read_json(self._folder / f"answer-{rank}")
                    if answer["call"] == self._answered_call:
                        answers[rank] = answer
            return len(answers) == len(ranks) or self._block_ended.is_set()

        _wait_until(all_have_answered)
        hang = self._describe_hang(answers)
        if hang and position == self._position() and not self._block_ended.is_set():
            if self._world.links:
                self._world.links.end_if_cut()
            cause, advice = hang
            self._report_and_exit(hang=True, cause=cause, advice=advice)

    def _describe_hang(self, answers: dict[int, dict[str, Any]]) -> tuple[str, str] | None:
        """Returns what holds this rank up and what to do about it, from a roll call's answers, or None."""
        waited = duration(self._world.timeout)
        is_late = f"didn't arrive where the others have waited {waited}"
        if frozen := [rank for rank in range(self._world.size) if rank not in answers]:
            who = failures.name_of(frozen[0], self._folder)
            return f"{who} {is_late}. It is frozen or gone, or can't reach the run's folder.", "Check that machine."
        culprit = blame(self._world.rank, {rank: answer["position"] for rank, answer in answers.items()})
        if not culprit:
            return None
        who = failures.name_of(culprit.ranks[0], self._folder)
        where = answers[culprit.ranks[0]]["where"]
        if culprit.part == "host":
            return f"{who} {is_late}. It is in {where}.", f"Check that machine. {_IF_SLOW}"
        if culprit.part == "device":
            cause = f"{who} has a stuck GPU: after {waited}, it hasn't reached a collective that its host has queued."
            if len(culprit.ranks) > 1:
                cause += f" The same goes for {failures.name_ranks(culprit.ranks[1:])}."
            return cause, f"Check that GPU, and the kernel's log for Xid errors. {_IF_SLOW}"
        ranks = failures.name_ranks(culprit.ranks)
        cause = f"A collective hasn't finished in {waited}, though no rank is late for it. Waiting: {ranks}."
        return f"{cause} {who} is in {where}.", "Check the links between their devices; NCCL_DEBUG=INFO shows them."

    def _report_loss_and_exit(self, loss: Loss) -> NoReturn:
        """Reports a cut. Ranks that have ended are reported by their notes, or by the lack of those."""
        if loss.is_cut:
            self._report_and_exit(loss=loss, cause=loss.cause, cut_from=loss.ranks)
        self._report_and_exit(loss=loss)

    def _report_and_exit(
        self, error: BaseException | None = None, loss: Loss | None = None, **facts: object
    ) -> NoReturn:
        """Takes part in the report, or says in a line what went wrong if the folder is out of reach. Ends the process.

        The process ends at once, without unwinding: a collective may be holding the main thread.
        """
        world = self._world
        seconds = 2 * _SECONDS_TO_ANSWER + min(world.timeout, _MAX_SECONDS_FOR_FILES)
        self._exit_lock.acquire()  # never released, so that a second thread waits here for the end
        try:
            within(seconds, partial(self._report, error, facts))
        except OSError as second:
            if loss and world.links:
                world.links.say_and_exit(loss)
            cause = first_line(error) if error else facts.get("cause", f"can't write to {self._folder}: {second!r}")
            print(f"Rank {world.rank} failed: {cause}", file=sys.stderr, flush=True)
        finally:
            os._exit(1)

    def _report(self, error: BaseException | None, facts: dict[str, object]) -> None:
        """Leaves this rank's note, raises the alarm, and writes the report unless another rank does."""
        folder = self._folder
        world = self._world
        report = folder / failures.REPORT

        def is_reported() -> bool:
            return report.name in os.listdir(folder) and bool(report.read_bytes())

        if error is None:
            os.write(2, "".join(["This rank was in:\n", *self._main_thread_stack().format()]).encode())
        failures.leave_note(folder, world.rank, error, **facts)
        (folder / "alarm").touch()
        _wait_until(lambda: len(failures.notes_in(folder)) == world.size or is_reported())
        start_again_if_noted(folder)
        if world.rank != 0 and (folder / "rank-0.json").exists():
            _wait_until(is_reported)  # the first rank's output is the one that is being read
        with suppress(FileExistsError), report.open("x", encoding="utf-8") as file:
            text = failures.report(folder, world.size) + "\n"
            if not launcher_folder():
                print(text, end="", file=sys.stderr, flush=True)
            file.write(text)


def _wait_until(condition: Callable[[], bool]) -> None:
    """Polls until the condition holds, or until the other ranks have had their time to answer."""
    deadline = time.monotonic() + _SECONDS_TO_ANSWER
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS / 2)


@contextmanager
def _libraries_writing_to(log: Path) -> Iterator[None]:
    """Sends what compiled code writes to standard error to the log. Python's own messages still reach the user."""
    original = sys.stderr
    with open(os.dup(2), "w", buffering=1, errors="backslashreplace") as user_stderr, log.open("ab") as file:
        os.dup2(file.fileno(), 2)
        sys.stderr = user_stderr
        faulthandler.enable(2)
        try:
            yield
        finally:
            os.dup2(user_stderr.fileno(), 2)
            sys.stderr = original
