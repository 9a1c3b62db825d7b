"""Puts a time limit on calls that have none, such as those to a machine or a file system that no longer answers."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def within(seconds: float, work: Callable[[], T]) -> T:
    """Returns the result of `work`, or raises `TimeoutError` and leaves it running.

    It takes a daemon thread, since the process would wait for an executor's before it could end.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(seconds)
