"""Asks a model that is behind an OpenAI-compatible URL, many requests at a time, through OpenAI's own client."""

import ipaddress
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

from sapwood._console import printable
from sapwood._errors import Refused, SapwoodError, first_line

T = TypeVar("T")
Body = Mapping[str, Any]  # a request as JSON

_MAX_RETRIES = 5
_SECONDS_TO_CONNECT = 5
_MAX_CAUSE_CHARACTERS = 300
_ABOUT_ONE_REQUEST = (400, 413, 422)  # the statuses with which a server refuses a request for what is in it


class RequestRefused(SapwoodError):
    """A server has refused one request for what is in it, such as too long a prompt. Others may still succeed."""


class ServerFailed(SapwoodError):
    """A server can't be reached, refuses the key, or still fails after the client's retries."""

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # HTTP's, if it answered with an error


class ServerUnreachable(ServerFailed):
    """No answer of any kind comes from a URL."""


def is_loopback(url: str) -> bool:
    """Returns whether a URL is on this machine."""
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def key_for(url: str, key_variable: str) -> str | None:
    """Returns the key in a variable. On loopback, that of the user's `sapwood serve` stands in for a missing one."""
    key = os.environ.get(key_variable)
    if not key and is_loopback(url):
        return os.environ.get("SAPWOOD_API_KEY")
    return key


def check_url(url: str, key_variable: str) -> None:
    """Refuses a URL that isn't HTTP's, or that has a secret in it, which would be printed and saved."""
    try:
        parts = urlsplit(url)
        is_http = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        raise Refused("That URL is malformed. It should be like http://localhost:8000/v1") from None
    if "@" in parts.netloc or parts.query:
        raise Refused(f"That URL has a login or a query, which would be saved. Put the key in {key_variable}.")
    if not is_http:
        raise Refused(f"{url} isn't a server's URL, which is like http://localhost:8000/v1")


def _has_message(choice: Any) -> bool:
    return isinstance(choice, dict) and isinstance(choice.get("message"), dict)


def _checked_key(key: str | None, key_variable: str) -> str:
    """Returns a key without the white space around it. It refuses one that the HTTP library would quote in an error."""
    key = (key or "").strip()
    if not key.isascii() or not key.isprintable():
        raise Refused(f"{key_variable} has a line break in it, or another character that a key can't have.")
    return key


def _ambient_headers() -> list[str]:
    """Returns the names of the headers that OpenAI's client fills in from the environment, apart from the key's."""
    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    names = ["OpenAI-Organization", "OpenAI-Project", *(line.partition(":")[0].strip() for line in lines)]
    return [name for name in names if name and name.lower() != "authorization"]


class _Client:
    """What the clients of a server share: its URL, its key, and how its errors are told.

    Only `key` is sent, and never the key, organization, project or headers that the environment has for OpenAI itself.
    `key_variable` is where the user sets that key, for messages.
    """

    def __init__(self, url: str, key: str | None, key_variable: str) -> None:
        check_url(url, key_variable)
        self.url = url.rstrip("/").removesuffix("/chat/completions")
        if not urlsplit(self.url).path:
            self.url += "/v1"
        self._key = _checked_key(key, key_variable)
        self._key_variable = key_variable
        self._refusals: tuple[int, ...] = _ABOUT_ONE_REQUEST
        self._uses_proxies = not is_loopback(url)

    def _options(self) -> dict[str, Any]:
        """Returns the arguments that give OpenAI's client the URL and the key."""
        import openai

        api_key = self._key or "none"
        headers = dict.fromkeys(_ambient_headers(), openai.omit) | {"Authorization": f"Bearer {api_key}"}
        return {"base_url": self.url, "api_key": api_key, "default_headers": headers}

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turns the client's errors into one short line, which never has the key in it."""
        import openai

        try:
            yield
        except openai.APIStatusError as error:
            if error.status_code in (401, 403):
                message = f"{self.url} refuses the key. Set it in {self._key_variable}."
                raise ServerFailed(message, status=error.status_code) from None
            detail = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
            cause = self.quotable(str(detail or error.message))
            if error.status_code in self._refusals:
                raise RequestRefused(cause) from None
            message = f"{self.url} answered with status {error.status_code}: {cause}"
            raise ServerFailed(message, status=error.status_code) from None
        except openai.APIError as error:
            cause = self.quotable(first_line(error.__cause__ or error))
            raise ServerUnreachable(f"{self.url} can't be reached: {cause}") from None
        except json.JSONDecodeError:
            raise ServerFailed(f"{self.url} answered with malformed JSON.") from None

    def quotable(self, text: str) -> str:
        """Returns a server's text as a short line for a message, without the key."""
        if self._key:
            text = text.replace(self._key, "[the key]")
        return printable(" ".join(text.split())[:_MAX_CAUSE_CHARACTERS])


class ChatClient(_Client):
    """A connection to one server. It retries as OpenAI's client does: with backoff, for as long as a server asks."""

    def __init__(
        self,
        url: str,
        key: str | None,
        key_variable: str,
        concurrency: int = 16,
        is_private: bool = False,
        timeout: float = 600,
    ) -> None:
        """A server that `is_private` is a child of this process. Its errors would only recur, so none is retried.

        `timeout` is in seconds, for each try.
        """
        import openai  # which takes half a second

        super().__init__(url, key, key_variable)
        self._concurrency = concurrency
        if is_private:
            self._refusals = (*_ABOUT_ONE_REQUEST, 500)
        self._client = openai.OpenAI(
            max_retries=0 if is_private else _MAX_RETRIES,
            timeout=None if is_private else _timeout(timeout),
            http_client=openai.DefaultHttpxClient(trust_env=self._uses_proxies),
            **self._options(),
        )

    def close(self) -> None:
        """Closes the connections."""
        self._client.close()

    def models(self) -> list[str]:
        """Returns the ids of the models that the server has. It is tried only twice, so that a wrong URL fails soon."""
        with self._explaining_errors():
            listing = self._client.with_options(max_retries=1, timeout=30).get("/models", cast_to=object)
        try:
            return [str(model["id"]) for model in listing["data"]]  # type: ignore[index]
        except (KeyError, TypeError):
            raise ServerFailed(f"{self.url}/models isn't a list of models, so that isn't OpenAI's API.") from None

    def post(self, path: str, body: Body) -> dict[str, Any]:
        """Sends JSON to a path under the base URL, or to a whole URL, and returns the JSON that comes back."""
        with self._explaining_errors():
            response = self._client.post(path, body=dict(body), cast_to=object)
        if not isinstance(response, dict):
            raise ServerFailed(f"{self.url} didn't answer with a JSON object, so that isn't OpenAI's API.")
        return response

    def chat(self, body: Body) -> dict[str, Any]:
        """Returns the response to a request for a chat completion. It has at least one choice, with a message."""
        response = self.post("/chat/completions", body)
        choices = response.get("choices")
        if not isinstance(choices, list) or not choices or not all(map(_has_message, choices)):
            raise ServerFailed(f"{self.url} answered without a message, so that isn't OpenAI's API.")
        return response

    def together(
        self, calls: Sequence[Callable[[], T]], on_progress: Callable[[int], None] = lambda _: None
    ) -> list[T | RequestRefused]:
        """Runs calls to this server at the same time, and returns their results in order.

        A request that is refused has that error as its result. Any other failure is raised, and drops the calls that
        haven't begun. `on_progress` is told how many are done.
        """
        results: dict[int, T | RequestRefused] = {}
        threads = ThreadPoolExecutor(self._concurrency)
        try:
            indices = {threads.submit(call): index for index, call in enumerate(calls)}
            for future in as_completed(indices):
                try:
                    results[indices[future]] = future.result()
                except RequestRefused as refusal:
                    results[indices[future]] = refusal
                on_progress(len(results))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return [results[index] for index in range(len(calls))]


class AsyncClient(_Client):
    """A connection to one server, for one event loop. It tries each request once, and a cancelled one hangs up."""

    def __init__(self, url: str, key: str | None, key_variable: str) -> None:
        import openai

        super().__init__(url, key, key_variable)
        http_client = openai.DefaultAsyncHttpxClient(trust_env=self._uses_proxies)
        self._client = openai.AsyncOpenAI(max_retries=0, http_client=http_client, **self._options())

    async def close(self) -> None:
        """Closes the connections."""
        await self._client.close()

    async def get(self, path: str, seconds: float) -> Any:
        """Returns the JSON at a path under the base URL, which has `seconds` to answer."""
        with self._explaining_errors():
            return await self._client.get(path, cast_to=object, options={"timeout": _timeout(seconds)})

    async def post(self, path: str, body: Body, seconds: float) -> Any:
        """Sends JSON to a path under the base URL, and returns the JSON or the text that comes back in `seconds`."""
        with self._explaining_errors():
            return await self._client.post(
                path, body=dict(body), cast_to=object, options={"timeout": _timeout(seconds)}
            )


def _timeout(seconds: float) -> Any:
    import openai

    return openai.Timeout(seconds, connect=_SECONDS_TO_CONNECT)
