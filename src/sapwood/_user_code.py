"""Loads users' functions by name, calls them within a time limit, and says why one failed."""

import asyncio
import importlib
import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cache, reduce
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple

from sapwood import _files
from sapwood._config.scorers import GivenFunction, is_importable
from sapwood._errors import Refused, first_line
from sapwood._hashing import digest

_OUR_FOLDER = str(Path(__file__).parent)


class TookTooLong(BaseException):
    """A user's function ran out of time. It isn't an `Exception`, so the function's own `except` won't swallow it."""


# However a user's function ends without returning, it has failed. `sys.exit(0)` mustn't end the run as a success.
USERS_ERRORS = (Exception, SystemExit, asyncio.CancelledError, TookTooLong)


class Outcome(NamedTuple):
    """What a user's function returned, or else what it raised."""

    value: Any = None
    error: BaseException | None = None

    def result(self) -> Any:
        """Returns the value, or raises the error."""
        if self.error is not None:
            raise self.error
        return self.value


def load_function(name: str) -> Callable[..., Any]:
    """Returns the function that `FILE.py:FUNCTION` or `MODULE:FUNCTION` names. Raises `Refused` if it can't load."""
    if isinstance(name, GivenFunction):
        return name.function
    if not is_importable(name):
        raise Refused(f"The function {name} was given in Python, and can't be found by name. Give it again.")
    place, _, attributes = name.rpartition(":")
    try:
        module = _import_file(_files.path_of(place)) if place.endswith(".py") else _import_module(place)
        function: Any = reduce(getattr, attributes.split("."), module)
    except USERS_ERRORS as error:
        raise Refused(f"{name} can't be loaded: {described(error)}") from None
    if not callable(function):
        raise Refused(f"{name} isn't a function.")
    return function


def _import_module(module: str) -> Any:
    """Imports a module that is installed or, as a script would, one in the working folder."""
    if find_spec(module.partition(".")[0]) is None:
        sys.path.append(os.getcwd())
    return importlib.import_module(module)


def source_digest(name: str) -> str:
    """Returns a digest of a function's file, or of its own source if that is a script or a notebook."""
    function = load_function(name)
    owner = function if hasattr(function, "__qualname__") else getattr(function, "func", type(function))
    try:
        definition = owner if owner.__module__ == "__main__" else sys.modules[owner.__module__]
        return digest(inspect.getsource(definition))
    except (OSError, TypeError, KeyError):  # typed at a prompt, or compiled
        code = getattr(owner, "__code__", None)
        return digest(getattr(code, "co_code", None))


def _import_file(file: Path) -> Any:
    """Imports a file once for each version of it, so that its functions share their globals.

    The file may import the modules beside it.
    """
    name = f"{file.stem}_{digest(file.absolute(), file.read_bytes())[:12]}"
    if name not in sys.modules:
        spec: Any = spec_from_file_location(name, file)
        module = module_from_spec(spec)
        sys.modules[name] = module
        folder = str(file.absolute().parent)
        if folder not in sys.path:
            sys.path.append(folder)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments that a function has a parameter for, or all of them if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in keywords.items() if takes_any or key in parameters}


def called(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """Calls a function, whether or not it is async, and returns its result."""
    return call_with_timeout([(function, keywords)], None)[0].result()


def call_with_timeout(
    calls: Sequence[tuple[Callable[..., Any], dict[str, Any]]], seconds: float | None
) -> list[Outcome]:
    """Calls ordinary functions one after another, and then async ones all at once. Each has `seconds` to return."""
    outcomes = [_outcome_of(function, keywords, seconds) for function, keywords in calls]
    running = {
        number: start_awaiting(outcome.value)
        for number, outcome in enumerate(outcomes)
        if inspect.isawaitable(outcome.value)
    }
    try:
        wait(running.values(), seconds)
        for number, future in running.items():
            if future.done():
                outcomes[number] = future.result()
            else:
                outcomes[number] = Outcome(error=timeout_error(seconds or 0))
    finally:
        for future in running.values():
            future.cancel()
    return outcomes


def _outcome_of(function: Callable[..., Any], keywords: dict[str, Any], seconds: float | None) -> Outcome:
    try:
        with _time_limit(seconds):
            return Outcome(function(**keywords))
    except USERS_ERRORS as error:
        return Outcome(error=error)


def start_awaiting(awaitable: Awaitable[Any]) -> Future[Outcome]:
    """Starts to await something on the users' event loop. Cancelling the future cancels it."""
    return asyncio.run_coroutine_threadsafe(_awaited(awaitable), _event_loop())


async def _awaited(awaitable: Awaitable[Any]) -> Outcome:
    try:
        return Outcome(await awaitable)
    except USERS_ERRORS as error:  # of which SystemExit would end the loop
        return Outcome(error=error)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the one loop for users' async functions, whose clients and locks belong to the first loop to use them.

    It has a thread of its own, since a notebook's thread already runs a loop.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sapwood-async", daemon=True).start()
    return loop


def timeout_error(seconds: float) -> TookTooLong:
    """Returns the error of a call that has had `seconds`, and hasn't returned."""
    return TookTooLong(f"it gave no answer in {seconds:g} s, which grpo.timeout sets")


@contextmanager
def _time_limit(seconds: float | None) -> Iterator[None]:
    """Raises `TookTooLong` within the block after `seconds`. Outside the main thread there is no limit.

    It uses SIGUSR2, so that the function stays in the main thread and SIGALRM stays free: math verifiers and sandboxes
    use both.
    """
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise timeout_error(seconds)

    previous_handler = signal.signal(signal.SIGUSR2, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR2])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR2, previous_handler)


def described(error: BaseException) -> str:
    """Returns an error as one line, with the file and line in the user's own code if it came from there."""
    frames = traceback.extract_tb(error.__traceback__)
    library_prefixes = (_OUR_FOLDER, "<frozen", sys.base_prefix + "/lib")
    user_frames = [frame for frame in frames if not frame.filename.startswith(library_prefixes)]
    where = f" ({user_frames[0].filename}, line {user_frames[0].lineno})" if user_frames else ""
    kind = "" if isinstance(error, TookTooLong) else f"{type(error).__name__}: "
    return f"{kind}{first_line(error)}{where}"
