"""Runs many episodes together on the thread that owns the engines, so that one which waits holds up no other.

An episode is a Python generator. It yields a `Generate` to get the model's replies, or a `Wait` to get the result of
the user's code, which runs on another thread. The loop goes on with it once that is there.
"""

import queue
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from sapwood._inference.engine import Engine
from sapwood._inference.replies import Reply, Request, SamplingParams

T = TypeVar("T")

_POLL_SECONDS = 0.005  # while all episodes wait, for time limits and for engines on other machines
# Tools that all answer this soon are waited for, so that the engine's batches don't depend on the clock.
_PATIENCE_SECONDS = 0.02


class Generate(NamedTuple):
    """Asks an engine for replies. The episode goes on with the list of them, once all are done."""

    engine: Engine
    request: Request
    params: SamplingParams


class Wait(NamedTuple):
    """Waits for a future. The episode goes on with whether it is done, which it isn't if `deadline()` has passed."""

    future: Future[Any]
    deadline: Callable[[], float]  # by `time.monotonic`; it may move
    is_brief: bool = True  # whether it may well be done at once


Episode = Generator[Generate | Wait, Any, T]


@dataclass(eq=False)
class Running:
    """An episode that has been started."""

    episode: Episode[Any]
    is_done: bool = False
    result: Any = None


class EpisodeLoop:
    """Steps episodes and their engines. Only `call_soon` may be used from another thread."""

    def __init__(self) -> None:
        self.cleanup = ExitStack()  # for what episodes share, which lasts until `close`
        self._inbox = queue.SimpleQueue[Callable[[], object]]()
        self._running: dict[Running, None] = {}
        self._ready = deque[tuple[Running, Any]]()  # each with the value that it goes on with
        self._waiting: dict[Running, Wait] = {}
        self._engines: list[Engine] = []  # the oldest first, since training needs its episodes soonest
        self._is_patient = True

    def add_engine(self, engine: Engine) -> None:
        """Has the loop step an engine, until `remove_engine`."""
        self._engines.append(engine)
        self._is_patient = True

    def remove_engine(self, engine: Engine) -> None:
        self._engines.remove(engine)

    def start(self, episode: Episode[Any]) -> Running:
        """Queues an episode. It first runs when the loop next does."""
        running = Running(episode)
        self._running[running] = None
        self._ready.append((running, None))
        return running

    def call_soon(self, function: Callable[[], object]) -> None:
        """Has the loop's own thread call a function, between two of the engines' steps."""
        self._inbox.put(function)

    def run_until_done(self, episodes: list[Running]) -> None:
        """Runs all episodes, and returns as soon as these are done."""
        waited_for = deque(episodes)
        while waited_for:
            if waited_for[0].is_done:
                waited_for.popleft()
            elif not self._advance() and not waited_for[0].is_done:
                for engine in self._engines:
                    engine.raise_any_failure()
                with suppress(queue.Empty):
                    self._inbox.get(timeout=_POLL_SECONDS)()

    def run_while_busy(self) -> None:
        """Does all the work that there is now, and returns once every episode waits for something else."""
        while self._running and self._advance():
            pass

    def close(self) -> None:
        """Gives up the episodes that are left, and closes what they shared."""
        with self.cleanup:
            for running in list(self._running):
                running.episode.close()
            self._running.clear()
            self._ready.clear()
            self._waiting.clear()

    def _advance(self) -> bool:
        """Goes on with every episode that can, and then steps one engine. Returns whether any had work."""
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        self._collect_finished_waits()
        while self._ready:
            while self._ready:
                self._resume(*self._ready.popleft())
            self._wait_for_brief_calls()
            self._collect_finished_waits()
        busy = next((engine for engine in self._engines if engine.has_work), None)
        if busy:
            busy.step()
        return busy is not None

    def _resume(self, running: Running, value: Any) -> None:
        try:
            action = running.episode.send(value)
        except StopIteration as stop:
            running.result = stop.value
            running.is_done = True
            del self._running[running]
            return
        if isinstance(action, Wait):
            self._waiting[running] = action
            action.future.add_done_callback(lambda _: self.call_soon(_do_nothing))  # which wakes the loop
        else:
            done: list[Reply] = []
            action.engine.add(action.request, action.params, partial(self._watch, running, action.params.samples, done))

    def _watch(self, running: Running, samples: int, done: list[Reply], reply: Reply) -> None:
        if reply.is_done:
            done.append(reply)
            if len(done) == samples:
                self._ready.append((running, sorted(done, key=lambda reply: reply.sample)))

    def _wait_for_brief_calls(self) -> None:
        """Waits for the calls under way, for as long as they keep ending. After one slow call, it waits for none."""
        pending = {waiting.future for waiting in self._waiting.values() if waiting.is_brief}
        while pending and self._is_patient:
            done, pending = wait(pending, _PATIENCE_SECONDS, FIRST_COMPLETED)
            self._is_patient = bool(done)

    def _collect_finished_waits(self) -> None:
        """Readies the episodes whose futures are done or late, in the order in which they began to wait."""
        now = time.monotonic()
        for running, waiting in list(self._waiting.items()):
            is_done = waiting.future.done()
            if is_done or now > waiting.deadline():
                del self._waiting[running]
                self._ready.append((running, is_done))


def _do_nothing() -> None:
    pass
