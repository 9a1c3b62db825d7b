"""The errors that users see: each message says what happened, where, and what to do."""

import difflib
import glob
import os
from collections.abc import Iterable


class SapwoodError(Exception):
    """A failure while running."""

    exit_status = 1


class Refused(SapwoodError):
    """The config, the data or the hardware was refused before any training."""

    exit_status = 2


class UsersCodeFailed(SapwoodError):
    """A reward or a scorer failed. The weights are sound, so the run saves them."""


class Stopped(SapwoodError):
    """A signal asked the run to stop, and it has."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message, int(signal))
        self.exit_status = 128 + signal

    def __str__(self) -> str:
        return str(self.args[0])


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A clause that names the nearest choice, or nothing when none is near."""
    nearest = difflib.get_close_matches(str(word).lower(), list(choices), n=1)
    return f' (did you mean "{nearest[0]}"?)' if nearest else ""


def nearest_run(name: object) -> str:
    """The same clause for a run's folder, whose own name or whose parent's may be mistyped."""
    path = os.path.normpath(os.path.expanduser(str(name)))
    parent = os.path.dirname(path)
    places = os.path.join(glob.escape(parent), "*"), os.path.join(glob.escape(os.path.dirname(parent)), "*", "*")
    runs = [os.path.dirname(file) for place in places for file in glob.glob(os.path.join(place, "run.json"))]
    nearest = difflib.get_close_matches(path, runs, n=1, cutoff=0.75)
    return f' (did you mean "{nearest[0]}"?)' if nearest else ""


def first_line(error: BaseException) -> str:
    """What a library's error says, without its pages of advice."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
