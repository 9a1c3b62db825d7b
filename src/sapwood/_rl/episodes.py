"""The kinds of episode that a prompt can give, and the plainest of them: a single reply."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

from sapwood._evaluation.questions import Answer, Question
from sapwood._hashing import seed_of
from sapwood._inference.generator import Generator
from sapwood._inference.replies import Reply, ReplyReader, Request, SamplingParams
from sapwood._rl.episode_loop import Episode, EpisodeLoop, Generate
from sapwood._rl.trajectory import Trajectory, Turn, trajectory_of
from sapwood._rl.user_calls import EpisodeFailed

_ATTEMPTS = 2
MAX_REWARD = 1e30  # gradients are in fp32


@dataclass(frozen=True)
class Policy:
    """The model that plays a step's episodes, on a loop."""

    loop: EpisodeLoop
    generator: Generator
    step: int  # which decides the samples; evaluations have 0

    def replies(self, request: Request, params: SamplingParams | None = None) -> Episode[list[Reply]]:
        """Returns the replies to a request, under the generator's own parameters unless others are given."""
        request = request._replace(choices=request.choices or self.generator.choices)
        return (yield Generate(self.generator.engine, request, params or self.generator.params))

    def row_for(self, question: Question, *place: object) -> int:
        """Returns a request's `row`, which seeds its samples. `place` tells apart the turns of a prompt's episodes."""
        return seed_of(self.step, question.number, *place) if place else (self.step << 32) | question.number


@dataclass(frozen=True)
class Limits:
    """How long an episode may get."""

    max_new_tokens: int
    max_length: int  # with the prompt

    def room_after(self, prompt: Sized) -> int:
        """Returns how many tokens may follow a prompt."""
        return min(self.max_new_tokens, self.max_length - len(prompt))


class Episodes(ABC):
    """A way to turn a prompt into trajectories."""

    has_turns = False  # whether an episode can be more than one reply

    @abstractmethod
    def for_prompt(self, question: Question, policy: Policy) -> list[Episode[list[Trajectory]]]:
        """Returns the episodes that together give a prompt's `policy.generator.params.samples` trajectories."""

    def try_on(self, questions: Sequence[Question]) -> None:  # noqa: B027
        """Tries as much of the user's code as needs no model, and raises `Refused` if it can't work."""


@dataclass(frozen=True)
class SingleReplies(Episodes):
    """Each episode is one reply. A prompt's replies are one request, so that they can draft from each other."""

    reader: ReplyReader
    limits: Limits

    def for_prompt(self, question: Question, policy: Policy) -> list[Episode[list[Trajectory]]]:
        return [self._group(question, policy)]

    def _group(self, question: Question, policy: Policy) -> Episode[list[Trajectory]]:
        request = question.request(self.limits.room_after(question.context), policy.row_for(question))
        replies = yield from policy.replies(request)
        return [
            trajectory_of([Turn(request.prompt, reply)], Answer.of(question, reply, self.reader)) for reply in replies
        ]


class UsersEpisodes(Episodes):
    """Episodes that run the user's code, each on its own. One that fails is tried again, with the same seeds."""

    has_turns = True

    def for_prompt(self, question: Question, policy: Policy) -> list[Episode[list[Trajectory]]]:
        return [self._attempts(question, sample, policy) for sample in range(policy.generator.params.samples)]

    @abstractmethod
    def play(self, question: Question, sample: int, policy: Policy) -> Episode[Trajectory]:
        """Makes one attempt at an episode. Raises `EpisodeFailed`."""

    def _attempts(self, question: Question, sample: int, policy: Policy) -> Episode[list[Trajectory]]:
        for failures in range(_ATTEMPTS):
            try:
                trajectory = yield from self.play(question, sample, policy)
                return [replace(trajectory, failures=failures)]
            except EpisodeFailed as failure:
                cause = str(failure)
        return [Trajectory(question.number, sample, failures=_ATTEMPTS, error=cause)]


def as_reward(title: str, value: Any) -> float | None:
    """Returns what the function `title` gave as an episode's reward. Raises `EpisodeFailed` if it isn't one."""
    if value is None:
        return None
    try:
        reward = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        reward = math.nan
    if not abs(reward) <= MAX_REWARD:  # written so that NaN is caught too
        raise EpisodeFailed(f"{title} gave {repr(value)[:60]}, and a reward is a finite number, or None to skip it")
    return reward
