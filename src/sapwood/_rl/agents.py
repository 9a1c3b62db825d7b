"""Episodes that the user's own async function drives, through OpenAI's client and an endpoint on loopback."""

import copy
import inspect
import time
from dataclasses import replace
from typing import Any

import openai

from sapwood._config.methods import Grpo
from sapwood._config.scorers import title_of
from sapwood._errors import Refused
from sapwood._evaluation.questions import Question
from sapwood._rl.agent_endpoint import AgentEndpoint
from sapwood._rl.agent_session import AgentSession
from sapwood._rl.episode_loop import Episode, EpisodeLoop, Wait
from sapwood._rl.episodes import Policy, UsersEpisodes, as_reward
from sapwood._rl.trajectory import Trajectory
from sapwood._rl.user_calls import EpisodeFailed
from sapwood._server.served import ServedModel
from sapwood._user_code import described, load_function, start_awaiting, timeout_error


class AgentEpisodes(UsersEpisodes):
    """An episode is one call of `async def run(client, row)`. Every reply that its client gets is trained on."""

    def __init__(self, settings: Grpo, model: ServedModel) -> None:
        """Loads the function, and raises `Refused` if it isn't an agent."""
        assert settings.agent
        self._function = load_function(settings.agent)
        self._title = title_of(settings.agent)
        self._seconds = settings.timeout_seconds
        self._model = model
        self._endpoints: dict[EpisodeLoop, AgentEndpoint] = {}
        form = "async def run(client, row), which returns the reward"
        if not any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__))):
            raise Refused(f"The agent {settings.agent} isn't async. Write it as {form}.")
        try:
            inspect.signature(self._function).bind(None, None)
        except TypeError:
            raise Refused(f"The agent {settings.agent} doesn't take a client and a row. Write it as {form}.") from None

    def play(self, question: Question, sample: int, policy: Policy) -> Episode[Trajectory]:
        assert question.original
        session = AgentSession(question, sample, policy, self._model)
        endpoint = self._endpoint_on(policy.loop)
        with endpoint.key_for(session) as key:
            future = start_awaiting(self._run(endpoint.url, key, copy.deepcopy(question.original.columns)))
            try:
                # The time that it waits for the model isn't held against it.
                is_done = yield Wait(future, lambda: session.idle_since(time.monotonic()) + self._seconds, False)
            finally:
                future.cancel()
                session.close()

        outcome = future.result() if is_done else None
        if outcome is None or outcome.error is not None:
            error = outcome.error if outcome and outcome.error else timeout_error(self._seconds)
            raise EpisodeFailed(f"The agent {self._title} failed: {described(error)}")
        if not session.turns:
            raise EpisodeFailed(f"The agent {self._title} got no reply from the client that it was given")
        return replace(
            session.trajectory(), rewards={self._title: as_reward(f"The agent {self._title}", outcome.value)}
        )

    async def _run(self, url: str, key: str, row: dict[str, Any]) -> Any:
        # The endpoint is plain HTTP on loopback. It needs no proxy, and no certificates, which are slow to load.
        http_client = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        async with openai.AsyncOpenAI(
            base_url=url, api_key=key, timeout=None, max_retries=0, http_client=http_client
        ) as client:
            return await self._function(client, row)

    def _endpoint_on(self, loop: EpisodeLoop) -> AgentEndpoint:
        """Returns the loop's endpoint, which is opened on first use and lasts as long as the loop."""
        if loop not in self._endpoints:
            self._endpoints[loop] = loop.cleanup.enter_context(AgentEndpoint.opened(loop, self._model))
            loop.cleanup.callback(self._endpoints.pop, loop)
        return self._endpoints[loop]
