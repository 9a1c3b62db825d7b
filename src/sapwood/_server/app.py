"""The ASGI application: its routes, and each request's way from its body to its response."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from sapwood._server.bodies import ChatBody, CompletionBody, LoadAdapterBody, UnloadAdapterBody, parse_body
from sapwood._server.engine_loop import EngineLoop, Job, unexpected
from sapwood._server.errors import ApiError
from sapwood._server.guard import Guard
from sapwood._server.models import ModelRegistry
from sapwood._server.prompts import Work, chat_work, completion_work
from sapwood._server.responses import ResponseWriter
from sapwood._server.served import AdapterFinder, ServedModel

MAX_BODY_BYTES = 2**24
MAX_WAITING_REPLIES = 1024  # beyond those that the engine decodes together
_MAX_BYTES_OF_ALL_BODIES = 2**29
_MAX_LIGHT_BYTES = 2**16  # a larger body, or one with an image, waits for the others of its kind
_SECONDS_FOR_A_BODY = 120

Result = TypeVar("Result")
AnyGenerationBody = TypeVar("AnyGenerationBody", ChatBody, CompletionBody)
# Takes a request, and a stack that is closed once the response has been sent or the client has left.
Handler = Callable[[Request, ExitStack], Awaitable[Response]]


def create_app(
    engine: EngineLoop, models: Iterable[ServedModel], guard: Guard, find_adapter: AdapterFinder | None = None
) -> Starlette:
    """Returns the application for an engine that has the weights of these models. Another thread must run `engine`."""
    api = _Api(engine, ModelRegistry(models, engine, find_adapter))
    handlers: list[tuple[str, str, Handler]] = [
        ("POST", "/v1/chat/completions", partial(api.generate, ChatBody, chat_work)),
        ("POST", "/v1/completions", partial(api.generate, CompletionBody, completion_work)),
        ("GET", "/v1/models", api.list_models),
        ("GET", "/v1/models/{model:path}", api.show_model),
        ("POST", "/v1/load_lora_adapter", api.load_adapter),
        ("POST", "/v1/unload_lora_adapter", api.unload_adapter),
    ]
    routes = [Route(path, _Endpoint(handler, guard), methods=[method]) for method, path, handler in handlers]
    routes.append(Route("/health", _Endpoint(api.health, guard, needs_key=False), methods=["GET"]))

    async def on_no_route(request: Request, problem: Exception) -> Response:
        assert isinstance(problem, HTTPException)
        try:
            guard.check(request.headers)
        except ApiError as error:
            return error_response(error)
        message = f"This server has no {request.method} {request.scope['path'][:100]}."
        return error_response(ApiError(problem.status_code, message))

    app = Starlette(routes=routes, exception_handlers={HTTPException: on_no_route})
    app.router.redirect_slashes = False
    return app


@dataclass(frozen=True)
class _Endpoint:
    """Runs a handler behind the guard, and sends its response or its error."""

    handler: Handler
    guard: Guard
    needs_key: bool = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with ExitStack() as cleanup:
            try:
                self.guard.check(request.headers, self.needs_key)
                response = await self.handler(request, cleanup)
            except ClientDisconnect:
                return
            except Exception as error:
                response = error_response(_as_api_error(error))
            if isinstance(response, StreamingResponse):
                await response.stream_response(send)  # the handler is already listening for the client to leave
            else:
                await response(scope, receive, send)


class _Budget:
    """An amount of something that the requests under way share. One that would exceed it is told to try later."""

    def __init__(self, limit: int) -> None:
        self._left = limit

    def take(self, amount: int, cleanup: ExitStack) -> None:
        """Takes an amount until `cleanup` is closed, or raises `ApiError`."""
        if amount > self._left:
            raise ApiError(429, "The server's queue is full. Try again in a moment.", code="rate_limit_exceeded")
        self._left -= amount
        cleanup.callback(self._give_back, amount)

    def _give_back(self, amount: int) -> None:
        self._left += amount


class _Api:
    """The handlers, with the state that they share."""

    def __init__(self, engine: EngineLoop, models: ModelRegistry) -> None:
        self._engine = engine
        self._models = models
        self._replies = _Budget(engine.engine.plan.rows + MAX_WAITING_REPLIES)
        self._body_bytes = _Budget(_MAX_BYTES_OF_ALL_BODIES)
        self._heavy_work = asyncio.Lock()

    async def health(self, *_: object) -> Response:
        return json_response({"status": "ok"})

    async def list_models(self, *_: object) -> Response:
        return json_response({"object": "list", "data": self._models.cards()})

    async def show_model(self, request: Request, _: ExitStack) -> Response:
        return json_response(self._models.card(request.path_params["model"]))

    async def load_adapter(self, request: Request, cleanup: ExitStack) -> Response:
        self._models.adapter_finder()
        content = await self._read_body(request, cleanup)
        body = await self._in_a_thread(content, partial(parse_body, LoadAdapterBody, content))
        await self._models.load(body)
        return PlainTextResponse(f"Loaded the adapter {body.lora_name}.")

    async def unload_adapter(self, request: Request, cleanup: ExitStack) -> Response:
        self._models.adapter_finder()
        content = await self._read_body(request, cleanup)
        body = await self._in_a_thread(content, partial(parse_body, UnloadAdapterBody, content))
        await self._models.unload(body.lora_name)
        return PlainTextResponse(f"Unloaded the adapter {body.lora_name}.")

    async def generate(
        self,
        kind: type[AnyGenerationBody],
        make_work: Callable[[AnyGenerationBody, ServedModel], Work],
        request: Request,
        cleanup: ExitStack,
    ) -> Response:
        """Answers a chat completion or a completion. A stream starts with its first token, or has an error's status."""
        self._replies.take(1, cleanup)
        content = await self._read_body(request, cleanup)

        def prepare() -> tuple[AnyGenerationBody, ServedModel, Work, ResponseWriter]:
            body = parse_body(kind, content)
            model = self._models.get(body.model)
            work = make_work(body, model)
            return body, model, work, ResponseWriter(body, model, work)

        body, model, work, writer = await self._in_a_thread(content, prepare)
        while self._models.get(model.id) is not model:  # its adapter was replaced meanwhile
            body, model, work, writer = await self._in_a_thread(content, prepare)
        job = Job(work, body.stream)
        self._replies.take(job.size - 1, cleanup)
        self._engine.submit(job)
        cleanup.callback(self._engine.cancel, job)
        cleanup.callback(asyncio.create_task(self._cancel_if_the_client_leaves(request, job)).cancel)

        await _wait_for_a_change(job)
        if body.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(_events(job, writer), headers=headers, media_type="text/event-stream")
        return await asyncio.to_thread(lambda: json_response(writer.whole(job.progress)))

    async def _cancel_if_the_client_leaves(self, request: Request, job: Job) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._engine.cancel(job)

    async def _read_body(self, request: Request, cleanup: ExitStack) -> bytes:
        """Returns a request's body. One that is too large is refused as soon as that is known."""
        too_large = f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB."
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise ApiError(413, too_large)
        content = bytearray()
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                async for piece in request.stream():
                    content += piece
                    if len(content) > MAX_BODY_BYTES:
                        raise ApiError(413, too_large)
                    if piece:
                        self._body_bytes.take(len(piece), cleanup)
        except TimeoutError:
            raise ApiError(408, f"The body didn't arrive within {_SECONDS_FOR_A_BODY} s.") from None
        return bytes(content)

    async def _in_a_thread(self, content: bytes, function: Callable[[], Result]) -> Result:
        """Runs the work on a body off the event loop. Heavy bodies take turns, so that they never have every thread."""
        if len(content) <= _MAX_LIGHT_BYTES and b"base64" not in content:
            return await asyncio.to_thread(function)
        async with self._heavy_work:
            return await asyncio.to_thread(function)


async def _wait_for_a_change(job: Job) -> None:
    """Returns when a job's replies have something new. Raises if it has failed, or if its client has left."""
    await job.changed.wait()
    job.changed.clear()
    if job.is_cancelled:
        raise ClientDisconnect
    if job.error:
        raise ApiError(job.error.status, str(job.error))  # a copy, since many jobs may share the error


async def _events(job: Job, writer: ResponseWriter) -> AsyncIterator[str]:
    """Yields a stream's server-sent events, with all that are ready in one piece. A failure is its last event."""
    try:
        while True:
            events = "".join(map(event, writer.chunks(job.progress)))
            if writer.is_done:
                yield f"{events}data: [DONE]\n\n"
                return
            if events:
                yield events
            await _wait_for_a_change(job)
    except ClientDisconnect:
        return
    except Exception as error:
        yield event(_as_api_error(error).body)


def _as_api_error(error: Exception) -> ApiError:
    return error if isinstance(error, ApiError) else unexpected(error)


_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode  # in ASCII, whatever the text holds


def event(content: dict[str, Any]) -> str:
    return f"data: {_to_json(content)}\n\n"


def json_response(content: dict[str, Any], status: int = 200) -> Response:
    return Response(_to_json(content), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    response = json_response(error.body, error.status)
    if error.status == 429:
        response.headers["Retry-After"] = "1"
    return response
