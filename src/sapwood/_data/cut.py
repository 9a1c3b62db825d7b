"""Cuts a step into forests that fit the microbatch, and deals them so that ranks finish together."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sapwood._data.examples import Example
from sapwood._forest import Array, Forest, common_prefix

Unit = list[tuple[int, Array, Array]]  # sequences that must stand in one forest, as `Forest.grow` takes them


@dataclass(frozen=True)
class Cutter:
    budget: int  # most nodes in a forest; a longer sequence or pair gets a forest of its own
    share: bool = True
    rank: int = 0
    ranks: int = 1
    key_cost: float = 0.0  # of attending to one key, relative to the rest of a node's work

    def forests(self, examples: Sequence[Example]) -> list[Forest]:
        """This rank's forests. Every rank gets as many, so some may be empty.

        Sorting puts relatives side by side, and each forest is a run of the sorted order.
        """
        units = sorted(_units(examples), key=lambda unit: unit[0][1].tobytes())
        neighbours = pairwise(unit[0][1] for unit in units)
        shared = [0, *(common_prefix(a, b) if self.share else 0 for a, b in neighbours)]
        within = [common_prefix(unit[0][1], unit[1][1]) if self.share and len(unit) == 2 else 0 for unit in units]
        lengths = [[len(unit[0][1]) for unit in units], [len(unit[1][1]) if len(unit) == 2 else 0 for unit in units]]
        spans = np.array([*lengths, within, shared[: len(units)]], float)
        nodes, cost = _Measure(spans), _Measure(spans + self.key_cost * spans * (spans + 1) / 2)

        def runs(most_cost: float) -> list[range]:
            found, start = [], 0
            while start < len(units):
                stop = max(min(nodes.reach(start, self.budget), cost.reach(start, most_cost)), start + 1)
                found.append(range(start, stop))
                start = stop
            return found

        fewest = runs(float("inf"))
        rounds = max(-(-len(fewest) // self.ranks), 1)
        # The least cost per forest at which that many forests still hold everything.
        low, high = 0.0, max(map(cost.of, fewest), default=0) + 1
        while high - low > 1:
            middle = (low + high) / 2
            low, high = (low, middle) if len(runs(middle)) <= rounds * self.ranks else (middle, high)
        dealt = sorted(runs(high), key=cost.of, reverse=True)
        dealt += [range(0)] * (rounds * self.ranks - len(dealt))
        # Ranks work in step, so each round holds forests of like cost; it is dealt back and forth to even the sums.
        seats = (self.ranks - 1 - self.rank if turn % 2 else self.rank for turn in range(rounds))
        own = [dealt[turn * self.ranks + seat] for turn, seat in enumerate(seats)]
        return [Forest.grow([sequence for index in run for sequence in units[index]], self.share) for run in own]


class _Measure:
    """The size of any run of units. A run pays for the prefix that its first unit shares with the unit before."""

    def __init__(self, sizes: Array) -> None:
        """sizes: [4, units] of the first sequence, of a pair's second, of what those share, and of that prefix."""
        first, second, within, prefix = sizes
        self._prefix: list[float] = prefix.tolist()
        self._before: list[float] = [0.0, *np.cumsum(first + second - within - prefix).tolist()]

    def of(self, run: range) -> float:
        return self._before[run.stop] - self._before[run.start] + self._prefix[run.start]

    def reach(self, start: int, most: float) -> int:
        return bisect_right(self._before, self._before[start] - self._prefix[start] + most, lo=start) - 1


def _units(examples: Sequence[Example]) -> list[Unit]:
    units, count = [], 0
    for example in examples:
        sequences = [(number, *sequence) for number, sequence in enumerate(example.sequences(), count)]
        units += [sequences] if example.is_pair else [[sequence] for sequence in sequences]
        count += len(sequences)
    return units
