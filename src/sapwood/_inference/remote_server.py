"""Asks `sapwood serve` or vLLM to load adapters and to complete token ids, and waits for one that has failed."""

import asyncio
import math
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sapwood._console import duration, say, warn
from sapwood._inference.chat_client import AsyncClient, Body, RequestRefused, ServerFailed

T = TypeVar("T")

PATIENCE_SECONDS = 600  # for a server that has failed, which is time enough to load a large model again
MAX_REQUESTS = 256  # that one process has under way
_RETRY_SECONDS = 1.0
_SECONDS_TO_ANSWER = 30  # anything but a request for a completion or a load
_SECONDS_FOR_WORK = 3600  # a completion may wait in the server's queue for long


class Listing(NamedTuple):
    """What a server says of itself."""

    ids: list[str]  # of its models, of which the first is the one that it was started with
    base: str | None  # its own name for the weights that adapters go on
    context: int | None  # the most tokens that a prompt and its reply may have


@dataclass(eq=False)
class RemoteAdapter:
    """A PEFT folder that the server can read. Its name is never used again, since vLLM caches prefixes by that."""

    name: str
    folder: Path
    loading: "asyncio.Task[None] | None" = None


class RemoteServer:
    """A connection to one server. Its coroutines run on a thread of its own, by `submit`. It must be closed."""

    def __init__(self, url: str, key: str | None, key_variable: str) -> None:
        self._client = AsyncClient(url, key, key_variable)
        self.url = self._client.url
        self._first_id: str | None = None
        self._is_down = False
        self._slots = asyncio.Semaphore(MAX_REQUESTS)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sapwood-server-client", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Starts one of this server's coroutines. Cancelling its future drops the request."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        """Drops the requests that are under way, and closes the connections."""
        self.submit(self._shut_down()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.close()

    async def listing(self) -> Listing:
        """Asks the server for its models. Raises `ServerFailed`, also if it now has another model than at first."""
        try:
            cards = (await self._client.get("/models", _SECONDS_TO_ANSWER))["data"]
            ids = [str(card["id"]) for card in cards]
            listing = Listing(ids, cards[0].get("root"), cards[0].get("max_model_len"))
        except (LookupError, TypeError, RequestRefused):
            raise ServerFailed(f"{self.url}/models isn't a list of models, so that isn't OpenAI's API.") from None
        self._first_id = self._first_id or ids[0]
        if self._first_id not in ids:
            raise ServerFailed(f"{self.url} no longer serves {self._client.quotable(self._first_id)}.")
        return listing

    async def load(self, adapter: RemoteAdapter) -> None:
        """Has the server load an adapter, unless it has it. Raises `ServerFailed`."""
        if adapter.name in (await self.listing()).ids:
            return
        try:
            await self._post("/load_lora_adapter", {"lora_name": adapter.name, "lora_path": str(adapter.folder)})
        except (RequestRefused, ServerFailed) as failure:
            if adapter.name in (await self.listing()).ids:  # another rank was sooner
                return
            # It took the key for the listing, so that isn't why it forbids this.
            is_forbidden = isinstance(failure, ServerFailed) and failure.status == 403
            cause = "It doesn't allow any." if is_forbidden else failure
            raise ServerFailed(f"{self.url} can't load the run's adapter. {cause}") from None

    async def unload(self, name: str) -> None:
        """Asks the server to forget an adapter. One that it keeps does no harm, and the run's next start asks again."""
        with suppress(RequestRefused, ServerFailed):
            await self._client.post("/unload_lora_adapter", {"lora_name": name}, _SECONDS_TO_ANSWER)

    async def complete(self, adapter: RemoteAdapter, body: Body, is_patient: bool = True) -> Any:
        """Returns the response to a request for an adapter's completion. Raises `RequestRefused` or `ServerFailed`.

        If it `is_patient`, it sends the same request until a server that has failed is back, or the patience is over.
        """
        deadline = math.inf
        async with self._slots:
            while True:
                try:
                    return await self._complete_once(adapter, body)
                except ServerFailed as failure:
                    if not is_patient:
                        raise
                    if time.monotonic() > deadline:
                        raise ServerFailed(f"It wasn't back within {duration(PATIENCE_SECONDS)}. {failure}") from None
                    if deadline < math.inf:  # one failure may be only a connection that had been idle
                        self._note_outage(failure)
                    if failure.status != 429:  # which is a full queue
                        deadline = min(deadline, time.monotonic() + PATIENCE_SECONDS)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _complete_once(self, adapter: RemoteAdapter, body: Body) -> Any:
        """Makes one try. An adapter's requests share its loading, which is done again after any of them fails."""
        if not adapter.loading:
            adapter.loading = asyncio.create_task(self.load(adapter))
            # If all its requests are dropped, asyncio would print a failure that nobody has read.
            adapter.loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        loading = adapter.loading
        try:
            await asyncio.shield(loading)
            response = await self._post("/completions", {**body, "model": adapter.name})
        except ServerFailed:
            if adapter.loading is loading:
                adapter.loading = None
            raise
        if self._is_down:
            self._is_down = False
            say("grpo.server is back, and the run goes on.")
        return response

    async def _post(self, path: str, body: Body) -> Any:
        """Sends a request that may take long. A machine that is lost closes no connection, so it is asked meanwhile."""
        request = asyncio.create_task(self._client.post(path, body, _SECONDS_FOR_WORK))
        try:
            while True:
                await asyncio.wait([request], timeout=2 * _SECONDS_TO_ANSWER)
                if request.done():
                    return request.result()
                await self.listing()
        finally:
            request.cancel()

    def _note_outage(self, failure: ServerFailed) -> None:
        if not self._is_down:
            self._is_down = True
            warn(f"grpo.server has failed, and the run waits for it for up to {duration(PATIENCE_SECONDS)}. {failure}")
