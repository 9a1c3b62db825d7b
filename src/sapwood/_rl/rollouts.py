"""Turns a batch of prompts into a batch of the model's own episodes, with their rewards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from sapwood._console import warn
from sapwood._data.batching.batches import Batch
from sapwood._data.chat.reply_parser import Definitions, ParsedReply
from sapwood._data.examples import Example
from sapwood._data.records import Chat
from sapwood._data.store.originals import Original, Place
from sapwood._errors import UsersCodeFailed
from sapwood._evaluation.questions import Answer, Question
from sapwood._inference.constraints import Constraints
from sapwood._inference.generator import Generator
from sapwood._inference.replies import Reply, ReplyReader
from sapwood._rl.episode_loop import EpisodeLoop, Running
from sapwood._rl.episodes import Episodes, Policy
from sapwood._rl.metrics import episode_metrics, reward_metrics
from sapwood._rl.replay import with_settled_experts
from sapwood._rl.rewards import Rewards
from sapwood._rl.trajectory import Trajectory
from sapwood._runtime.world import World

_MAX_SHARE_FAILED = 0.5  # of the episodes that are sampled together


class Rewarded(NamedTuple):
    """The trajectories for some prompts, by prompt and then by sample, which are the same on every rank."""

    trajectories: list[Trajectory]
    metrics: Mapping[str, float]


class Sampled(NamedTuple):
    """A batch of episodes, without those that failed, in three forms."""

    batch: (
        Batch  # its extras have each example's `groups`, `rewards` and `is_cut`, and each target's `sampled` log-prob
    )
    answers: list[Answer]
    trajectories: Sequence[Trajectory] = ()
    failed: Sequence[Trajectory] = ()


@dataclass(frozen=True)
class Rollouts:
    """Samples episodes for prompts and rewards them. The ranks divide the prompts, and rank 0 calls the rewards."""

    rows: dict[Place, Original]  # every prompt's row of data, if anything reads it
    rewards: Rewards | None
    episodes: Episodes
    reader: ReplyReader
    constraints: Constraints  # which only `sapwood eval` can have any of
    tools: Definitions = None  # the tools that the run calls

    def questions(self, prompts: Sequence[Example], first: int = 0) -> list[Question]:
        """Returns a question for each prompt, numbered from `first`."""
        questions = (self._question(number, prompt) for number, prompt in enumerate(prompts, first))
        return [question.constrained(self.constraints) for question in questions]

    def _question(self, number: int, prompt: Example) -> Question:
        """Returns a prompt as a question, with the answer and the tool calls that its row expects if it has a row."""
        context = prompt.sequences()[0][0]
        question = Question(
            number, prompt.file, prompt.line, context, expected="", expected_length=0, images=prompt.images
        )
        row = self.rows.get((prompt.file, prompt.line, prompt.row_digest))
        return self.with_row(question, row) if row else question

    def with_row(self, question: Question, row: Original) -> Question:
        """Returns a question with its row of data, the run's tools, and what the row expects."""
        chat = row.chat or Chat([])
        if self.tools:
            row = row._replace(chat=replace(chat, tools=list(self.tools)))

        expected = self.reader.parser.parse(row.expected, chat.tools)
        if row.expected_calls:
            calls = row.expected_calls
        elif expected.calls:
            calls = expected.calls
        else:
            calls = self.reader.parser.calls_in_text(expected.text, chat.tools)[0]
        return replace(question, expected=expected.text.strip(), original=row, expected_calls=calls)

    def answer_with(self, question: Question, sample: int, text: str) -> Answer:
        """Returns the answer of a model that wrote this text."""
        reply = Reply(0, sample, self.reader.stop_criteria.tokenizer.encode(text))
        return replace(Answer.of(question, reply, self.reader), reply=ParsedReply.plain(text))

    def sample(
        self, prompts: Batch, sampling: Callable[[], AbstractContextManager[Generator]], world: World, first: int = 0
    ) -> Sampled:
        """Samples and rewards episodes for a batch of prompts, on a loop of their own. Every rank calls it.

        `sampling` opens the context in which the model can generate. A sample's seed depends on the step and on its
        prompt's number, which counts from `first`.
        """
        questions = self.questions(prompts.examples, first)
        with sampling() as generator, closing(EpisodeLoop()) as loop, playing(loop, generator, prompts.step) as policy:
            trajectories = finished(self.start(questions, policy, world), loop)
        rewarded = self.rewarded(trajectories, questions, prompts.step, world)
        examples = dict(enumerate(prompts.examples, first))
        return self.as_batch(prompts, examples, rewarded, generator.params.distribution.temperature)

    def start(self, questions: Sequence[Question], policy: Policy, world: World) -> list[Running]:
        """Starts the episodes of this rank's share of some questions."""
        # Prompts with a common prefix are made neighbours, so that it is still cached when the next one needs it.
        local_questions = sorted(questions[world.rank :: world.size], key=lambda question: question.context.tolist())
        episodes = chain.from_iterable(self.episodes.for_prompt(question, policy) for question in local_questions)
        return list(map(policy.loop.start, episodes))

    def rewarded(self, local: list[Trajectory], questions: Sequence[Question], step: int, world: World) -> Rewarded:
        """Gathers all ranks' trajectories for some questions, and gives each its reward. Every rank calls it."""
        gathered = chain.from_iterable(world.all_gather_object(local))
        trajectories = sorted(gathered, key=lambda trajectory: (trajectory.group, trajectory.sample))
        by_number = {question.number: question for question in questions}
        _report_failures(trajectories, by_number, step)
        metrics = episode_metrics(trajectories, self.episodes.has_turns)
        rewards = self.rewards
        if not rewards:
            return Rewarded(trajectories, metrics)

        kept = [trajectory for trajectory in trajectories if trajectory.error is None]
        answers = [trajectory.answer(by_number[trajectory.group]) for trajectory in kept]
        given = [trajectory.rewards for trajectory in kept]
        totals, means_by_reward = world.run_on_rank0(lambda: rewards.of(answers, step, given))
        remaining_totals = (None if np.isnan(total) else total for total in totals.tolist())
        trajectories = [
            replace(trajectory, reward=next(remaining_totals)) if trajectory.error is None else trajectory
            for trajectory in trajectories
        ]
        return Rewarded(trajectories, reward_metrics(trajectories) | means_by_reward | metrics)

    def as_batch(
        self, prompts: Batch, examples: Mapping[int, Example], rewarded: Rewarded, temperature: float
    ) -> Sampled:
        """Returns trajectories as the batch of a step's `prompts`. `examples` has each group's prompt by its number."""
        kept = [trajectory for trajectory in rewarded.trajectories if trajectory.error is None]
        groups = dict.fromkeys(trajectory.group for trajectory in kept)
        questions = {group: self.questions([examples[group]], group)[0] for group in groups}
        episodes = [trajectory.example(examples[trajectory.group]) for trajectory in kept]
        experts = [sequence.experts for trajectory in kept for sequence in trajectory.sequences]
        batch = replace(
            prompts,
            examples=with_settled_experts(episodes, experts),
            temperature=temperature or 1.0,
            metrics=rewarded.metrics,
        )
        batch = batch.with_extras(
            groups=np.array([trajectory.group for trajectory in kept]),
            rewards=np.array([trajectory.reward for trajectory in kept], float),  # in which None becomes NaN
            is_cut=np.array([trajectory.is_cut for trajectory in kept]),
            sampled=np.array([log_prob for trajectory in kept for log_prob in trajectory.log_probs]),
        )
        failed = [trajectory for trajectory in rewarded.trajectories if trajectory.error is not None]
        return Sampled(batch, [trajectory.answer(questions[trajectory.group]) for trajectory in kept], kept, failed)


@contextmanager
def playing(loop: EpisodeLoop, generator: Generator, step: int) -> Iterator[Policy]:
    """Yields the policy for a step's episodes. The loop steps its engine until the block ends."""
    loop.add_engine(generator.engine)
    try:
        yield Policy(loop, generator, step)
    finally:
        loop.remove_engine(generator.engine)


def finished(episodes: list[Running], loop: EpisodeLoop) -> list[Trajectory]:
    """Runs the loop until some episodes are done, and returns their trajectories."""
    loop.run_until_done(episodes)
    return [trajectory for episode in episodes for trajectory in episode.result]


def _report_failures(trajectories: Sequence[Trajectory], questions: Mapping[int, Question], step: int) -> None:
    """Warns of the episodes that are left out, and raises if they are too many to go on without."""
    failed = [trajectory for trajectory in trajectories if trajectory.error is not None]
    if not failed:
        return
    question = questions[failed[0].group]
    when = f" of step {step:,}" if step else ""
    counted = f"{len(failed):,} of the {len(trajectories):,} episodes{when} failed twice"
    example = f"For {question.file}, line {question.line}: {failed[0].error}"
    if len(failed) > _MAX_SHARE_FAILED * len(trajectories):
        raise UsersCodeFailed(f"{counted}. {example}")
    warn(f"{counted}, and are left out. {example}")
