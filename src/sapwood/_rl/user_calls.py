"""Calls the user's code for one episode, off the engine's thread and within a time limit."""

import inspect
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from sapwood._rl.episode_loop import Episode, Wait
from sapwood._user_code import USERS_ERRORS, Outcome, described, start_awaiting, timeout_error


class EpisodeFailed(Exception):
    """An attempt at an episode has failed. The message is the cause, in one line."""


class UsersCalls:
    """One episode's calls. Ordinary functions share a thread of its own, as an SQLite connection needs them to.

    Async ones run on the event loop that all the user's async functions share.
    """

    def __init__(self, seconds: float) -> None:
        """Each call has `seconds` to return."""
        self._seconds = seconds
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None] | None = None

    def result(self, title: str, function: Callable[[], Any]) -> Episode[Any]:
        """Calls a function and returns its result. If it raises or is late, the episode fails, naming `title`."""
        (outcome,) = yield from self.outcomes([function])
        if outcome.error is not None:
            raise EpisodeFailed(f"{title} failed: {described(outcome.error)}")
        return outcome.value

    def outcomes(self, functions: Sequence[Callable[[], Any]]) -> Episode[list[Outcome]]:
        """Calls ordinary functions one after another, and async ones together. A late one's error is `TookTooLong`."""
        outcomes = []
        for function in functions:
            future = self._submit(function)
            outcomes.append((yield from self._outcome_of(future)))
            if not future.done():  # a thread can't be stopped, so it is left to itself
                self.close()
        awaited = {
            index: start_awaiting(outcome.value)
            for index, outcome in enumerate(outcomes)
            if inspect.isawaitable(outcome.value)
        }
        try:
            for index, future in awaited.items():
                outcomes[index] = yield from self._outcome_of(future)
        finally:
            for future in awaited.values():
                future.cancel()
        return outcomes

    def close(self, last_call: Callable[[], Any] | None = None) -> None:
        """Lets the thread end, once it has made any `last_call`. Nothing waits for that."""
        if last_call:
            self._submit(last_call)
        if self._tasks:
            self._tasks.put(None)
        self._tasks = None

    def _outcome_of(self, future: Future[Outcome]) -> Episode[Outcome]:
        deadline = time.monotonic() + self._seconds
        is_done = yield Wait(future, lambda: deadline)
        return future.result() if is_done else Outcome(error=timeout_error(self._seconds))

    def _submit(self, function: Callable[[], Any]) -> Future[Outcome]:
        if self._tasks is None:
            self._tasks = queue.SimpleQueue()
            # An executor's threads are joined as Python ends, which a call that never returns would prevent.
            threading.Thread(target=_work, args=[self._tasks], name="sapwood-episode", daemon=True).start()
        future = Future[Outcome]()
        self._tasks.put((function, future))
        return future


def _work(tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None]) -> None:
    for function, future in iter(tasks.get, None):
        try:
            future.set_result(Outcome(function()))
        except (*USERS_ERRORS, KeyboardInterrupt) as error:
            future.set_result(Outcome(error=error))
