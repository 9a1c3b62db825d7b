"""The order in which a pipeline's ranks work through a step's forests: 1F1B, and its interleaved form.

Rank `r` of `p` has the stages `r`, `r + p` and so on. Any number of forests will do.
"""

from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple


class Action(NamedTuple):
    """One forest's pass through one stage."""

    stage: int
    forest: int
    is_backward: bool = False


def most_in_flight(rank: int, ranks: int, interleave: int, forests: int) -> int:
    """The forward passes that this rank makes before its first backward pass, and so the most that ever await one."""
    later_ranks, largest_round = ranks - 1 - rank, -(-forests // _rounds(ranks, forests))
    ahead = later_ranks if interleave == 1 else 2 * later_ranks + (interleave - 1) * largest_round
    return min(ahead + 1, interleave * forests)


def in_flight_by_stage(rank: int, ranks: int, interleave: int, forests: int) -> list[int]:
    """Those passes, for each of the rank's stages."""
    size, counts = -(-forests // _rounds(ranks, forests)), [0] * interleave
    for turn, start in enumerate(range(0, most := most_in_flight(rank, ranks, interleave, forests), size)):
        counts[turn % interleave] += min(size, most - start)
    return counts


def _rounds(ranks: int, forests: int) -> int:
    """A round of forests goes through one of a rank's stages before any goes through its next. It fills the ranks."""
    return max(forests // ranks, 1)


def actions_of(rank: int, ranks: int, interleave: int, forests: int, trains: bool = True) -> Iterator[Action]:
    stages, rounds = range(rank, ranks * interleave, ranks), _rounds(ranks, forests)
    by_round = [range(*ends) for ends in pairwise(forests * number // rounds for number in range(rounds + 1))]
    forwards = deque(Action(stage, forest) for own in by_round for stage in stages for forest in own)
    backwards = (Action(stage, forest, True) for own in by_round for stage in reversed(stages) for forest in own)
    for _ in range(most_in_flight(rank, ranks, interleave, forests) if trains else len(forwards)):
        yield forwards.popleft()
    for backward in backwards if trains else ():
        yield backward
        if forwards:
            yield forwards.popleft()


@lru_cache(16)
def ticks_of(ranks: int, interleave: int, forests: int, trains: bool) -> list[list[Action]]:
    """The actions that run side by side, if each takes one tick and starts as soon as it can."""
    waiting = [deque(actions_of(rank, ranks, interleave, forests, trains)) for rank in range(ranks)]
    done, ticks = set[Action](), []

    def is_ready(action: Action) -> bool:
        source = action.stage + (1 if action.is_backward else -1)
        return not 0 <= source < ranks * interleave or action._replace(stage=source) in done

    while any(waiting):
        ticks.append([own.popleft() for own in waiting if own and is_ready(own[0])])
        assert ticks[-1], "the schedule is deadlocked"
        done.update(ticks[-1])
    return ticks
