"""Writes messages and shows progress, on standard error and from the first rank only."""

import html
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_DRAWINGS = 0.2
_quiet = threading.Event()  # for all threads, such as those that save and upload


def is_first_rank() -> bool:
    """Returns whether this process is rank 0, or the only one. `RANK` means nothing without `WORLD_SIZE`."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Returns text with its control characters spelled out, so that text from a file can't drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


@contextmanager
def quietly(is_quiet: bool) -> Iterator[None]:
    """Silences everything but warnings and errors within the block, if `is_quiet`."""
    if not is_quiet or _quiet.is_set():
        yield
        return
    _quiet.set()
    try:
        yield
    finally:
        _quiet.clear()


def say(text: str, end: str = "\n") -> None:
    """Prints a message, unless the command is quiet."""
    if not _quiet.is_set():
        _write(text, end)


def warn(text: str) -> None:
    """Prints a warning, even if the command is quiet."""
    _write(f"Warning: {text}")


@cache
def warn_once(text: str) -> None:
    """Prints a warning, unless this process has printed the same one."""
    warn(text)


def _write(text: str, end: str = "\n") -> None:
    if is_first_rank():
        print(printable(text), end=end, file=sys.stderr, flush=True)


def on_terminal() -> bool:
    """Returns whether messages are being shown on a terminal."""
    return sys.stderr.isatty() and not _quiet.is_set()


def _in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel") and not _quiet.is_set()


def count(number: int, noun: str) -> str:
    """Formats a number with its noun, as in "1 row" or "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(number_of_bytes: float) -> str:
    """Formats a number of bytes in GiB, MiB or KiB."""
    if number_of_bytes >= 2**30:
        return f"{number_of_bytes / 2**30:,.1f} GiB"
    if 0 < number_of_bytes < 2**20:
        return f"{math.ceil(number_of_bytes / 2**10):,} KiB"
    return f"{number_of_bytes / 2**20:,.0f} MiB"


def duration(seconds: float) -> str:
    """Formats a number of seconds in days, hours, minutes or seconds."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} s"


@contextmanager
def progress(title: str, total: int, start: int = 0, *, every_update: bool = False) -> Iterator[Callable[..., None]]:
    """Shows the progress of the block's work, from `start` to `total`. Yields a function `update(done, note="")`.

    A terminal or a notebook gets a bar that goes away at the end, and a log gets a line now and then. With
    `every_update`, the bar stays, and a log gets a line for each update.
    """
    time_left = _TimeLeft(total, start)
    if _in_notebook():
        bar = _NotebookBar(title, total, time_left, stays=every_update)
        yield bar.update
        bar.close()
    elif is_first_rank() and on_terminal():
        with _terminal_bar(title, total, start, time_left, stays=every_update) as update:
            yield update
    else:
        yield _LogLines(title, total, time_left, every_update).update


class _TimeLeft:
    """Estimates how long the rest of some work will take, from its speed since the first update."""

    def __init__(self, total: int, start: int) -> None:
        self._total = total
        self._start = start
        self._start_time = time.monotonic()
        self._is_first_update = True

    def describe(self, done: int, note: str) -> str:
        """Returns `note` followed by the time left. The first call only starts the clock, and returns `note`."""
        if self._is_first_update:  # an estimate would count the evaluating, compiling or prefilling that came before
            self._start = done
            self._start_time = time.monotonic()
            self._is_first_update = False
            return note
        seconds_each = (time.monotonic() - self._start_time) / max(done - self._start, 1)
        seconds_left = seconds_each * max(self._total - done, 0)
        return f"{note}  {duration(seconds_left)} left".strip()


class _LogLines:
    """Progress as plain lines, for a standard error that is neither a terminal nor a notebook."""

    def __init__(self, title: str, total: int, time_left: _TimeLeft, every_update: bool) -> None:
        self._title = title
        self._total = total
        self._time_left = time_left
        self._every_update = every_update
        self._last_line_time = time.monotonic()

    def update(self, done: int, note: str = "") -> None:
        description = self._time_left.describe(done, note)
        if self._every_update:
            say(description)
        elif time.monotonic() - self._last_line_time > _SECONDS_BETWEEN_LINES:
            self._last_line_time = time.monotonic()
            say(f"{self._title} {done / max(self._total, 1):.0%}  {description}".strip())


class _NotebookBar:
    """Progress in Jupyter, as an HTML `<progress>` element that is redrawn in place.

    rich can't do this job. In Jupyter it draws only into an ipywidgets `Output`, and ipywidgets isn't a dependency:
    without it, rich warns and shows no bar. This needs only IPython, which every notebook has.
    """

    def __init__(self, title: str, total: int, time_left: _TimeLeft, stays: bool) -> None:
        self._title = title
        self._total = total
        self._time_left = time_left
        self._stays = stays
        self._last_draw_time = time.monotonic()
        self._display_handle: Any = None  # until the first drawing

    def update(self, done: int, note: str = "") -> None:
        is_due = time.monotonic() - self._last_draw_time > _SECONDS_BETWEEN_DRAWINGS
        shows_end = done >= self._total and (self._display_handle is not None or self._stays)
        if is_due or shows_end:
            self._draw(done, note)

    def _draw(self, done: int, note: str) -> None:
        from IPython.display import HTML, display

        self._last_draw_time = time.monotonic()
        bar = f'<progress value="{done}" max="{self._total}"></progress>'
        description = self._time_left.describe(done, note)
        content = HTML(f"{html.escape(self._title)} {bar} {html.escape(description)}")
        if self._display_handle is None:
            self._display_handle = display(content, display_id=True)
        else:
            self._display_handle.update(content)

    def close(self) -> None:
        """Erases the bar, unless it is to stay."""
        if self._display_handle is not None and not self._stays:
            self._display_handle.update({"text/html": ""}, raw=True)


@contextmanager
def _terminal_bar(
    title: str, total: int, start: int, time_left: _TimeLeft, stays: bool
) -> Iterator[Callable[..., None]]:
    """Shows rich's progress bar for the block, and yields the function that updates it."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (TextColumn(title, markup=False), BarColumn(20), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=not stays, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=start)

        def update(done: int, note: str = "") -> None:
            bar.update(task, completed=done, description=time_left.describe(done, note))

        yield update
