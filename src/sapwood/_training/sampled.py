"""Makes batches of the model's own samples, for GRPO and on-policy distillation."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sapwood._data.batching.batches import Batch, BatchSource
from sapwood._data.examples import Example
from sapwood._inference.engine import Engine
from sapwood._inference.generator import Generator
from sapwood._rl.rollouts import Rollouts, Sampled
from sapwood._training.runner import ModelRunner


@dataclass(frozen=True)
class Sampler:
    """Samples rollouts from a runner's model, with the weights that it has at the time."""

    runner: ModelRunner
    rollouts: Rollouts
    generator_for: Callable[[Engine, bool], Generator]  # the bool says whether it is for training

    def sample(self, prompts: Batch, first: int = 0) -> Sampled:
        """Samples replies to a batch of prompts, which are numbered from `first`."""
        open_generator = partial(self._generator, prompts.is_training)
        return self.rollouts.sample(prompts, open_generator, self.runner.mesh.world, first)

    def for_evaluation(self, groups: Iterable[list[Example]]) -> Iterator[Batch]:
        """Yields a batch of samples for each list of evaluation prompts."""
        prompts_done = 0
        for examples in groups:
            yield self.sample(Batch.for_evaluation(examples), prompts_done).batch
            prompts_done += len(examples)

    @contextmanager
    def _generator(self, is_training: bool) -> Iterator[Generator]:
        with self.runner.sampling() as engine:
            yield self.generator_for(engine, is_training)


class SampledBatches:
    """A source of batches that turns each batch of prompts into a batch of samples.

    A batch is sampled when it is asked for, and never ahead. So the prompts' position is all of this source's state.
    """

    runs_ahead = False

    def __init__(
        self,
        prompts: BatchSource,
        sampler: Sampler,
        is_skipped: Callable[[int], bool],
        groups_logged: int | None,
        log: Callable[[list[dict[str, Any]]], None],
    ) -> None:
        """`log` gets the samples of each step's first `groups_logged` prompts, or of all of them if that is None."""
        self.done = prompts.done
        self.total = prompts.total
        self.state_dict = prompts.state_dict
        self._prompts = prompts
        self._sampler = sampler
        self._is_skipped = is_skipped
        self._groups_logged = groups_logged
        self._log = log

    def __iter__(self) -> Iterator[Batch]:
        for prompts in self._prompts:
            if self._is_skipped(prompts.step):
                yield prompts
                continue
            start_time = time.perf_counter()
            sampled = self._sampler.sample(prompts)
            batch = sampled.batch
            self._log(list(self._log_entries(sampled)))
            seconds = time.perf_counter() - start_time
            yield replace(batch, metrics={**batch.metrics, "sampling_seconds": seconds})

    def _log_entries(self, sampled: Sampled) -> Iterator[dict[str, Any]]:
        """Yields an entry of `samples.jsonl` for each sample that is logged."""
        batch, answers = sampled
        no_rewards = np.full(len(answers), np.nan)
        rewards = batch.extras.get("rewards", no_rewards).tolist()
        for answer, reward in zip(answers, rewards, strict=True):
            is_logged = self._groups_logged is None or answer.question.number < self._groups_logged
            if not is_logged:
                continue
            entry = {
                "step": batch.step,
                "group": answer.question.number,
                "prompt_ids": answer.question.context.tolist(),
                "completion_ids": answer.tokens,
                "completion": answer.completion,
            }
            if len(answer.messages) > 1:
                entry["messages"] = answer.messages[:-1]
            entry["reward"] = None if np.isnan(reward) else reward
            yield entry
