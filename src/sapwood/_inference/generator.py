"""Opens the engine that suits a model, and gets the replies to a closed list of requests from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood._inference.engine import Engine
from sapwood._inference.padded import PaddedEngine
from sapwood._inference.paged_engine import PagedEngine
from sapwood._inference.replies import Choices, Reply, Request, SamplingParams, Watch
from sapwood._models.causal_lm import CausalLM, Feature
from sapwood._plan.plan import SamplingPlan


def open_engine(model: CausalLM, plan: SamplingPlan) -> Engine:
    """Returns an engine for a model that is whole on one device."""
    if model.supports(Feature.DECODING):
        return PagedEngine(model, plan)
    return PaddedEngine(model, plan)


@dataclass(frozen=True)
class Generator:
    """An engine that is asked with one set of sampling parameters."""

    engine: Engine
    params: SamplingParams
    context: int  # the number of positions that the model was made for
    choices: Choices | None = None  # for the requests that have none of their own

    def replies(self, requests: Sequence[Request], watch: Watch = lambda _: None) -> list[Reply]:
        """Returns `params.samples` replies to each request, ordered by request and then by sample.

        `watch` is called with a reply when it has grown, and once when it is done.
        """
        replies_by_request: dict[int, list[Reply]] = {}
        # Prompts with a common prefix are made neighbours, so that it is still cached when the next one needs it.
        for index in sorted(range(len(requests)), key=lambda index: requests[index].prompt):
            replies_by_request[index] = self.engine.add(self._completed(requests[index]), self.params, watch)
            for reply in replies_by_request[index]:
                reply.request = index
        while self.engine.has_work:
            self.engine.step()
        return [reply for index in range(len(requests)) for reply in replies_by_request[index]]

    def _completed(self, request: Request) -> Request:
        """Returns a request with the default choices, and within the context if the model can't go beyond that."""
        max_new_tokens = request.max_new_tokens
        if not self.engine.model.supports(Feature.DECODING):
            max_new_tokens = min(max_new_tokens, self.context - len(request.prompt))
        return request._replace(max_new_tokens=max_new_tokens, choices=request.choices or self.choices)
