"""Asks a model behind an OpenAI-compatible URL the questions of an evaluation."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any
from urllib.parse import unquote, urldefrag

from sapwood._data.chat.reply_parser import ParsedReply
from sapwood._data.read.constraints import read_constraint
from sapwood._errors import Refused, did_you_mean
from sapwood._evaluation.outside import OutsideModel, Prompting, Response, answer_from, in_openai_form
from sapwood._evaluation.questions import Question
from sapwood._hashing import seed_of
from sapwood._inference.chat_client import ChatClient, RequestRefused, ServerFailed, key_for

_KEY_VARIABLE = "SAPWOOD_EVAL_API_KEY"
_MODELS_NAMED = 8


class RemoteModel(OutsideModel):
    """One of the models that a server has."""

    def __init__(self, client: ChatClient, model_id: str, engine: str) -> None:
        self.engine = engine
        self._client = client
        self._model_id = model_id

    def respond(
        self,
        questions: Sequence[Question],
        prompting: Prompting,
        max_new_tokens: int,
        on_progress: Callable[[int], None],
    ) -> list[Response]:
        """Returns the responses. A question that the server refuses gets an empty reply, and an error."""
        asked = [(question, sample) for question in questions for sample in range(prompting.sampling.samples)]
        calls = [partial(self._response, question, sample, prompting, max_new_tokens) for question, sample in asked]
        responses = []
        for (question, sample), result in zip(asked, self._client.together(calls, on_progress), strict=True):
            if isinstance(result, RequestRefused):
                result = Response(answer_from(question, sample, ParsedReply(), is_cut=False, error=str(result)))
            responses.append(result)
        return responses

    def _response(self, question: Question, sample: int, prompting: Prompting, max_new_tokens: int) -> Response:
        body = self._body(question, sample, prompting)
        try:
            choice = self._complete(body | {"max_tokens": max_new_tokens})
        except RequestRefused:  # a server may refuse a limit that the rest of its context has no room for
            choice = self._complete(body)
        reply = _parsed(choice["message"]) if "message" in choice else ParsedReply.plain(choice.get("text") or "")
        return Response(answer_from(question, sample, reply, is_cut=choice.get("finish_reason") == "length"))

    def _complete(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the first choice of a chat completion or, for a body with a plain prompt, of a completion."""
        response = self._client.post("/completions", body) if "prompt" in body else self._client.chat(body)
        if not response.get("choices"):
            raise ServerFailed(f"{self._client.url} answered without a completion, so that isn't OpenAI's API.")
        return dict(response["choices"][0])

    def _body(self, question: Question, sample: int, prompting: Prompting) -> dict[str, Any]:
        """Returns a request without its limit. It has fields outside OpenAI's own only where they are needed."""
        sampling = prompting.sampling
        body: dict[str, Any] = {"model": self._model_id, "temperature": sampling.effective_temperature}
        if sampling.effective_temperature:
            body["top_p"] = sampling.top_p
            body["seed"] = seed_of(prompting.seed, question.number, sample) % 2**31
        if sampling.top_k:
            body["top_k"] = sampling.top_k
        if sampling.stop:
            body["stop"] = list(sampling.stop)
        if sampling.json_schema:
            row = question.original.columns if question.original else {}
            schema = sampling.fixed_json_schema or read_constraint(row, sampling).json_schema
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema or {}}}

        text = prompting.text_of(question)
        if text is not None:
            return body | {"prompt": text}
        body["messages"] = in_openai_form(prompting.messages_of(question), question)
        if body["messages"][-1]["role"] == "assistant":
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        if question.tools:
            body["tools"] = list(question.tools)
        if template_args := prompting.template_args_of(question):
            body["chat_template_kwargs"] = template_args
        return body


@contextmanager
def connect(address: str) -> Iterator[RemoteModel]:
    """Yields the model at a URL, which may end in `#MODEL`. It refuses a server that doesn't answer, or lacks that."""
    url, wanted = urldefrag(address)
    with closing(ChatClient(url, key_for(url, _KEY_VARIABLE), _KEY_VARIABLE)) as client:
        try:
            model_ids = client.models()
        except (ServerFailed, RequestRefused) as failure:
            raise Refused(str(failure)) from None
        yield RemoteModel(client, _choose_model(client.url, unquote(wanted), model_ids), client.url)


def _choose_model(url: str, wanted: str, model_ids: list[str]) -> str:
    if wanted in model_ids:
        return wanted
    if not wanted and len(model_ids) == 1:
        return model_ids[0]
    listing = ", ".join(model_ids[:_MODELS_NAMED]) or "none"
    if wanted:
        raise Refused(f"{url} has no model {wanted}{did_you_mean(wanted, model_ids)}. It has: {listing}.")
    raise Refused(f"{url} has {len(model_ids):,} models: {listing}. Name one, as in {url}#MODEL")


def _parsed(message: Mapping[str, Any]) -> ParsedReply:
    """Returns the reply in a response's message. Arguments that aren't JSON stay text, and so match nothing."""
    calls = []
    for call in message.get("tool_calls") or ():
        arguments = call["function"].get("arguments") or "{}"
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            arguments = str(arguments)
        calls.append({"name": call["function"].get("name"), "arguments": arguments})
    content = str(message.get("content") or "")
    text = content + "".join(json.dumps(call, ensure_ascii=False) for call in calls)
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    return ParsedReply(text, content, str(reasoning), tuple(calls))
