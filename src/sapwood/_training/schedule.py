"""The learning rate at each step."""

import math
from dataclasses import dataclass

from sapwood._config.schema import Schedule


@dataclass(frozen=True)
class LRSchedule:
    """A linear warmup, then the decay that the settings name."""

    schedule: Schedule
    peak: float
    total: int
    warmup: int

    def lr(self, step: int) -> float:
        """Steps count from 1. It reaches the floor just after the last, so that no step is wasted."""
        if step <= self.warmup:
            return self.peak * step / self.warmup
        name, floor, decay = self.schedule.name, self.schedule.floor, self.schedule.decay
        falling = self.total - self.warmup
        if name == "wsd":
            falling = min(falling, in_steps(0.2 if decay is None else decay, self.total))
        if name == "constant" or step <= self.total - falling:
            return self.peak
        left = (self.total - step + 1) / falling
        return self.peak * (floor + (1 - floor) * ((1 - math.cos(math.pi * left)) / 2 if name == "cosine" else left))


def in_steps(length: float, total: int) -> int:
    return int(length) if length >= 1 else math.ceil(round(length * total, 6))
