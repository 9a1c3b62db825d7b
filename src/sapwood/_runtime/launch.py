"""Starts ranks on this machine through PyTorch's elastic launcher, and returns their result.

The elastic launcher kills its ranks 30 seconds after a signal, which a save can outlast. So it runs in a thread,
where it sees no signals, and a request to stop reaches the ranks as a file.
"""

import logging
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from sapwood import _errors, _files
from sapwood._errors import SapwoodError, Stopped
from sapwood._runtime import failures
from sapwood._runtime.environment import LAUNCHER
from sapwood._runtime.stop import STOP_FILE, STOP_SIGNALS, StopRequest

REQUEST = "request.json"
OUTCOME = "outcome.json"
_UNWATCHED = "unwatched"  # the folder for notes about crashes that no watchdog saw


def launch(module: str, request: dict[str, Any], ranks: int, restarts: int) -> Any:
    """Runs `python -m module FOLDER` for each rank, and returns their result or raises their error.

    The module finds the request in that folder, and leaves the outcome there.
    """
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    with tempfile.TemporaryDirectory(prefix="sapwood-") as name, ThreadPoolExecutor(1) as pool, StopRequest() as stop:
        folder = Path(name)
        threads_per_rank = max(torch.get_num_threads() // ranks, 1)
        environment = {LAUNCHER: name, "OMP_NUM_THREADS": str(threads_per_rank)}
        _files.write_json(folder / REQUEST, request | {"launcher": os.getpid(), "environment": environment})
        elastic_run = pool.submit(_run_elastic, module, folder, ranks, restarts)
        try:
            while not wait([elastic_run], timeout=0.1).done:
                if stop.signal and not (folder / STOP_FILE).exists():
                    _files.write_text(folder / STOP_FILE, str(stop.signal))
                _end_stragglers(folder)
        finally:
            while not elastic_run.done():  # after a second interrupt
                (folder / REQUEST).unlink(missing_ok=True)
                _kill_ranks(folder)
                wait([elastic_run], timeout=0.1)
        try:
            elastic_run.result()
        except ChildFailedError as error:
            if not (folder / OUTCOME).exists():  # or else the work was done, and a rank failed only in leaving
                exit_codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
                raise _explain(folder, ranks, exit_codes) from None
        outcome = _files.read_json(folder / OUTCOME)
    if "error" in outcome:
        error_type = getattr(_errors, outcome["error"])
        raise error_type(*outcome["arguments"])
    return outcome["result"]


@contextmanager
def reporting_crashes(folder: Path, rank: int) -> Iterator[None]:
    """Leaves a note for the launcher to report, and exits, if this rank crashes in the block.

    It covers the times when no watchdog runs, such as before training.
    """
    notes = folder / _UNWATCHED
    notes.mkdir(exist_ok=True)
    (notes / f"rank-{rank}.json").unlink(missing_ok=True)  # from before a restart
    try:
        yield
    except Exception as error:
        failures.leave_note(notes, rank, error)
        sys.exit(1)


def _run_elastic(module: str, folder: Path, ranks: int, restarts: int) -> None:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from sapwood._runtime import rendezvous

    for name in list(logging.root.manager.loggerDict):
        if name.startswith(("torch.distributed.elastic", "torch.distributed.launcher")):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    settings = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        logs_specs=DefaultLogsSpecs(log_dir=str(folder / "elastic")),
        run_id=folder.name,
        rdzv_backend=rendezvous.BACKEND,
        local_addr="localhost",
        max_restarts=restarts,
    )
    elastic_launch(settings, sys.executable)("-m", module, str(folder))


def _watched_ranks(folder: Path) -> list[dict[str, Any]]:
    """Returns the process id and the folder of failure notes of each rank whose watchdog has started."""
    return [_files.read_json(file) for file in folder.glob("rank-*.json")]


def _end_stragglers(folder: Path) -> None:
    """Kills the ranks once a failure is reported, since a rank that is frozen needn't then be waited for."""
    for rank in _watched_ranks(folder):
        with suppress(OSError):
            if Path(rank["notes"], failures.REPORT).stat().st_size:
                _kill_ranks(folder, rank["pid"])


def _kill_ranks(folder: Path, pid: int | None = None) -> None:
    """Kills the rank with this `pid`, or all ranks. They are the child processes that were given `folder`."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if pid in (None, child.pid) and str(folder) in child.cmdline():
                child.kill()


def _unwatched_crash(notes: Path, was_ended: bool) -> SapwoodError | None:
    """Returns an error for the first crash that no watchdog saw, or None if there was none.

    `was_ended` says that a signal or a stop request ended a rank, and then lost connections don't count as crashes. The
    traces are copied, since the launcher's folder is about to go and there may be no run folder.
    """
    crashes = failures.notes_in(notes)
    causes = [note for note in crashes if not note["echo"]]
    if not causes and not was_ended:
        causes = crashes
    if not causes:
        return None
    traces = shutil.copytree(notes, tempfile.mkdtemp(prefix="sapwood-failure-"), dirs_exist_ok=True)
    first = causes[0]
    return SapwoodError(
        f"Rank {first['rank']} failed first, in {first['where']}:\n  {first['cause']}\nFull traces: {traces}{os.sep}"
    )


def _explain(folder: Path, ranks: int, exit_codes: dict[int, int]) -> SapwoodError:
    """Returns the error to raise for ranks that failed, from their notes and their exit codes."""
    watched_ranks = _watched_ranks(folder)
    notes = Path(watched_ranks[0]["notes"]) if watched_ranks else None
    signals = {rank: signal.Signals(-code) for rank, code in exit_codes.items() if code < 0}
    signal_names = {rank: received.name for rank, received in signals.items()}
    # Once a rank has failed, the elastic launcher ends the others with SIGTERM, which is then no request to stop.
    fatal = {rank: name for rank, name in signal_names.items() if signals[rank] not in STOP_SIGNALS}
    was_ended = bool(fatal) or (folder / STOP_FILE).exists()  # which explains the others' lost connections
    if crash := _unwatched_crash(folder / _UNWATCHED, was_ended):
        return crash
    if notes and notes.exists() and (failures.notes_in(notes) or fatal or not signals):
        return SapwoodError(failures.report(notes, ranks, fatal or signal_names))

    rank = min(fatal or exit_codes)
    if signals.get(rank) in STOP_SIGNALS:
        return Stopped("Stopped before training began.", signals[rank])
    ending = signal_names.get(rank, f"status {exit_codes[rank]}")
    return SapwoodError(f"Rank {rank} ended with {ending} before training began.")
