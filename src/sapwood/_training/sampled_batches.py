"""The batches of a run that trains on its own episodes, which may be sampled some steps ahead.

With a staleness of k, step n is sampled by the weights that step n - k started from, however fast either side is.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from sapwood._data.batching.batches import Batch, BatchSource
from sapwood._errors import UsersCodeFailed
from sapwood._rl.rollouts import Rewarded, Sampled
from sapwood._rl.trajectory import Trajectory
from sapwood._training.sampled import Sampler, StepInFlight

IN_FLIGHT = "in_flight"  # the key in a checkpoint's manifest


class SampledBatches:
    """A source of batches that turns each batch of prompts into a batch of episodes. It must be closed.

    Its state is the prompts' position, and the finished episodes of the steps in flight. So a resumed run needs no
    older weights.
    """

    runs_ahead = False  # a step's weights must be final before the next batch is asked for

    def __init__(
        self,
        prompts: BatchSource,
        sampler: Sampler,
        is_skipped: Callable[[int], bool],
        log: Callable[[int, Sampled], None],
        staleness: int = 0,
        saved: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """`log` gets each step's number and episodes. `saved` are the steps in flight that a checkpoint holds."""
        self.done = prompts.done
        self.total = prompts.total
        self._prompts = prompts
        self._sampler = sampler
        self._is_skipped = is_skipped
        self._log = log
        self._staleness = staleness
        self._saved = {entry["step"]: entry for entry in saved}
        self._in_flight = deque[StepInFlight]()

    def __iter__(self) -> Iterator[Batch]:
        upcoming = iter(self._prompts)
        for version in range(self.done, self.total):
            start_time = time.perf_counter()
            for prompts in islice(upcoming, self._staleness + 1 - len(self._in_flight)):
                self._in_flight.append(self._begin(prompts, version))
            step = self._in_flight[0]
            if self._is_skipped(step.prompts.step):
                yield self._in_flight.popleft().prompts
                continue
            sampled = self._sampler.batch_of(step)
            self._in_flight.popleft()
            self._log(step.prompts.step, sampled)
            seconds = time.perf_counter() - start_time
            yield replace(sampled.batch, metrics={**sampled.batch.metrics, "sampling_seconds": seconds})

    def _begin(self, prompts: Batch, version: int) -> StepInFlight:
        saved = self._saved.pop(prompts.step, None)
        if self._is_skipped(prompts.step):
            return StepInFlight(prompts)
        if saved:
            trajectories = list(map(Trajectory.from_json, saved["trajectories"]))
            return StepInFlight(prompts, rewarded=Rewarded(trajectories, saved["metrics"]))
        return self._sampler.begin(prompts, version)

    def is_ready(self, step: int, seconds: float) -> bool:
        """Returns whether the prompts of a step are at hand."""
        return self._prompts.is_ready(step, seconds)

    def state_dict(self, after: Batch) -> dict[str, Any]:
        """Returns the state after a batch, having waited for the steps in flight. Every rank calls it.

        A step in which the user's code has failed is left out, with those after it, to be sampled again on resuming.
        """
        state = self._prompts.state_dict(after)
        if not self._staleness:
            return state
        entries = []
        with suppress(UsersCodeFailed):  # it is raised again when its step comes
            for step in self._in_flight:
                number = step.prompts.step
                if number <= after.step + self._staleness and not self._is_skipped(number):
                    trajectories, metrics = self._sampler.finish(step)
                    as_json = [trajectory.as_json() for trajectory in trajectories]
                    entries.append({"step": number, "trajectories": as_json, "metrics": dict(metrics)})
        return state | {IN_FLIGHT: entries}

    def close(self) -> None:
        """Gives up the steps in flight."""
        with ExitStack() as stack:
            for step in self._in_flight:
                stack.enter_context(step.cleanup)
            self._sampler.loop.close()


def log_entries(step: int, sampled: Sampled, groups_logged: int | None) -> list[dict[str, Any]]:
    """Returns the entries of `samples.jsonl` for a step's first `groups_logged` groups, or for all if that is None."""
    groups = list(dict.fromkeys(trajectory.group for trajectory in sampled.trajectories))[:groups_logged]
    entries = []
    for trajectory in sampled.trajectories:
        if trajectory.group not in groups:
            continue
        prompt_ids, completion_ids = trajectory.prompt_and_completion
        entry = {
            "step": step,
            "group": trajectory.group,
            "version": trajectory.version,
            "prompt_ids": prompt_ids,
            "completion_ids": completion_ids,
            "completion": trajectory.completion,
        }
        if trajectory.prompt is not None:
            entry["prompt"] = trajectory.prompt
        if len(trajectory.messages) > 1:
            entry["messages"] = trajectory.messages[:-1]
            entry["last_message"] = trajectory.messages[-1]
        entries.append(entry | {"reward": trajectory.reward})
    return entries
