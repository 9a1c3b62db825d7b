"""A request to stop: noted when the signal comes, and acted on between steps."""

import os
import signal
import threading
import time
from typing import Any, Self

from sapwood._runtime.world import launcher_folder, size_from_environment

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STOP_FILE = "stop"
_ECHO_SECONDS = 1.0


class StopRequest:
    """Only a second SIGINT stops at once, since a scheduler may send any of the signals to launcher and ranks alike."""

    def __init__(self, is_announced: bool = True) -> None:
        self._is_announced = is_announced
        self._signal, self._interrupted = 0, float("inf")
        self._handlers: dict[int, Any] = {}
        self._folder = launcher_folder()
        # torchrun passes on the SIGINT that it gets, so one sent to the whole job arrives twice.
        self._echo = _ECHO_SECONDS if "TORCHELASTIC_RUN_ID" in os.environ and not self._folder else 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @property
    def signal(self) -> int:
        """Zero if there has been none."""
        if not self._signal and self._folder and (self._folder / STOP_FILE).exists():
            self._signal = int((self._folder / STOP_FILE).read_text())
        return self._signal

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            if time.monotonic() - self._interrupted >= self._echo:
                raise KeyboardInterrupt
            self._interrupted = min(self._interrupted, time.monotonic())
        if self._is_announced and not self._signal and not size_from_environment():
            os.write(2, b"\nStopping after this step, with a checkpoint. A second Ctrl-C stops at once.\n")
        self._signal = self._signal or number
