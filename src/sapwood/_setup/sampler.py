"""Puts together the sampler of a run that trains on its own episodes, and the batches that it gives."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

from sapwood._data.examples import Example
from sapwood._hashing import seed_of
from sapwood._rl.rollouts import Sampled
from sapwood._runs.run import Run
from sapwood._setup.rollouts import RolloutSetup
from sapwood._setup.run_setup import RunSetup
from sapwood._setup.served_adapters import ServedAdapters, connect
from sapwood._setup.server_checks import compare_log_probs
from sapwood._setup.start import Start
from sapwood._training.runner import ModelRunner
from sapwood._training.sampled import MAX_REFILLS, FurtherPrompts, OpenSnapshot, Sampler
from sapwood._training.sampled_batches import IN_FLIGHT, SampledBatches, log_entries


def sampler_for(setup: RunSetup, rollouts: RolloutSetup, runner: ModelRunner) -> Sampler:
    """Returns the sampler of a run's episodes."""
    config = setup.config
    open_snapshot: OpenSnapshot | None = None
    if config.grpo and config.grpo.staleness:
        open_snapshot = lambda _: runner.sampling_from_a_copy()  # noqa: E731
    further_prompts = _further_prompts(setup) if config.grpo and config.grpo.refill else None
    temperature = config.training_temperature
    return Sampler(runner, rollouts.rollouts, rollouts.generator, temperature, open_snapshot, further_prompts)


def _further_prompts(setup: RunSetup) -> FurtherPrompts:
    """Returns the source of `grpo.refill`'s prompts.

    It is the training data in another order, in which each step has a stretch of its own. So what a step takes from it
    changes no other step's prompts.
    """
    order = replace(setup.data, shuffle=True).sampler(seed_of(setup.config.seed, "refill"))
    stretch = MAX_REFILLS * (setup.config.batch.examples or len(next(setup.batches().entries())))

    def further_prompts(step: int, drawn: int, count: int) -> list[Example]:
        return order.read(list(islice(order.from_position((step - 1) * stretch + drawn), count)))

    return further_prompts


@contextmanager
def _on_any_server(setup: RunSetup, sampler: Sampler, run: Run, version: int) -> Iterator[Sampler]:
    """Yields the sampler for training, which samples on `grpo.server` if that is set and has the run's model."""
    grpo = setup.config.grpo
    if not grpo or not grpo.server:
        yield sampler
        return
    runner = sampler.runner
    with connect(grpo.server) as server:
        with runner.mesh.world.sync_errors():
            adapters = ServedAdapters(server, setup.model.spec, run.folder)
        compare_log_probs(setup, adapters, runner, version)
        yield replace(sampler, open_snapshot=partial(adapters.open_snapshot, runner))


@contextmanager
def open_sampled_batches(setup: RunSetup, sampler: Sampler, run: Run, start: Start) -> Iterator[SampledBatches]:
    """Yields a run's batches of episodes. Those that are sampled ahead go on while the runner trains."""
    config = setup.config
    runner = sampler.runner
    groups_logged = None if config.log.samples == "all" else config.log.samples

    def log(step: int, sampled: Sampled) -> None:
        if runner.mesh.world.rank == 0:
            run.log_samples(log_entries(step, sampled, groups_logged))

    saved = []
    if start.checkpoint and (start.is_own or start.checkpoint.manifest["identity"] == start.identity):
        saved = start.checkpoint.manifest.get(IN_FLIGHT, [])
    staleness = config.grpo.staleness if config.grpo else 0
    with (
        _on_any_server(setup, sampler, run, start.batches.done) as sampler,
        closing(SampledBatches(start.batches, sampler, config.skips, log, staleness, saved)) as batches,
    ):
        if staleness:
            runner.pause_for(sampler.loop.run_while_busy)
        yield batches
