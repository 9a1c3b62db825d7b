"""Answers one agent's requests in one episode, and records the exact tokens of each."""

import json
import time
from collections import Counter
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from sapwood._console import warn_once
from sapwood._data.chat.reply_parser import ParsedReply
from sapwood._data.read.fields import Account
from sapwood._data.read.messages import read_messages
from sapwood._data.records import Message
from sapwood._evaluation.questions import Answer, Question
from sapwood._hashing import digest
from sapwood._inference.replies import Reply, Request
from sapwood._rl.episode_loop import Episode
from sapwood._rl.episodes import Policy
from sapwood._rl.trajectory import Trajectory, Turn, trajectory_of
from sapwood._server.bodies import ChatBody
from sapwood._server.engine_loop import Progress
from sapwood._server.errors import ApiError
from sapwood._server.prompts import Work, chat_work
from sapwood._server.responses import ResponseWriter
from sapwood._server.served import ServedModel

_MAX_TURNS = 1024  # so that an agent's endless loop ends


class AgentSession:
    """The turns of one attempt at an episode. All but `expect` runs on the loop's thread."""

    def __init__(self, question: Question, sample: int, policy: Policy, model: ServedModel) -> None:
        self.turns: list[Turn] = []
        self._question = question
        self._sample = sample
        self._policy = policy
        self._model = model
        self._unanswered: set[Future[Any]] = set()
        self._answered_at = time.monotonic()
        self._is_closed = False
        self._times_asked = Counter[str]()  # by the digest of a prompt
        self._is_cut = False
        # The episode as text: the first request's messages, and all that was said after them.
        self._prompt: list[Message] = []
        self._transcript: list[Message] = []
        self._history: list[Message] = []  # the last request's messages, and the reply to them
        self._last_reply = ParsedReply()

    def expect(self, answered: Future[Any]) -> None:
        """Notes that a request has come, which may wait a while for the loop. Any thread may call it."""
        self._unanswered.add(answered)

    def idle_since(self, now: float) -> float:
        """Returns when the agent last had a reply, or `now` while it waits for one."""
        return now if self._unanswered else self._answered_at

    def close(self) -> None:
        """Ends the session. A request that is still under way fails, and isn't recorded."""
        self._is_closed = True
        for answered in list(self._unanswered):
            with suppress(InvalidStateError):
                answered.set_exception(_over())

    def answer(self, body: ChatBody, answered: Future[list[dict[str, Any]]]) -> Episode[None]:
        """Samples for a request, and gives `answered` the response, or a stream's chunks, or an `ApiError`."""
        with suppress(InvalidStateError):  # `close` has answered it
            try:
                answered.set_result((yield from self._response(body)))
            except ApiError as error:
                answered.set_exception(error)
        self._answered_at = time.monotonic()
        self._unanswered.discard(answered)

    def _response(self, body: ChatBody) -> Episode[list[dict[str, Any]]]:
        if self._is_closed:
            raise _over()
        if len(self.turns) + body.n > _MAX_TURNS:
            raise ApiError(400, f"The episode is over the limit of {_MAX_TURNS:,} replies.")
        work = self._work_for(body)
        (request,) = work.requests
        replies = yield from self._policy.replies(request, work.params)
        if self._is_closed:
            raise _over()
        if error := next((reply.error for reply in replies if reply.error), None):
            raise ApiError(500, f"The reply couldn't be finished: {error}.")

        # A template may write a call's id into later prompts, so it mustn't be random.
        call_ids = (f"call_{digest(request.row, number)[:24]}" for number in range(2**31))
        writer = ResponseWriter(body, self._model, work, lambda: next(call_ids))
        progress: list[Progress | None] = [Progress(reply, len(reply.tokens), True) for reply in replies]
        objects = writer.chunks(progress) if body.stream else [writer.whole(progress)]
        self._record(body, work, replies)
        return objects

    def _work_for(self, body: ChatBody) -> Work:
        """Returns a request's prompt, with the run's own sampling, since training needs that very distribution."""
        params = self._policy.generator.params
        asked = {"temperature": body.temperature, "top_p": body.top_p, "top_k": body.top_k, "seed": body.seed}
        for name, value in asked.items():
            if value is not None and value != getattr(params.distribution, name, None):
                warn_once(
                    f"the agent's requests set {name}, which is passed over: the run's settings decide the samples."
                )

        limit = body.max_completion_tokens or body.max_tokens or self._model.max_new_tokens
        work = chat_work(body.model_copy(update={"max_tokens": None, "max_completion_tokens": None}), self._model)
        (request,) = work.requests
        if request.images:
            raise ApiError(400, "An agent's requests can't have images.", "messages")
        prompt = self._with_sampled_tokens(request.prompt)
        # Seeds go by the prompt, and not by the order of requests, which for parallel ones is a matter of timing.
        prompt_digest = digest(prompt)
        self._times_asked[prompt_digest] += 1
        row = self._policy.row_for(self._question, self._sample, prompt_digest, self._times_asked[prompt_digest])
        max_new_tokens = min(limit, self._model.max_new_tokens, self._model.context - len(prompt))
        request = request._replace(prompt=prompt, max_new_tokens=max_new_tokens, row=row)
        changes = {"samples": body.n, "stop_criteria": work.params.stop_criteria}
        return Work([request], replace(params, top_log_probs=work.params.top_log_probs, **changes))  # type: ignore[arg-type]

    def _with_sampled_tokens(self, prompt: list[int]) -> list[int]:
        """Returns a prompt in which the turns that it repeats word for word have the tokens that were sampled.

        A model may spell a text with other tokens than the tokenizer does, and it has to go on from its own.
        """
        stop_tokens = self._model.reader.stop_criteria.tokens
        decode = self._model.template.tokenizer.decode
        histories = [turn.context + turn.reply.tokens for turn in self.turns]
        for history in sorted(histories, key=lambda history: (-len(history), history)):
            last_token = history[-1]
            ends = [index + 1 for index, token in enumerate(prompt) if token == last_token]
            turns_ended = history.count(last_token)
            if last_token in stop_tokens and len(ends) >= turns_ended:
                end = ends[turns_ended - 1]
                if prompt[:end] == history or decode(prompt[:end]) == decode(history):
                    return history + prompt[end:]
        return prompt

    def _record(self, body: ChatBody, work: Work, replies: list[Reply]) -> None:
        (request,) = work.requests
        self.turns += [Turn(request.prompt, reply) for reply in replies]
        has_own_limit = request.max_new_tokens == (body.max_completion_tokens or body.max_tokens)
        self._is_cut |= not has_own_limit and any(reply.is_cut for reply in replies)

        messages = read_messages(body.messages, Account())
        if self._prompt:
            repeated = len(commonprefix([list(map(_gist, messages)), list(map(_gist, self._history))]))  # noqa: RUF071
            self._transcript += messages[repeated:]
        else:
            self._prompt = messages
        for reply in replies:
            self._last_reply = self._parsed(request, work, reply)
            self._transcript.append(self._last_reply.message())
        self._history = [*messages, self._last_reply.message()]

    def _parsed(self, request: Request, work: Work, reply: Reply) -> ParsedReply:
        parsed = replace(self._model.reader, stop_criteria=work.params.stop_criteria).last_turn(request, reply)
        return parsed if request.tools else replace(parsed, content=parsed.text, calls=())

    def trajectory(self) -> Trajectory:
        """Returns the episode so far, without its reward."""
        completion = self._last_reply.text
        answer = Answer(self._question, self._sample, self._last_reply, [], completion, self._transcript, self._is_cut)
        return replace(trajectory_of(self.turns, answer), prompt=self._prompt)


def _gist(message: Message) -> str:
    """Returns what a message says, without the ids and the white space that a client may change."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return json.dumps([message["role"], message["content"].strip(), calls], sort_keys=True, default=str)


def _over() -> ApiError:
    return ApiError(401, "The episode is over.")
