"""The OpenAI-compatible endpoint that agents call. It is on loopback, and knows each episode by its own key."""

import asyncio
import secrets
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from sapwood._rl.agent_session import AgentSession
from sapwood._rl.episode_loop import EpisodeLoop
from sapwood._server.app import MAX_BODY_BYTES, error_response, event, json_response
from sapwood._server.bodies import ChatBody, parse_body
from sapwood._server.errors import ApiError
from sapwood._server.listener import Listener
from sapwood._server.served import ServedModel


class AgentEndpoint:
    """Hands each request to its episode's session, on the loop's thread."""

    def __init__(self, listener: Listener, loop: EpisodeLoop, model: ServedModel) -> None:
        self.url = listener.url
        self._guard = listener.guard
        self._loop = loop
        self._model = model
        self._sessions: dict[str, AgentSession] = {}  # by key

    @classmethod
    @contextmanager
    def opened(cls, loop: EpisodeLoop, model: ServedModel) -> Iterator["AgentEndpoint"]:
        """Yields an endpoint that listens on a free port until the block ends."""
        with Listener("127.0.0.1", 0, key=None) as listener:
            endpoint = cls(listener, loop, model)
            routes = [Route("/{path:path}", endpoint.handle, methods=["GET", "POST"])]
            with listener.serving(Starlette(routes=routes)):
                yield endpoint

    @contextmanager
    def key_for(self, session: AgentSession) -> Iterator[str]:
        """Yields a new key, with which requests reach a session until the block ends."""
        key = secrets.token_urlsafe(24)
        self._sessions[key] = session
        try:
            yield key
        finally:
            del self._sessions[key]

    async def handle(self, request: Request) -> Response:
        """Answers any request."""
        try:
            self._guard.check(request.headers)
            session = self._sessions.get(request.headers.get("authorization", "").removeprefix("Bearer "))
            if session is None:
                raise ApiError(401, "That isn't the key of an episode that is running. Use client.api_key.")
            if (request.method, request.url.path) == ("GET", "/v1/models"):
                card = {"id": self._model.id, "object": "model", "created": 0, "owned_by": "sapwood"}
                return json_response({"object": "list", "data": [card]})
            if (request.method, request.url.path) != ("POST", "/v1/chat/completions"):
                raise ApiError(404, "An agent's client has only chat.completions.create and models.list.")
            return await self._complete(request, session)
        except ApiError as error:
            return error_response(error)
        except ClientDisconnect:
            return Response()

    async def _complete(self, request: Request, session: AgentSession) -> Response:
        """Answers a chat completion. A stream has the whole reply in its first chunk."""
        if int(request.headers.get("content-length", MAX_BODY_BYTES + 1)) > MAX_BODY_BYTES:
            raise ApiError(413, f"A body must state its length, which is at most {MAX_BODY_BYTES >> 20} MiB.")
        body = parse_body(ChatBody, await request.body())
        answered = Future[list[dict[str, Any]]]()
        session.expect(answered)
        self._loop.call_soon(lambda: self._loop.start(session.answer(body, answered)))
        objects = await asyncio.shield(asyncio.wrap_future(answered))
        if not body.stream:
            return json_response(objects[0])
        return Response("".join(map(event, objects)) + "data: [DONE]\n\n", media_type="text/event-stream")
