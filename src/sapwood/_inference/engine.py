"""The interface of an inference engine, which takes requests as they come and works on them a step at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import torch

from sapwood._inference.replies import Reply, Request, SamplingParams, Watch
from sapwood._inference.sequences import ScoredSequence
from sapwood._models.causal_lm import CausalLM
from sapwood._plan.plan import SamplingPlan


class Engine(ABC):
    """Generates replies from one base model and its adapters, on one device.

    A reply depends on the weights, its request and its sampling parameters, never on what it is batched with. One
    thread calls the methods, except that any thread may call `abort`.
    """

    def __init__(self, model: CausalLM, plan: SamplingPlan) -> None:
        self.model = model
        self.plan = plan
        self._models: dict[str | None, CausalLM] = {None: model}  # by `Request.adapter`
        self._has_aborts = False

    def add_adapter(self, name: str, model: CausalLM) -> None:
        """Makes a model available to requests under a name. It is the base with an adapter, and shares its weights."""
        self.remove_adapter(name)
        self._models[name] = model

    def remove_adapter(self, name: str) -> None:
        """Takes no more requests for an adapter. Those that have been added still get their replies from it."""
        self._models.pop(name, None)

    def add(self, request: Request, params: SamplingParams, watch: Watch = lambda _: None) -> list[Reply]:
        """Queues a request, and returns its `params.samples` replies, which `step` fills in.

        `watch` is called with a reply when it has grown, and once when it is done. A request with no prompt, or with no
        room for a token, is done at once, with empty replies that are marked as cut.
        """
        model = self._models[request.adapter]
        if positions := model.config.learned_positions:  # that table has no row beyond its end
            request = request._replace(max_new_tokens=min(request.max_new_tokens, positions - len(request.prompt)))
        replies = [Reply(sample=sample) for sample in range(params.samples)]
        if request.prompt and request.max_new_tokens > 0:
            self._queue(model, request, params, replies, watch)
            return replies
        for reply in replies:
            reply.is_done = reply.is_cut = True
            watch(reply)
        return replies

    def add_scored(
        self, prompt: list[int], following: list[int], candidates: list[list[int]], on_done: Callable[[], None]
    ) -> ScoredSequence:
        """Queues a prompt and the tokens that follow it, to be scored by the base model and not sampled from.

        `candidates` has the next tokens that are asked about, for each of the sequence's last positions. Returns the
        sequence, whose `log_probs` and `likeliest` are filled in by the time that `step` calls `on_done`.
        """
        sequence = ScoredSequence(
            model=self._models[None],
            request=Request(prompt, max_new_tokens=0),
            reply=Reply(),
            tokens=prompt + following,
            candidates=candidates,
            on_scored=lambda _: on_done(),
            likeliest=[],
        )
        self._queue_scored(sequence)
        return sequence

    def abort(self, replies: Iterable[Reply]) -> None:
        """Gives up some replies. The next step frees their rows, and they may never be marked as done."""
        for reply in replies:
            reply.is_aborted = True
        self._has_aborts = True

    @torch.no_grad()
    def step(self) -> None:
        """Does one round of work on the requests. If it raises, the engine has dropped them all and is empty."""
        try:
            if self._has_aborts:
                self._has_aborts = False
                self._drop_aborted()
            if self.has_work:
                self._step()
        except BaseException:
            self.reset()
            raise

    def raise_any_failure(self) -> None:  # noqa: B027
        """Raises if the replies that are waited for will never come, as from a server that is gone."""

    @property
    @abstractmethod
    def has_work(self) -> bool:
        """Whether any reply is still to be finished."""

    @abstractmethod
    def reset(self) -> None:
        """Drops all requests and all that is cached, and frees the cache. It must be called when the weights change."""

    def clear(self) -> None:
        """Does what `reset` does for weights that haven't changed, and so keeps what was derived from them."""
        self.reset()

    @abstractmethod
    def _queue(
        self, model: CausalLM, request: Request, params: SamplingParams, replies: list[Reply], watch: Watch
    ) -> None:
        """Queues the work for a request that has room for a reply."""

    @abstractmethod
    def _queue_scored(self, sequence: ScoredSequence) -> None:
        """Queues a sequence that is only scored."""

    @abstractmethod
    def _drop_aborted(self) -> None:
        """Removes the work for the replies that were aborted."""

    @abstractmethod
    def _step(self) -> None:
        """Does one round of work, of which there is some."""
