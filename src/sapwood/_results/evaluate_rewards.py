"""Evaluates a run that learnt from rewards, for `sapwood eval`.

Its data has no expected replies to match, so replies are sampled for the prompts and scored by the run's rewards.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from sapwood._console import progress
from sapwood._data.batching.batches import Batch
from sapwood._data.examples import Example
from sapwood._data.store.dataset import TokenDataset
from sapwood._errors import Refused
from sapwood._evaluation.outcomes import Evaluation, Outcome, SetResult, summarize
from sapwood._evaluation.outside import OutsideModel
from sapwood._evaluation.questions import Answer, RowNamer
from sapwood._inference.generator import Generator
from sapwood._inference.replies import finish_reason
from sapwood._results.asking_outside import ask_outside
from sapwood._results.episode_player import episode_columns
from sapwood._rl.metrics import mean_metrics
from sapwood._rl.rollouts import Sampled
from sapwood._runtime.world import World
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.reward_models import reward_models
from sapwood._setup.rollouts import RolloutSetup

_PROMPTS_PER_BATCH = 512


class RewardEvaluation:
    """The prompts of some evaluation sets, with the rewards for replies to them. Making it loads no weights."""

    def __init__(self, files: ModelFiles, datasets: Mapping[str, TokenDataset], is_outside: bool = False) -> None:
        """`is_outside` says that the model will be in another engine."""
        grpo = files.config.grpo
        if is_outside and grpo and grpo.has_turns:
            raise Refused(
                "Only Sapwood's own engine runs tools, environments and agents, so that model can't be scored."
            )
        self._files = files
        self._datasets = datasets
        self._limit = files.config.eval.limit
        self._generation = GenerationSetup(files)
        self._setup = RolloutSetup(files, self._generation, reward_models(files), list(datasets.values()), steps=0)
        self._setup.check_constraints(self._limit)
        self._setup.try_rewards()

    @property
    def longest_sequence(self) -> int:
        """The most tokens in a prompt and its reply."""
        longest_prompt = max(dataset.totals.longest for dataset in self._datasets.values())
        return longest_prompt + self._setup.limits.max_new_tokens

    def run(self) -> Evaluation:
        """Loads the model, and evaluates it."""
        generator = self._setup.generator(InferenceSetup.here(self._files).engine(), is_training=False)
        return self._evaluation({name: list(self._sample(generator, name)) for name in self._datasets})

    def ask(self, model: OutsideModel) -> Evaluation:
        """Evaluates a model in another engine."""
        return self._evaluation({name: [self._ask_set(model, name)] for name in self._datasets})

    def _sample(self, generator: Generator, name: str) -> Iterator[Sampled]:
        """Yields the sampled and rewarded replies to each batch of a set's prompts."""
        dataset = self._datasets[name]
        world = World("cpu", is_alone=True)
        num_done = 0
        with progress("Answering", min(self._limit or len(dataset), len(dataset))) as show:
            for examples in dataset.in_order(_PROMPTS_PER_BATCH, self._limit):
                prompts = Batch.for_evaluation(examples)
                yield self._setup.rollouts.sample(prompts, lambda: nullcontext(generator), world, num_done)
                num_done += len(examples)
                show(num_done)

    def _ask_set(self, model: OutsideModel, name: str) -> Sampled:
        rollouts = self._setup.rollouts
        assert rollouts.rewards
        examples = list(chain.from_iterable(self._datasets[name].in_order(_PROMPTS_PER_BATCH, self._limit)))
        questions = rollouts.questions(examples)
        responses = ask_outside(model, questions, self._files, self._generation, self._setup.limits.max_new_tokens)
        answers = [response.answer for response in responses]
        rewards = rollouts.rewards.of(answers, step=0)
        batch = Batch.for_evaluation(examples).with_extras(rewards=rewards.totals)
        return Sampled(replace(batch, metrics=rewards.metrics), answers)

    def _evaluation(self, sampled_by_set: Mapping[str, list[Sampled]]) -> Evaluation:
        sets = {name: self._set_result(name, sampled) for name, sampled in sampled_by_set.items()}
        scores_by_set = {name: _scores({name: sets[name]}, sampled) for name, sampled in sampled_by_set.items()}
        all_sampled = list(chain.from_iterable(sampled_by_set.values()))
        return Evaluation(_scores(sets, all_sampled) | {"sets": scores_by_set}, sets)

    def _set_result(self, name: str, sampled: Sequence[Sampled]) -> SetResult:
        examples = list(chain.from_iterable(self._datasets[name].in_order(_PROMPTS_PER_BATCH, self._limit)))
        rows = list(map(RowNamer(), examples))
        outcomes = []
        for part in sampled:
            for answer, line in self._lines(part, examples):
                row = rows[answer.question.number]
                scores = {"reward": line["reward"]}
                turns = _earlier_turns(answer)
                outcomes.append(Outcome(row, 0, answer.sample, answer.reply, scores, line.copy, answer.is_cut, turns))
        return SetResult(len(rows), outcomes)

    def _lines(self, sampled: Sampled, examples: Sequence[Example]) -> Iterator[tuple[Answer, dict[str, Any]]]:
        """Yields each answer with its line for `--predictions`. Episodes that failed are among them."""
        rollouts = self._setup.rollouts
        if not rollouts.episodes.has_turns:
            for answer, total in zip(sampled.answers, sampled.batch.extras["rewards"].tolist(), strict=True):
                yield answer, _describe(answer) | {"reward": None if np.isnan(total) else total}
            return
        for trajectory in sorted([*sampled.trajectories, *sampled.failed], key=attrgetter("group", "sample")):
            (question,) = rollouts.questions([examples[trajectory.group]], trajectory.group)
            answer = trajectory.answer(question)
            line = _describe(answer) | episode_columns(trajectory, answer)
            if trajectory.error is not None:
                line |= {"prediction": None, "finish_reason": None}
            yield answer, line


def _scores(sets: Mapping[str, SetResult], sampled: Sequence[Sampled]) -> dict[str, Any]:
    """Returns the reward and the means of the batches' other metrics, with the numbers of replies cut and failed."""
    means = mean_metrics([part.batch for part in sampled])
    means.pop("reward", None)
    answers = [answer for part in sampled for answer in part.answers]
    counts = {
        "cut_replies": sum(answer.is_cut for answer in answers),
        "failed_replies": sum(answer.error is not None for answer in answers),
    }
    return summarize(sets, ["reward", *means]) | means | counts


def _describe(answer: Answer) -> dict[str, Any]:
    """Returns where an answer's prompt is, and what was said."""
    return {
        "file": answer.question.file,
        "line": answer.question.line,
        "expected": answer.question.expected,
        "prediction": answer.text,
        "finish_reason": finish_reason(answer.is_cut),
    }


def _earlier_turns(answer: Answer) -> list[tuple[Any, list[Any]]]:
    """Returns the content and the calls, without their ids, of each of the model's messages before the last message."""
    return [
        (message.get("content"), [call["function"] for call in message.get("tool_calls") or ()])
        for message in answer.messages[:-1]
        if message["role"] == "assistant"
    ]
