"""The errors that users see: each message says what happened, where, and what to do."""

import difflib
import glob
import os
from collections.abc import Iterable
from importlib.util import find_spec


class SapwoodError(Exception):
    """A failure while running."""

    exit_status = 1


class Refused(SapwoodError):
    """The config, the data or the hardware was refused before any training."""

    exit_status = 2


class RefusedByRank(Refused):
    """A refusal from before the ranks have met. The first rank may never hear of it, so any rank prints it."""


class Unlisted(Refused):
    """A source can't be read where it is, from a listing of its files. There may be another way, such as a copy."""


class InputFailed(SapwoodError):
    """Something that a step needs has failed. The weights are sound, so the run saves them."""


class UsersCodeFailed(InputFailed):
    """A reward or a scorer failed."""


class ShardFailed(InputFailed):
    """A file that is read as the run goes is missing, changed or damaged, or has a bad row."""


class Stopped(SapwoodError):
    """A signal asked the run to stop, and it has."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message, int(signal))
        self.exit_status = 128 + signal

    def __str__(self) -> str:
        return str(self.args[0])


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """Returns a clause such as ` (did you mean "x"?)` for the nearest choice, or "" when none is near."""
    nearest = difflib.get_close_matches(str(word).lower(), list(choices), n=1)
    return f' (did you mean "{nearest[0]}"?)' if nearest else ""


def nearest_run(name: object) -> str:
    """Returns a clause such as ` (did you mean "runs/a"?)` for a mistyped run's folder, or "" when none is near.

    The mistake may be in the folder's own name or in its parent's.
    """
    path = os.path.normpath(os.path.expanduser(str(name)))
    parent = os.path.dirname(path)
    siblings = os.path.join(glob.escape(parent), "*")
    cousins = os.path.join(glob.escape(os.path.dirname(parent)), "*", "*")
    runs = []
    for pattern in (siblings, cousins):
        for record in glob.glob(os.path.join(pattern, "run.json")):
            runs.append(os.path.dirname(record))
    nearest = difflib.get_close_matches(path, runs, n=1, cutoff=0.75)
    return f' (did you mean "{nearest[0]}"?)' if nearest else ""


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, without its pages of advice, or its type if it has no message."""
    for line in str(error).splitlines():
        if line.strip():
            return line.strip()
    return type(error).__name__


def require_extra(extra: str, what: str) -> None:
    """Refuses `what` unless the extra of this name is installed. It is for an extra that is named as its module is."""
    if not find_spec(extra):
        raise Refused(f"{what} needs an extra: pip install 'sapwood[{extra}]'")
