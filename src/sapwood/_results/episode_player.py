"""Plays a run's episodes on rows that are given one by one, for `predict` and `chat`."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from sapwood._console import warn_once
from sapwood._data.prompts import Prompt
from sapwood._data.records import Message
from sapwood._errors import Refused, UsersCodeFailed, first_line
from sapwood._evaluation.questions import Answer, Question
from sapwood._hashing import digest
from sapwood._inference.generator import Generator
from sapwood._rl.episode_loop import EpisodeLoop
from sapwood._rl.rollouts import finished, playing
from sapwood._rl.trajectory import Trajectory
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.reward_models import reward_models
from sapwood._setup.rollouts import RolloutSetup
from sapwood._user_code import load_function


class EpisodePlayer:
    """Plays the episodes that `eval` would. One that fails is returned with its error, however many do."""

    def __init__(self, files: ModelFiles, generation: GenerationSetup) -> None:
        """Loads the user's environment, agent, tools and rewards, but no weights."""
        self._config = files.config
        self._setup = RolloutSetup(files, generation, reward_models(files), (), steps=0)
        self._rollouts = self._setup.rollouts

    @property
    def fingerprint(self) -> str:
        """A digest of the settings that decide an episode and its reward, and of the files that hold its code."""
        grpo = self._config.grpo
        assert grpo
        sources = []
        for name in filter(None, (grpo.environment, grpo.agent, *grpo.tools, *grpo.code)):
            with suppress(TypeError, OSError):  # it has no file, as in a notebook
                sources.append(Path(inspect.getfile(load_function(name))).read_bytes())
        settings = grpo.model_dump(mode="json", include={"environment", "agent", "tools", "rewards", "max_turns"})
        return digest(settings, self._setup.limits, sources)

    def question(self, number: int, prompt: Prompt) -> Question:
        """Returns a row as a question. `number` seeds its samples. Raises `Refused` if it can't be asked."""
        assert prompt.original
        (tokens,) = prompt.sequences
        if self._setup.limits.room_after(tokens) < 1:
            raise Refused(f"the prompt has {len(tokens):,} tokens, which leaves no room in data.max_length")
        question = Question(number, prompt.file, prompt.line, np.array(tokens), "", 0, images=prompt.images)
        return self._rollouts.with_row(question, prompt.original).constrained(self._rollouts.constraints)

    def try_on(self, questions: Sequence[Question]) -> None:
        """Raises `Refused` if the environment can start on none of the first questions."""
        if questions:
            self._rollouts.episodes.try_on(questions)

    def play(
        self, questions: Sequence[Question], generator: Generator, on_progress: Callable[[float], None] = lambda _: None
    ) -> list[Trajectory]:
        """Returns the rewarded trajectories, by question and then by sample. `on_progress` gets the questions done."""
        generator = replace(generator, params=replace(generator.params, gives_probabilities=False))
        trajectories: list[Trajectory] = []
        with closing(EpisodeLoop()) as loop, playing(loop, generator, step=0) as policy:
            episodes = chain.from_iterable(self._rollouts.episodes.for_prompt(row, policy) for row in questions)
            for running in list(map(loop.start, episodes)):
                trajectories += finished([running], loop)
                on_progress(len(trajectories) / generator.params.samples)
        totals = iter(self._total_rewards(questions, trajectories))
        return [
            replace(trajectory, reward=next(totals, None)) if trajectory.error is None else trajectory
            for trajectory in trajectories
        ]

    def _total_rewards(self, questions: Sequence[Question], trajectories: Sequence[Trajectory]) -> list[float | None]:
        """Returns the reward of each episode that didn't fail, or none if these rows lack what the rewards read."""
        rewards = self._rollouts.rewards
        kept = [trajectory for trajectory in trajectories if trajectory.error is None]
        if not rewards or not kept:
            return []
        by_number = {question.number: question for question in questions}
        answers = [trajectory.answer(by_number[trajectory.group]) for trajectory in kept]
        try:
            rewards.try_on(questions, self._rollouts.answer_with)
            totals, _ = rewards.of(answers, 0, [trajectory.rewards for trajectory in kept])
        except (Refused, UsersCodeFailed) as failure:
            warn_once(f"the episodes have no reward. {first_line(failure)}")
            return []
        return [None if np.isnan(total) else total for total in totals.tolist()]


def whole_chat(answer: Answer) -> list[Message]:
    """Returns all of an episode's messages, from its prompt to its last reply."""
    assert answer.question.original
    return [*answer.question.original.messages, *answer.messages]


def episode_columns(trajectory: Trajectory, answer: Answer) -> dict[str, Any]:
    """Returns what a line of predictions says of an episode, besides its last reply."""
    if trajectory.error is not None:
        return {"reward": None, "error": trajectory.error}
    columns: dict[str, Any] = {"messages": whole_chat(answer), "reward": trajectory.reward}
    if trajectory.rewards:
        columns["rewards"] = dict(trajectory.rewards)
    return columns
