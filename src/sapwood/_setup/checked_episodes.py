"""Plays the few episodes of the user's environment, agent or tools on which `verify` checks a gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sapwood._console import count, say
from sapwood._data.batching.batches import Batch
from sapwood._inference.generator import Generator
from sapwood._kernels.sampling import Distribution
from sapwood._rl.rollouts import Rewarded
from sapwood._setup.rollouts import RolloutSetup
from sapwood._setup.run_setup import RunSetup
from sapwood._training.runner import ModelRunner

_GROUP_SIZES = (3, 2, 1)  # uneven, as they are once episodes have failed


def episodes_to_check(setup: RunSetup, runner: ModelRunner, prompts: Batch) -> Batch:
    """Returns a batch of episodes for the first prompts. Every rank calls it. None of `grpo.rewards` is loaded."""
    config = setup.config
    assert config.grpo and setup.generation
    grpo = config.grpo.model_copy(update={"rewards": (), "group_size": max(_GROUP_SIZES)})
    files = setup.model.files.with_config(config.model_copy(update={"grpo": grpo}))
    rollout_setup = RolloutSetup(files, setup.generation, {}, setup.data.whole, steps=0)
    rollouts = replace(rollout_setup.rollouts, rewards=None)
    temperature = config.training_temperature

    @contextmanager
    def sampling() -> Iterator[Generator]:
        with runner.sampling_from_a_copy() if grpo.staleness else runner.sampling() as engine:
            generator = rollout_setup.generator(engine, is_training=True)
            yield replace(generator, params=replace(generator.params, distribution=Distribution(temperature)))

    prompts = replace(prompts, examples=prompts.examples[: len(_GROUP_SIZES)])
    played = rollouts.sample(prompts, sampling, runner.mesh.world).trajectories
    kept = [trajectory for trajectory in played if trajectory.sample < _GROUP_SIZES[trajectory.group]] or [*played]
    turns = sum(trajectory.turns for trajectory in kept)
    say(f"The check is on {count(len(kept), 'episode')}, with {count(turns, 'turn')} in all.")
    return rollouts.as_batch(prompts, dict(enumerate(prompts.examples)), Rewarded(kept, {}), temperature).batch
