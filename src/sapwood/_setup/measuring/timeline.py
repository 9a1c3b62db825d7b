"""Divides the time of some work among its parts, and repeats the work until the figures can be trusted."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

from sapwood._runtime.clock import Clock, Mark
from sapwood._runtime.world import World

_MAX_REPEATS = 10


class Timeline:
    """A device's time, cut into stretches. Each belongs to a named part, and lasts until the next begins."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._clock = Clock(world.device)
        self._stretches: list[tuple[str, float, Mark]] = []

    def begin(self, part: str, times: float = 1) -> None:
        """Begins a stretch of a part. It counts `times` over, as a block does that stands for so many."""
        self._stretches.append((part, times, self._clock.mark()))

    def medians(self, work: Callable[[], None], max_seconds: float) -> dict[str, float]:
        """Runs `work` several times, and returns each part's median seconds on its slowest rank. Every rank calls it.

        `work` begins the stretches. It runs untimed first, so that no compiling or first allocation is counted, and
        then at least once. No repeat starts after `max_seconds`.
        """
        world = self._world
        for _ in range(1 if world.device.type == "cpu" else 2):  # the second run may still capture graphs
            self._run(work)

        repeats: list[dict[str, float]] = []
        elapsed = 0.0
        while elapsed < max_seconds and len(repeats) < _MAX_REPEATS:
            by_part, seconds = self._run(work)
            repeats.append(by_part)
            elapsed += max(world.all_gather_object(seconds))

        local = {part: statistics.median(by_part[part] for by_part in repeats) for part in repeats[0]}
        by_rank = world.all_gather_object(local)
        return defaultdict(float, {part: max(medians.get(part, 0) for medians in by_rank) for part in local})

    def _run(self, work: Callable[[], None]) -> tuple[dict[str, float], float]:
        """Runs the work on all ranks at once. Returns the seconds that each part counts for, and those that passed."""
        self._stretches = []
        self._world.barrier()
        work()
        self.begin("the end")
        self._clock.wait()

        by_part = defaultdict[str, float](float)
        elapsed = 0.0
        for (part, times, start), (_, _, end) in pairwise(self._stretches):
            seconds = self._clock.seconds_between(start, end)
            by_part[part] += times * seconds
            elapsed += seconds
        return by_part, elapsed
