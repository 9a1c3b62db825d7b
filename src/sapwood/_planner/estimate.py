"""A plan with the time and the memory that it needs, and whether it fits with room to spare."""

from dataclasses import dataclass

from sapwood._plan.plan import Plan
from sapwood._planner.memory import Memory

# A tight plan is chosen only if it is this much faster than one with room, or twice as much if it has none to spare.
_GAIN_WORTH_A_TIGHT_FIT = 0.03


@dataclass(frozen=True)
class PlanEstimate:
    """A plan with the time and memory that it needs, and the memory that there is."""

    plan: Plan
    seconds: float  # for a usual step with all its passes, before any calibration
    memory: Memory  # on the fullest rank
    fullest: int  # which of the pipeline's ranks that is
    host_memory: int  # bytes that each rank needs on the host
    limit: int | None  # bytes that a device may use, or None if the user has lifted the limit
    host_limit: int  # bytes that each rank may use on the host
    error: float  # how far the memory may be off, as a fraction of the limit
    snapshots: int = 0  # engines that each have a copy of the weights, and that last through the steps
    sampling_seconds: float = 0  # for a usual step, besides `seconds`

    @property
    def total_seconds(self) -> float:
        """The seconds of a usual step with its sampling, which runs on the same device even if it runs ahead."""
        return self.seconds + self.sampling_seconds

    @property
    def between_steps(self) -> int:
        """The bytes that stay in use on a device between two steps."""
        return int(self.memory.weights + self.memory.optimizer + self.memory.reserve)

    @property
    def peak(self) -> int:
        """The most bytes in use on a device, either in a step or while it generates.

        The engine that has sampled a step is idle while that step trains, and those of later steps go on.
        """
        sampling = self.plan.sampling
        if not sampling:
            return self.memory.total
        engines = self.snapshots or 1
        in_step = self.memory.total + sampling.idle_bytes + (engines - 1) * sampling.expected_bytes
        while_sampling = self.between_steps + engines * sampling.expected_bytes
        return max(in_step, while_sampling)

    @property
    def fits(self) -> bool:
        """Whether the plan stays within both the device's and the host's limit."""
        return self.limit is None or (self.peak <= self.limit and self.host_memory <= self.host_limit)

    @property
    def margin(self) -> float:
        """The fraction of the device's limit that is spare, or of the host's if that is less."""
        if self.limit is None:
            return 1
        return 1 - max(self.peak / self.limit, self.host_memory / self.host_limit)

    @property
    def is_tight(self) -> bool:
        """Whether the plan fits by less than the memory model's error."""
        return self.fits and self.margin < self.error

    @property
    def penalty(self) -> float:
        """The seconds that count against a tight plan when plans are compared."""
        if not self.is_tight:
            return 0
        return self.total_seconds * _GAIN_WORTH_A_TIGHT_FIT * (2 - self.margin / self.error)

    @property
    def cost(self) -> float:
        """The figure by which plans that fit are compared. The lowest is the best."""
        return self.total_seconds + self.penalty
