"""Measures each step's speed and memory, with a clock and arithmetic, and warns of ranks that are slow or idle."""

import statistics
import time
from collections import Counter
from typing import Any

from sapwood._console import warn
from sapwood._data.batching.batches import Batch
from sapwood._forest import Forest
from sapwood._runtime.clock import Clock, Mark
from sapwood._runtime.device import peak_memory
from sapwood._training.runner import ModelRunner

# A straggler takes this many times as long as the median rank, and this many seconds more, in this many steps in a row.
_STRAGGLER_SLOWDOWN = 1.5
_STRAGGLER_MIN_LAG = 0.02
_STRAGGLER_STEPS = 5


class _BlockClock:
    """Measures the time inside the blocks' forward passes.

    Ranks wait for each other, so the time of a whole step would show no straggler.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._clock = Clock(runner.mesh.world.device)
        self._marks: list[Mark] = []  # a start and an end for each forward pass
        for stage in runner.pipeline.models:
            for block in stage.blocks:
                block.register_forward_pre_hook(self._mark)
                block.register_forward_hook(self._mark, prepend=True)

    def _mark(self, *_: object) -> None:
        self._marks.append(self._clock.mark())

    def pop_seconds(self) -> float:
        """Returns the seconds spent in blocks since the clock was last cleared, and clears it."""
        spans = list(zip(self._marks[::2], self._marks[1::2], strict=False))
        self._marks = []
        return sum(self._clock.seconds_between(start, end) for start, end in spans)

    def clear(self) -> None:
        """Forgets the time measured so far."""
        self._marks = []


class Meter:
    """Measures each step from `start` to `read`, and warns of ranks that are slow or idle."""

    def __init__(self, runner: ModelRunner) -> None:
        self._flops = runner.flops
        self._world = runner.mesh.world
        self._layout = runner.plan.layout
        self._peak_flops = runner.plan.peak_flops
        self._clock = _BlockClock(runner) if self._world.size > 1 else None
        self._slow_steps = Counter[int]()  # for each rank, how many steps in a row it has been slow
        self._warned_of_idling = False
        self.start()

    def start(self) -> None:
        """Starts timing a step."""
        self._started = time.perf_counter()
        if self._clock:
            self._clock.clear()

    def read(self, batch: Batch, forests: list[Forest], may_be_short: bool) -> dict[str, Any]:
        """Returns the speed and memory metrics of the step since `start`. Every rank calls it.

        `forests` are the microbatches that this rank ran. If the batch `may_be_short`, idle ranks get no warning.
        A device may still be updating the weights, and that time then counts in the next step.
        """
        world = self._world
        ranks_sharing = self._layout.ranks_per_forest * self._layout.pipeline  # that all work on the same forests
        local_seconds = time.perf_counter() - self._started
        local_flops = sum(map(self._flops.of_forest, forests)) / ranks_sharing
        local_nodes = sum(forest.computed for forest in forests) / ranks_sharing
        local_memory = peak_memory(world.device)
        local_busy_seconds = self._clock.pop_seconds() if self._clock else 0
        # Each of these has a value for every rank.
        times, flops, nodes, memory, busy_seconds = world.all_gather_scalars(
            local_seconds, local_flops, local_nodes, local_memory, local_busy_seconds
        )

        seconds = max(times)
        achieved_flops = sum(flops) / seconds / world.size
        reading: dict[str, Any] = {
            "examples": len(batch.examples),
            "tokens": batch.tokens,
            "computed_tokens": round(sum(nodes)),
            "target_tokens": batch.targets,
            "seconds": seconds,
            "tokens_per_second_per_device": batch.tokens / seconds / world.size,
            "tflops_per_device": achieved_flops / 1e12,
            "mfu": achieved_flops / self._peak_flops if self._peak_flops else None,
            "peak_memory_bytes": int(max(memory)),
        }
        if world.size > 1:
            reading["rank_tokens_per_second"] = [round(rank_nodes / seconds, 1) for rank_nodes in nodes]
            reading["rank_peak_memory_bytes"] = list(map(int, memory))
            self._warn_of_stragglers(busy_seconds, flops)
            if not may_be_short:
                self._warn_of_idling(batch, nodes)
        return reading

    def _warn_of_stragglers(self, busy_seconds: list[float], flops: list[float]) -> None:
        """Warns once of each rank that takes longer than its peers, both in all and for each FLOP, step after step."""
        seconds_per_flop = [seconds / max(work, 1) for seconds, work in zip(busy_seconds, flops, strict=True)]
        usual_seconds = self._medians_by_stage(busy_seconds)
        usual_seconds_per_flop = self._medians_by_stage(seconds_per_flop)
        for rank, seconds in enumerate(busy_seconds):
            if self._slow_steps[rank] >= _STRAGGLER_STEPS:  # it has had its warning
                continue
            takes_longer = seconds > _STRAGGLER_SLOWDOWN * usual_seconds[rank] + _STRAGGLER_MIN_LAG
            computes_slower = seconds_per_flop[rank] > _STRAGGLER_SLOWDOWN * usual_seconds_per_flop[rank]
            if takes_longer and computes_slower:
                self._slow_steps[rank] += 1
            else:
                self._slow_steps[rank] = 0
            if self._slow_steps[rank] == _STRAGGLER_STEPS:
                slowdown = seconds_per_flop[rank] / usual_seconds_per_flop[rank]
                warn(f"rank {rank} is a straggler: it computes {slowdown:.1f} times slower than the rest.")

    def _medians_by_stage(self, values: list[float]) -> list[float]:
        """Returns, for each rank, the median of the values of those ranks that have the same layers."""
        ranks_per_stage = self._layout.ranks_per_stage
        medians = []
        for start in range(0, len(values), ranks_per_stage):
            median = statistics.median_low(values[start : start + ranks_per_stage])
            medians.extend([median] * ranks_per_stage)
        return medians

    def _warn_of_idling(self, batch: Batch, nodes: list[float]) -> None:
        """Warns, once in a run, if some ranks had no tokens to compute."""
        if self._warned_of_idling:
            return
        if idle_ranks := nodes.count(0):
            self._warned_of_idling = True
            warn(
                f"the batch leaves {idle_ranks} of {len(nodes)} ranks idle in step {batch.step}. "
                "Raise batch.examples, or divide each forest with parallel.context."
            )
