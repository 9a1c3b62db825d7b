"""Writes replies as OpenAI's chat completions and completions, whole or as a stream of chunks.

Token ids are where vLLM has them: a reply's in its choice, and the prompt's there too for a completion, but at the top
for a chat completion.
"""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sapwood._data.chat.reply_parser import Call
from sapwood._inference.replies import Reply, Request, finish_reason
from sapwood._inference.streaming import GrowingText, TextStream, TurnStream
from sapwood._server.bodies import ChatBody, CompletionBody, GenerationBody
from sapwood._server.engine_loop import Progress
from sapwood._server.errors import ApiError
from sapwood._server.prompts import Work, must_call_a_tool
from sapwood._server.served import ServedModel

Json = dict[str, Any]
_MIN_LOG_PROB = -9999.0  # which stands for minus infinity, since JSON has none


class _ChoiceWriter(ABC):
    """Writes one reply as a choice. Each call writes what the reply has gained since the last."""

    def __init__(self, body: GenerationBody, model: ServedModel, work: Work, index: int) -> None:
        self.is_done = False
        self._body = body
        self._model = model
        self._reader = replace(model.reader, stop_criteria=work.params.stop_criteria)
        self._request = work.requests[index // work.params.samples]
        self._index = index
        self._length = 0  # of the reply, at the last call

    def write(self, progress: Progress | None) -> Json | None:
        """Returns the choice, or None if there is nothing new to say."""
        if progress is None or self.is_done or (progress.length == self._length and not progress.is_done):
            return None
        reply = progress.reply
        positions = range(self._length, progress.length)
        self._length = progress.length
        self.is_done = progress.is_done

        tokens = reply.tokens[positions.start : positions.stop]
        choice: Json = {"index": self._index, "logprobs": self._log_probs(reply, positions), "finish_reason": None}
        if self.is_done:
            choice["finish_reason"] = finish_reason(reply.is_cut)
        if self._body.return_token_ids:
            choice["token_ids"] = tokens
        has_text = self._add_text(choice, reply, tokens, is_first=not positions.start)
        if has_text or self.is_done or choice["logprobs"] or self._body.return_token_ids:
            return choice
        return None

    @abstractmethod
    def _add_text(self, choice: Json, reply: Reply, tokens: list[int], is_first: bool) -> bool:
        """Adds to a choice what the reply's new `tokens` settle, and returns whether they settle anything."""

    @abstractmethod
    def _log_probs(self, reply: Reply, positions: range) -> Json | None:
        """Returns the `logprobs` of the tokens at these positions, or None if they aren't wanted."""

    def _spelling(self, token: int) -> str:
        return self._model.token_bytes(token).decode(errors="backslashreplace")


class _ChatChoiceWriter(_ChoiceWriter):
    _body: ChatBody

    def __init__(
        self, body: ChatBody, model: ServedModel, work: Work, index: int, new_call_id: Callable[[], str]
    ) -> None:
        super().__init__(body, model, work, index)
        self._new_call_id = new_call_id
        self._turn = TurnStream(self._reader, self._request) if body.stream else None
        self._reasoning = GrowingText()
        self._content = GrowingText()

    def _add_text(self, choice: Json, reply: Reply, tokens: list[int], is_first: bool) -> bool:
        calls: tuple[Call, ...] = ()
        if self._turn and not self.is_done:
            self._turn.add(tokens)
            reasoning = self._turn.reasoning
            content = self._turn.answer
        else:
            parsed = self._reader.last_turn(self._request, reply)
            reasoning = parsed.reasoning
            content = parsed.content if self._request.tools else parsed.text
            calls = self._calls_to_send(parsed.calls, reply)

        message: Json = {}
        if is_first:
            message["role"] = "assistant"
            message["content"] = None if calls else ""
        if new_content := self._content.new_part(content.strip(), self.is_done):
            message["content"] = new_content
        if new_reasoning := self._reasoning.new_part(reasoning.strip()):
            message |= {"reasoning_content": new_reasoning, "reasoning": new_reasoning}
        if calls:
            message["tool_calls"] = [self._as_tool_call(call, index) for index, call in enumerate(calls)]
            if not reply.is_cut:
                choice["finish_reason"] = "tool_calls"
        choice["delta" if self._body.stream else "message"] = message
        return bool(message)

    def _calls_to_send(self, calls: tuple[Call, ...], reply: Reply) -> tuple[Call, ...]:
        if not self._request.tools:
            return ()
        if must_call_a_tool(self._body) and not calls and not reply.is_cut:
            raise ApiError(500, "The model was made to begin a tool call, and wrote one that can't be read.")
        is_named = isinstance(self._body.tool_choice, dict)
        return calls if self._body.parallel_tool_calls and not is_named else calls[:1]

    def _as_tool_call(self, call: Call, index: int) -> Json:
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        tool_call: Json = {"id": self._new_call_id(), "type": "function", "function": function}
        if self._body.stream:
            tool_call["index"] = index
        return tool_call

    def _log_probs(self, reply: Reply, positions: range) -> Json | None:
        if not self._body.logprobs:
            return None
        content = []
        for position in positions:
            top = [self._entry(*candidate) for candidate in _likeliest(reply, position).items()]
            content.append(self._entry(reply.tokens[position], reply.log_probs[position]) | {"top_logprobs": top})
        return {"content": content}

    def _entry(self, token: int, log_prob: float) -> Json:
        token_bytes = list(self._model.token_bytes(token))
        return {"token": self._spelling(token), "logprob": _finite(log_prob), "bytes": token_bytes}


class _CompletionChoiceWriter(_ChoiceWriter):
    _body: CompletionBody

    def __init__(self, body: CompletionBody, model: ServedModel, work: Work, index: int) -> None:
        super().__init__(body, model, work, index)
        self._text_stream = TextStream(self._reader.stop_criteria, self._request.prompt)
        self._text_offset = 0

    def _add_text(self, choice: Json, reply: Reply, tokens: list[int], is_first: bool) -> bool:
        choice["text"] = reply.choice or self._text_stream.add(tokens, self.is_done)
        if is_first and self._body.return_token_ids:
            choice["prompt_token_ids"] = self._request.prompt
        return bool(choice["text"])

    def _log_probs(self, reply: Reply, positions: range) -> Json | None:
        if self._body.logprobs is None:
            return None
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for position in positions:
            token = reply.tokens[position]
            log_prob = reply.log_probs[position]
            candidates = _likeliest(reply, position) | {token: log_prob}
            columns["tokens"].append(self._spelling(token))
            columns["token_logprobs"].append(_finite(log_prob))
            columns["top_logprobs"].append({self._spelling(key): _finite(value) for key, value in candidates.items()})
            columns["text_offset"].append(self._text_offset)
            self._text_offset += sum(byte & 0xC0 != 0x80 for byte in self._model.token_bytes(token))  # leading bytes
        return columns


def _likeliest(reply: Reply, position: int) -> dict[int, float]:
    return reply.top_log_probs[position] if reply.top_log_probs else {}


def _finite(log_prob: float) -> float:
    return log_prob if log_prob > _MIN_LOG_PROB else _MIN_LOG_PROB


def _random_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class ResponseWriter:
    """Writes the response to one request. Its methods take the progress of each reply, by prompt and then by sample."""

    def __init__(
        self,
        body: ChatBody | CompletionBody,
        model: ServedModel,
        work: Work,
        new_call_id: Callable[[], str] = _random_call_id,
    ) -> None:
        self._body = body
        self._work = work
        self._first_fields: Json = {}  # those that a stream has only in its first chunk
        indices = range(len(work.requests) * work.params.samples)
        self._choices: list[_ChoiceWriter]
        if isinstance(body, ChatBody):
            self._choices = [_ChatChoiceWriter(body, model, work, index, new_call_id) for index in indices]
            id_prefix = "chatcmpl"
            kind = "chat.completion.chunk" if body.stream else "chat.completion"
            if body.return_token_ids:
                self._first_fields["prompt_token_ids"] = _published_ids(work.requests[0], model)
        else:
            self._choices = [_CompletionChoiceWriter(body, model, work, index) for index in indices]
            id_prefix = "cmpl"
            kind = "text_completion"
        response_id = f"{id_prefix}-{secrets.token_hex(16)}"
        self._header = {"id": response_id, "object": kind, "created": int(time.time()), "model": model.id}

    @property
    def is_done(self) -> bool:
        """Whether every reply has been written to its end."""
        return all(choice.is_done for choice in self._choices)

    def whole(self, progress: list[Progress | None]) -> Json:
        """Returns the response for replies that are all done."""
        choices = list(self._new_choices(progress))
        return self._header | {"choices": choices, "usage": self._usage(progress)} | self._first_fields

    def chunks(self, progress: list[Progress | None]) -> list[Json]:
        """Returns a chunk for each reply that has something new, and after the last ones any chunk for the usage."""
        includes_usage = self._body.stream_options.include_usage
        header = self._header | {"usage": None} if includes_usage else self._header
        chunks = [header | {"choices": [choice]} for choice in self._new_choices(progress)]
        if chunks:
            chunks[0] |= self._first_fields
            self._first_fields = {}
        if includes_usage and self.is_done:
            chunks.append(header | {"choices": [], "usage": self._usage(progress)})
        return chunks

    def _new_choices(self, progress: list[Progress | None]) -> Iterator[Json]:
        return filter(None, map(_ChoiceWriter.write, self._choices, progress))

    def _usage(self, progress: list[Progress | None]) -> Json:
        replies = [report.reply for report in progress if report]
        prompt_tokens = sum(len(request.prompt) for request in self._work.requests)
        completion_tokens = sum(len(reply.tokens) for reply in replies)
        # A prompt's later samples find it in the cache because its first has just computed it.
        cached_tokens = sum(reply.cached_tokens for reply in replies if not reply.sample)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


def _published_ids(request: Request, model: ServedModel) -> list[int]:
    """Returns a prompt's ids with the model's placeholder for each of an image's tokens, as transformers has them."""
    images = model.template.images
    return [images.token_id if images and token < 0 else token for token in request.prompt]
