"""A judge that is behind an OpenAI-compatible URL."""

import os
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from sapwood._config.judge import KEY_VARIABLE
from sapwood._errors import Refused, UsersCodeFailed, did_you_mean
from sapwood._evaluation.judge.rubric import Rubric
from sapwood._evaluation.judge.scorer import Keep
from sapwood._evaluation.judge.verdicts import Verdict
from sapwood._hashing import digest
from sapwood._inference.chat_client import ChatClient, RequestRefused, ServerFailed, ServerUnreachable


class ServedJudge:
    """Asks a server for verdicts, many at a time. It opens no connection until it is checked or asked."""

    weight_bytes = 0

    def __init__(self, url: str, name: str, rubric: Rubric, timeout: float) -> None:
        """`name` is the model's id on the server, and `timeout` the seconds that one try of a request may take."""
        self.name = name
        self.fingerprint = digest("served", name)  # without the URL, since a server may move while a run is stopped
        self._url = url
        self._rubric = rubric
        self._timeout = timeout

    @cached_property
    def _client(self) -> ChatClient:
        client = ChatClient(self._url, os.environ.get(KEY_VARIABLE), KEY_VARIABLE, timeout=self._timeout)
        weakref.finalize(self, client.close)
        return client

    def check(self) -> None:
        """Refuses a wrong URL, key or model id, by asking for one verdict."""
        try:
            self._check_model_id()
            _ = self._options
        except (ServerFailed, RequestRefused) as failure:
            raise Refused(f"The judge can't be asked: {failure}") from None

    def _check_model_id(self) -> None:
        """Refuses an id that the server doesn't list, since some servers answer to any id with their one model."""
        try:
            ids = self._client.models()
        except ServerUnreachable:
            raise
        except (ServerFailed, RequestRefused):  # not every server has the list, and a request will show what is wrong
            return
        if self.name not in ids:
            listed = self._client.quotable(", ".join(ids))
            near = self._client.quotable(did_you_mean(self.name, ids))
            raise Refused(f"judge.model is {self.name}, and {self._client.url} serves: {listed} {near}".strip())

    @cached_property
    def _options(self) -> dict[str, Any]:
        """The fields that ask for a greedy answer on the scale, as far as the server takes them."""
        schema = {
            "type": "object",
            "properties": {"score": self._rubric.scale.json_schema},
            "required": ["score"],
            "additionalProperties": False,
        }
        json_schema = {"name": "verdict", "strict": True, "schema": schema}
        restricted: dict[str, Any] = {"response_format": {"type": "json_schema", "json_schema": json_schema}}
        greedy: dict[str, Any] = {"temperature": 0}
        for options in (restricted | greedy, restricted, greedy):
            try:
                self._ask(self._rubric.trial_request(), options)
            except RequestRefused:
                continue
            return options
        self._ask(self._rubric.trial_request(), {})
        return {}

    def judge(self, requests: Mapping[str, str], keep: Keep, on_progress: Callable[[int], None]) -> None:
        """Gives `keep` each request's verdict as soon as it comes. Raises `UsersCodeFailed` if the server fails."""

        def ask_and_keep(key: str, options: dict[str, Any]) -> None:
            keep({key: self._ask(requests[key], options)})

        try:
            results = self._client.together(
                [partial(ask_and_keep, key, self._options) for key in requests], on_progress
            )
            refusals = {key: result for key, result in zip(requests, results, strict=True) if result}
            if refusals:  # a server that now refuses everything, as for an unpaid bill, has failed
                self._ask(self._rubric.trial_request(), self._options)
        except (ServerFailed, RequestRefused) as failure:
            raise UsersCodeFailed(f"The judge failed: {failure}") from None
        keep({key: Verdict(None, f"the server refused: {cause}", is_refusal=True) for key, cause in refusals.items()})

    def _ask(self, request: str, options: dict[str, Any]) -> Verdict:
        body = {"model": self.name, "messages": [{"role": "user", "content": request}], **options}
        choice = self._client.chat(body)["choices"][0]
        if choice.get("finish_reason") == "length":
            return Verdict(None, "its answer was cut at the server's limit.")
        answer = str(choice["message"].get("content") or "")
        score = self._rubric.scale.read(answer)
        if score is None:
            return Verdict(None, f'it answered "{self._client.quotable(answer)}".')
        return Verdict(score)
