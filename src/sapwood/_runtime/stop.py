"""Notes a request to stop when its signal comes, so that the run can act on it between steps."""

import os
import signal
import threading
import time
from typing import Any, Self

from sapwood._runtime.environment import has_elastic_launcher, launcher_folder, size_from_environment

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STOP_FILE = "stop"  # in which our launcher passes a signal's number on to its ranks
_REPEAT_SECONDS = 1.0


class StopRequest:
    """A context manager that catches the stop signals, and keeps the first for its caller to poll.

    Only a second SIGINT stops at once, since a scheduler may send any of the signals to launcher and ranks alike.
    """

    def __init__(self, is_announced: bool = True) -> None:
        self._is_announced = is_announced
        self._signal = 0
        self._first_sigint_time = float("inf")
        self._previous_handlers: dict[int, Any] = {}
        self._launcher_folder = launcher_folder()
        # torchrun passes on the SIGINT that it gets, so one sent to the whole job arrives twice.
        is_under_torchrun = has_elastic_launcher() and not self._launcher_folder
        self._repeat_seconds = _REPEAT_SECONDS if is_under_torchrun else 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {number: signal.signal(number, self._handle_signal) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @property
    def signal(self) -> int:
        """Returns the number of the first stop signal, or zero if there has been none."""
        if not self._signal and self._launcher_folder and (self._launcher_folder / STOP_FILE).exists():
            self._signal = int((self._launcher_folder / STOP_FILE).read_text())
        return self._signal

    def _handle_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            if time.monotonic() - self._first_sigint_time >= self._repeat_seconds:
                raise KeyboardInterrupt
            self._first_sigint_time = min(self._first_sigint_time, time.monotonic())
        if self._is_announced and not self._signal and not size_from_environment():
            os.write(2, b"\nStopping after this step, with a checkpoint. A second Ctrl-C stops at once.\n")
        self._signal = self._signal or number
