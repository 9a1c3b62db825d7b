"""Times the work on a device, without making the host wait for a GPU at each reading."""

import time
from typing import Any

import torch

Mark = Any  # an event on a GPU's stream, or else the host's time


class Clock:
    """Marks moments in a device's work, and gives the seconds between them once that work is done."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._has_events = device.type in ("cuda", "xpu")

    def mark(self) -> Mark:
        """Returns the moment at which the device finishes what it has been given so far."""
        if self._has_events:
            event = torch.Event(self._device, enable_timing=True)
            event.record()
            return event
        self.wait()
        return time.perf_counter()

    def wait(self) -> None:
        """Waits until the device has passed every mark."""
        if self._device.type != "cpu":
            torch.accelerator.synchronize()

    def seconds_between(self, start: Mark, end: Mark) -> float:
        """Returns the seconds between two marks that the device has passed."""
        seconds: float = start.elapsed_time(end) / 1e3 if self._has_events else end - start
        return seconds
