"""Evaluates a run that learnt from rewards, for `sapwood eval`.

Its data has no expected replies to match, so replies are sampled for the prompts and scored by the run's rewards.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from sapwood._console import progress
from sapwood._data.batching.batches import Batch
from sapwood._data.store.dataset import TokenDataset
from sapwood._inference.generator import Generator
from sapwood._inference.replies import finish_reason
from sapwood._results.score_keys import with_common_keys
from sapwood._rl.rollouts import Rollouts, Sampled, mean_metrics
from sapwood._runtime.world import World
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.reward_models import reward_models
from sapwood._setup.rollouts import RolloutSetup

_PROMPTS_PER_BATCH = 512


def evaluate_rewards(
    files: ModelFiles, datasets: dict[str, TokenDataset]
) -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
    """Returns the scores, over all sets and for each, and the rows for `--predictions`."""
    inference = InferenceSetup.here(files)
    setup = RolloutSetup(files, GenerationSetup(files), reward_models(files), list(datasets.values()), steps=0)
    setup.check_constraints(files.config.eval.limit)
    setup.try_rewards()
    generator = setup.generator(inference.engine(), is_training=False)
    limit = files.config.eval.limit
    sampled_by_set = {name: _sample(setup.rollouts, generator, dataset, limit) for name, dataset in datasets.items()}

    scores_by_set = {name: _metrics(sampled) for name, sampled in sampled_by_set.items()}
    all_sampled = [batch for sampled in sampled_by_set.values() for batch in sampled]
    scores = _metrics(all_sampled) | {"sets": scores_by_set}
    return scores, _prediction_rows(sampled_by_set)


def _sample(rollouts: Rollouts, generator: Generator, dataset: TokenDataset, limit: int | None) -> list[Sampled]:
    """Samples and rewards replies to up to `limit` prompts of a set. Returns what was sampled for each batch."""
    world = World("cpu", is_alone=True)
    sampled = []
    num_done = 0
    num_prompts = min(limit or len(dataset), len(dataset))
    with progress("Answering", num_prompts) as show:
        for examples in dataset.in_order(_PROMPTS_PER_BATCH, limit):
            prompts = Batch.for_evaluation(examples)
            sampled.append(rollouts.sample(prompts, lambda: nullcontext(generator), world, num_done))
            num_done += len(examples)
            show(num_done)
    return sampled


def _metrics(sampled: Sequence[Sampled]) -> dict[str, Any]:
    """Returns the means of the batches' metrics, with the numbers of prompts and of replies that were cut."""
    means = mean_metrics([batch for batch, _ in sampled])
    answers = [answer for _, batch_answers in sampled for answer in batch_answers]
    num_prompts = sum(not answer.sample for answer in answers)  # each has one sample numbered 0
    num_cut = sum(answer.is_cut for answer in answers)
    return with_common_keys({"examples": num_prompts, "cut_replies": num_cut, **means, "metrics": list(means)})


def _prediction_rows(sampled_by_set: dict[str, list[Sampled]]) -> Iterator[dict[str, Any]]:
    """Yields a row for each sampled reply: where its prompt is, what was said, and its reward."""
    for name, sampled in sampled_by_set.items():
        for batch, answers in sampled:
            rewards = batch.extras["rewards"].tolist()
            for answer, reward in zip(answers, rewards, strict=True):
                yield {
                    "set": name,
                    "file": answer.question.file,
                    "line": answer.question.line,
                    "expected": answer.question.expected,
                    "prediction": answer.text,
                    "finish_reason": finish_reason(answer.is_cut),
                    "reward": None if np.isnan(reward) else reward,
                }
