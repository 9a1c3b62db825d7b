"""Tells how far a rank has come, and finds from all ranks' positions what holds a run up.

A host queues collectives far ahead of its GPU, and blocks wherever the queue fills. So what the hosts have entered says
little, and positions count what the devices have started and finished.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict

import torch.distributed as dist

from sapwood import _compat


@dataclass
class Progress:
    """The process groups and counters from which a rank's position is read."""

    # The process groups that steps use, in each of which all ranks enter the same collectives.
    groups: list[Any] = field(default_factory=list)
    # Those for sends and receives, whose counts differ from rank to rank.
    message_groups: list[Any] = field(default_factory=list)
    # The number of ticks of pipeline schedules whose messages this rank has started.
    ticks: int = 0
    # For each other rank, the last tick whose messages this rank has waited for.
    awaited: dict[int, int] = field(default_factory=dict)

    def tick(self) -> int:
        """Counts one more tick of a pipeline schedule, and returns its number."""
        self.ticks += 1
        return self.ticks


class Position(TypedDict):
    """How far a rank has come. Collectives are counted by process group, and a pipeline's ticks by rank."""

    reached: dict[str, int]
    needs: dict[str, int]  # what others must have reached for this rank to go on
    running: int  # the collectives that its device has started, and not finished
    queued: int  # those that its host has queued, and its device not started


class Blame(NamedTuple):
    """What holds a run up: the hosts or the devices of `ranks`, or a collective that all of them are in."""

    part: Literal["host", "device", "collective"]
    ranks: list[int]


def position_of(rank: int, progress: Progress) -> Position:
    """Returns this rank's position. It is safe to call from any thread, and never waits for the device."""
    groups = list(progress.groups)
    counts = _compat.collective_counts([*groups, *progress.message_groups])
    arrived = {}
    for group, count in zip(groups, counts, strict=False):
        # With nothing under way, the host may be inside a call that NCCL holds until the others connect.
        is_under_way = count.queued > count.finished
        key = f"{group.group_name} from {dist.get_global_rank(group, 0)}"
        arrived[key] = count.started if is_under_way else count.entered
    awaited = {f"ticks of {peer}": tick for peer, tick in progress.awaited.items()}
    return Position(
        reached=arrived | {f"ticks of {rank}": progress.ticks},
        needs=arrived | awaited,
        running=sum(count.started - count.finished for count in counts),
        queued=sum(max(count.queued - count.started, 0) for count in counts),
    )


def blame(rank: int, positions: dict[int, Position]) -> Blame | None:
    """Returns what holds up a rank that has stood still for too long, or None if it is only busy on its own."""
    running = [other for other, position in sorted(positions.items()) if position["running"]]
    # A device that is in no collective waits for no other, so only its own work keeps it from the next.
    stuck = [other for other, position in sorted(positions.items()) if position["queued"] and other not in running]
    if stuck and rank in (*running, *stuck):
        return Blame("device", stuck)
    last = _last_awaited(rank, positions)
    waits_for_nobody = _first_rank_behind(positions[last]["needs"], positions) is None
    if waits_for_nobody and last in running and len(running) > 1:
        return Blame("collective", running)
    return Blame("host", [last]) if last != rank else None


def _last_awaited(rank: int, positions: dict[int, Position]) -> int:
    """Follows who waits for whom from `rank`, and returns the last of that chain."""
    chain = [rank]
    while True:
        awaited = _first_rank_behind(positions[chain[-1]]["needs"], positions)
        if awaited is None or awaited in chain:
            return chain[-1]
        chain.append(awaited)


def _first_rank_behind(needs: dict[str, int], positions: dict[int, Position]) -> int | None:
    """Returns the lowest rank that hasn't reached one of the counts in `needs`, or None if all have."""
    for rank, position in sorted(positions.items()):
        if any(position["reached"].get(key, math.inf) < count for key, count in needs.items()):
            return rank
    return None
