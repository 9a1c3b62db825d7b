"""The engine whose replies come from an adapter on a server, as token ids with their log-probs."""

import math
import queue
from concurrent.futures import Future
from typing import Any

from sapwood._errors import UsersCodeFailed
from sapwood._hashing import seed_of
from sapwood._inference.chat_client import RequestRefused, ServerFailed
from sapwood._inference.engine import Engine
from sapwood._inference.remote_server import MAX_REQUESTS, RemoteAdapter, RemoteServer
from sapwood._inference.replies import Reply, Request, SamplingParams, Watch
from sapwood._inference.sequences import ScoredSequence
from sapwood._models.causal_lm import CausalLM
from sapwood._plan.plan import SamplingPlan

_MAX_STOP_STRINGS = 4  # OpenAI's limit. Any others cut the reply once it has arrived.
_FIXED_FIELDS = {
    "return_token_ids": True,
    "logprobs": 0,  # which asks for that of the sampled token alone
    # Whatever is left out, vLLM takes from the model's generation_config.json, and `sapwood serve` from its settings.
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "response_format": {"type": "text"},
    "ignore_eos": True,  # so that only `stop_token_ids` end a reply
    "skip_special_tokens": False,  # since a stop string may spell one
}


class RemoteEngine(Engine):
    """Sends each reply's request at once, and hands over in `step` those that have arrived. It never waits.

    So `has_work` is false while the server works. After a failure its replies are never done, and `raise_any_failure`
    says why. That keeps the failure out of the episodes, and out of a training step that has paused for them.
    """

    def __init__(self, model: CausalLM, server: RemoteServer, adapter: RemoteAdapter) -> None:
        """`model` describes the server's, and needs no weights."""
        super().__init__(model, SamplingPlan(MAX_REQUESTS, 0, 0))
        self._server = server
        self._adapter = adapter
        self._pending: dict[Future[Reply], tuple[Reply, Watch]] = {}
        self._arrived = queue.SimpleQueue[Future[Reply]]()
        self._failure: str | None = None

    @property
    def has_work(self) -> bool:
        """Whether any response is ready to be handed over."""
        return not self._arrived.empty()

    def raise_any_failure(self) -> None:
        if self._failure:
            raise UsersCodeFailed(self._failure)

    def reset(self) -> None:
        for future in self._pending:
            future.cancel()
        self._pending.clear()

    def _queue(
        self, model: CausalLM, request: Request, params: SamplingParams, replies: list[Reply], watch: Watch
    ) -> None:
        for reply in replies:
            future = self._server.submit(sample_reply(self._server, self._adapter, request, params, reply.sample))
            self._pending[future] = reply, watch
            future.add_done_callback(self._arrived.put)

    def _queue_scored(self, sequence: ScoredSequence) -> None:
        raise TypeError("A server only samples.")

    def _drop_aborted(self) -> None:
        for future, (reply, _) in list(self._pending.items()):
            if reply.is_aborted:
                future.cancel()
                del self._pending[future]

    def _step(self) -> None:
        for _ in range(self._arrived.qsize()):
            future = self._arrived.get()
            if future not in self._pending:
                continue
            reply, watch = self._pending.pop(future)
            try:
                vars(reply).update(vars(future.result()))
            except RequestRefused as refusal:
                self._fail(f"grpo.server refused a request: {refusal}")
            except ServerFailed as failure:
                self._fail(f"grpo.server failed. {failure}")
            else:
                watch(reply)

    def _fail(self, message: str) -> None:
        self._failure = self._failure or message
        self.reset()


async def sample_reply(
    server: RemoteServer,
    adapter: RemoteAdapter,
    request: Request,
    params: SamplingParams,
    sample: int,
    is_patient: bool = True,
) -> Reply:
    """Returns one sample for a request, which ends exactly where `params.stop_criteria` say.

    A server that stops sooner, by a stop string of its own, is asked to go on.
    """
    reply = Reply(sample=sample)
    if request.grammar or request.choices or request.images or params.top_log_probs:
        reply.error = "grpo.server takes no response_format, top_logprobs or images"
        reply.is_done = True
    while not reply.is_done:
        response = await server.complete(adapter, _body(request, params, reply), is_patient)
        for token, log_prob in _tokens_in(response, server.url):
            params.stop_criteria.extend(reply, token, log_prob, request.max_new_tokens)
            if reply.is_done:
                break
    reply.entropy = -sum(reply.log_probs)  # an estimate, since a server doesn't give the whole distribution
    return reply


def _body(request: Request, params: SamplingParams, reply: Reply) -> dict[str, Any]:
    """Returns the request to /v1/completions for the rest of a reply."""
    return (
        _FIXED_FIELDS
        | {
            "prompt": request.prompt + reply.tokens,
            "max_tokens": request.max_new_tokens - len(reply.tokens),
            "seed": seed_of(params.seed_for(request, reply.sample), len(reply.tokens)),
            "temperature": params.distribution.temperature,
            "top_p": params.distribution.top_p,
            "top_k": params.distribution.top_k,  # zero is no limit
            "stop_token_ids": sorted(params.stop_criteria.tokens),
            "stop": list(params.stop_criteria.strings[:_MAX_STOP_STRINGS]),
        }
    )


def _tokens_in(response: Any, url: str) -> list[tuple[int, float]]:
    """Returns a completion's tokens, each with its log-prob. There is at least one."""
    try:
        (choice,) = response["choices"]
        tokens = list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
        is_sound = all(type(token) is int and token >= 0 and math.isfinite(log_prob) for token, log_prob in tokens)
    except (LookupError, TypeError, ValueError):
        is_sound = False
    if not is_sound or not tokens:
        raise ServerFailed(f"{url} answered without token ids and their log-probs, which return_token_ids asks for.")
    return tokens
