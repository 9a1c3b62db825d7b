"""Samples episodes from the model that trains, for GRPO and on-policy distillation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from sapwood._data.batching.batches import Batch
from sapwood._data.examples import Example
from sapwood._errors import UsersCodeFailed
from sapwood._evaluation.questions import Question
from sapwood._inference.engine import Engine
from sapwood._inference.generator import Generator
from sapwood._rl.episode_loop import EpisodeLoop, Running
from sapwood._rl.episodes import Policy
from sapwood._rl.metrics import flat_groups
from sapwood._rl.rollouts import Rewarded, Rollouts, Sampled, finished, playing
from sapwood._training.runner import ModelRunner

MAX_REFILLS = 3  # rounds of further prompts for one step

# Opens an engine that keeps the weights as they are now, however training goes on. It is given their version.
OpenSnapshot = Callable[[int], AbstractContextManager[Engine]]
# Returns a step's further prompts: as many as are asked for, after so many that it has already had.
FurtherPrompts = Callable[[int, int, int], list[Example]]


@dataclass(eq=False)
class StepInFlight:
    """A step whose episodes have been asked for, and which hasn't been trained on yet."""

    prompts: Batch
    version: int = 0  # how many steps had trained the weights that sample it
    policy: Policy | None = None  # if it has an engine of its own, on which its episodes have begun
    episodes: list[Running] = field(default_factory=list)
    cleanup: ExitStack = field(default_factory=ExitStack)
    rewarded: Rewarded | None = None  # once it has finished
    failure: UsersCodeFailed | None = None  # if it couldn't


@dataclass(frozen=True)
class Sampler:
    """Samples from a runner's model. Every rank makes the same calls."""

    runner: ModelRunner
    rollouts: Rollouts
    generator_for: Callable[[Engine, bool], Generator]  # the bool says whether it is for training
    temperature: float = 1.0  # in training
    open_snapshot: OpenSnapshot | None = None  # without it, a step is sampled only when it is needed
    further_prompts: FurtherPrompts | None = None  # for `grpo.refill`
    loop: EpisodeLoop = field(default_factory=EpisodeLoop)

    def sample(self, prompts: Batch) -> Sampled:
        """Samples a step's episodes now, with the current weights."""
        return self.batch_of(self.begin(prompts, prompts.step - 1))

    def begin(self, prompts: Batch, version: int) -> StepInFlight:
        """Asks for a step's episodes from the current weights. With snapshots they start at once, on `loop`."""
        step = StepInFlight(prompts, version)
        if self.open_snapshot:
            engine = step.cleanup.enter_context(self.open_snapshot(version))
            step.policy = step.cleanup.enter_context(playing(self.loop, self.generator_for(engine, True), prompts.step))
            questions = self.rollouts.questions(prompts.examples)
            step.episodes = self.rollouts.start(questions, step.policy, self.runner.mesh.world)
        return step

    def finish(self, step: StepInFlight) -> Rewarded:
        """Waits for a step's episodes and rewards them, once. It raises the same failure each time."""
        if step.failure:
            raise step.failure
        if step.rewarded is None:
            try:
                with step.cleanup:
                    first_draw = self._draw(step, self.rollouts.questions(step.prompts.examples))
                    step.rewarded = self._refilled(step, first_draw)
            except UsersCodeFailed as failure:
                step.failure = failure
                raise
            finally:
                step.policy = None  # which frees its weights
        return step.rewarded

    def batch_of(self, step: StepInFlight) -> Sampled:
        """Finishes a step, and returns it as a batch to train on."""
        rewarded = self.finish(step)
        examples = list(step.prompts.examples)
        further_count = max(trajectory.group for trajectory in rewarded.trajectories) + 1 - len(examples)
        if self.further_prompts and further_count > 0:
            examples += self.further_prompts(step.prompts.step, 0, further_count)
        return self.rollouts.as_batch(step.prompts, dict(enumerate(examples)), rewarded, self.temperature)

    def for_evaluation(self, groups: Iterable[list[Example]]) -> Iterator[Batch]:
        """Yields a batch of episodes for each list of evaluation prompts, from the current weights."""
        prompts_done = 0
        for examples in groups:
            prompts = Batch.for_evaluation(examples)
            world = self.runner.mesh.world
            yield self.rollouts.sample(prompts, lambda: self._generator(is_training=False), world, prompts_done).batch
            prompts_done += len(examples)

    def _draw(self, step: StepInFlight, questions: Sequence[Question]) -> Rewarded:
        """Returns the rewarded episodes for some of a step's questions, which are those that have begun if any have."""
        world = self.runner.mesh.world
        with world.sync_errors(), ExitStack() as stack:  # a server may have failed only some of the ranks
            policy = step.policy
            if not policy:
                generator = stack.enter_context(self._generator(is_training=True))
                policy = stack.enter_context(playing(self.loop, generator, step.prompts.step))
            episodes = step.episodes or self.rollouts.start(questions, policy, world)
            step.episodes = []
            trajectories = [replace(trajectory, version=step.version) for trajectory in finished(episodes, self.loop)]
        return self.rollouts.rewarded(trajectories, questions, step.prompts.step, world)

    def _refilled(self, step: StepInFlight, first_draw: Rewarded) -> Rewarded:
        """Puts further prompts' groups in place of flat ones. The metrics stay those of the step's own prompts."""
        if not self.further_prompts:
            return first_draw
        trajectories = first_draw.trajectories
        drawn = 0
        for _ in range(MAX_REFILLS):
            flat = flat_groups(trajectories)
            if not flat:
                break
            prompts = self.further_prompts(step.prompts.step, drawn, len(flat))
            questions = self.rollouts.questions(prompts, len(step.prompts.examples) + drawn)
            trajectories = [trajectory for trajectory in trajectories if trajectory.group not in flat]
            trajectories += self._draw(step, questions).trajectories
            drawn += len(flat)
        return Rewarded(trajectories, {**first_draw.metrics, "refilled_groups": drawn})

    @contextmanager
    def _generator(self, is_training: bool) -> Iterator[Generator]:
        with self.runner.sampling() as engine:
            yield self.generator_for(engine, is_training)
