"""Passes work from an asyncio event loop to the thread that owns an engine, and the replies' progress back."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from sapwood._console import warn
from sapwood._errors import first_line
from sapwood._inference.engine import Engine
from sapwood._inference.replies import Reply
from sapwood._server.errors import ApiError
from sapwood._server.prompts import Work

_IDLE_SECONDS = 0.1  # between looks at whether to stop


class Progress(NamedTuple):
    """How far a reply had come when the engine last reported it. The reply itself may be further, and changing."""

    reply: Reply
    length: int
    is_done: bool


class Job:
    """One response's work, on its way through the engine. It is made on the event loop, which waits for `changed`."""

    def __init__(self, work: Work, is_streamed: bool) -> None:
        self.work = work
        self.is_streamed = is_streamed  # if not, it is `changed` only when it ends
        self.size = len(work.requests) * work.params.samples
        self.changed = asyncio.Event()
        self.progress: list[Progress | None] = [None] * self.size  # by prompt, and then by sample
        self.replies: list[Reply] = []
        self.replies_left = self.size
        self.error: ApiError | None = None
        self.is_cancelled = False


class EngineLoop:
    """Steps an engine on the thread that calls `run`. The other methods are for one event loop, on another thread."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._inbox = queue.SimpleQueue[Callable[[], object]]()
        self._lock = threading.Lock()  # keeps anything from joining the inbox once it is closed
        self._is_closed = False
        self._event_loop: asyncio.AbstractEventLoop | None = None
        # The rest belongs to the engine's thread.
        self._should_stop: Callable[[], bool] = lambda: False
        self._jobs: set[Job] = set()
        self._changed: set[Job] = set()  # since the event loop was last woken
        self._reported: set[tuple[Job, int]] = set()  # the replies that have grown since then

    def submit(self, job: Job) -> None:
        """Queues a job. The caller must `cancel` it in the end, whether or not it was finished."""
        self._event_loop = asyncio.get_running_loop()
        self._put(partial(self._add, job))

    def cancel(self, job: Job) -> None:
        """Frees the rows of a job that is no longer waited for, and wakes whoever did wait."""
        job.is_cancelled = True
        job.changed.set()
        if job.replies_left:
            self.engine.abort(job.replies)  # at once, since one step may be a whole batch's generation
            with suppress(ApiError):
                self._put(partial(self._jobs.discard, job))

    async def call(self, function: Callable[[Engine], None]) -> None:
        """Calls a function with the engine between two steps, after all that was submitted before."""
        future = Future[None]()

        def call_it() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    function(self.engine)
                    future.set_result(None)
                except Exception as error:
                    future.set_exception(error)

        self._put(call_it)
        await asyncio.wrap_future(future)

    def _put(self, task: Callable[[], object]) -> None:
        with self._lock:
            if self._is_closed:
                raise _stopping()
            self._inbox.put(task)

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Works on jobs until `should_stop`, and then fails those that are left, and all that come later."""
        self._should_stop = should_stop
        try:
            while not should_stop():
                if not self.engine.has_work:
                    with suppress(queue.Empty):
                        self._inbox.get(timeout=_IDLE_SECONDS)()
                self._empty_inbox()
                self._step()
                self._wake()
        finally:
            with self._lock:
                self._is_closed = True
            self._empty_inbox()
            self._fail_all(_stopping())
            self._wake()

    def _empty_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _add(self, job: Job) -> None:
        self._jobs.add(job)
        params = job.work.params
        try:
            for index, request in enumerate(job.work.requests):
                job.replies += self.engine.add(request, params, partial(self._report, job, index * params.samples))
        except Exception as error:
            self._fail(job, unexpected(error))
        if job.is_cancelled:  # perhaps before it had any replies to abort
            self.engine.abort(job.replies)

    def _step(self) -> None:
        try:
            self.engine.step()
        except Exception as error:
            self._fail_all(unexpected(error))

    def _report(self, job: Job, first_index: int, reply: Reply) -> None:
        """Notes that a reply has grown. The event loop is woken once for all the replies of a step."""
        index = first_index + reply.sample
        if (job, index) in self._reported:  # this engine's one step makes many tokens
            self._wake()
            if self._should_stop():
                self.engine.abort(job.replies)
        self._reported.add((job, index))

        if reply.error:
            self._fail(job, ApiError(500, f"The reply couldn't be finished: {reply.error}."))
            return
        job.progress[index] = Progress(reply, len(reply.tokens), reply.is_done)
        job.replies_left -= reply.is_done
        if not job.replies_left:
            self._jobs.discard(job)
        if job.is_streamed or not job.replies_left:
            self._changed.add(job)

    def _fail(self, job: Job, error: ApiError) -> None:
        self.engine.abort(job.replies)
        job.error = error
        self._jobs.discard(job)
        self._changed.add(job)

    def _fail_all(self, error: ApiError) -> None:
        for job in list(self._jobs):
            self._fail(job, error)

    def _wake(self) -> None:
        self._reported.clear()
        if self._changed and self._event_loop:
            self._event_loop.call_soon_threadsafe(_set_changed, self._changed)
            self._changed = set()


def _set_changed(jobs: set[Job]) -> None:
    for job in jobs:
        job.changed.set()


def _stopping() -> ApiError:
    return ApiError(503, "The server is stopping.")


def unexpected(error: Exception) -> ApiError:
    """Tells the operator of a failure that is no client's fault, and returns the error to send for it."""
    warn(f"a request failed, and the server goes on: {type(error).__name__}: {first_line(error)}")
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log has the cause.")
