"""Splits a batch into microbatches, and deals them to the ranks so that all finish together.

A microbatch is a forest: sequences laid flat as a trie, in which a shared prefix stands once. A node is one token of
it. A group is the sequences that must stand in one forest, and a run is a range of consecutive groups in sorted order.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from sapwood._data.examples import Example
from sapwood._forest import Array, Forest, common_prefix

Group = list[tuple[int, Array, Array]]  # each sequence's number, tokens and target mask, as `Forest.grow` takes them


@dataclass(frozen=True)
class ForestPacker:
    """Packs examples into forests.

    The split depends on the examples and these fields alone, so every rank works out the same one.
    """

    budget: int  # the most nodes in a forest; a longer group of sequences gets a forest of its own
    share: bool = True  # whether equal prefixes are merged
    rank: int = 0
    ranks: int = 1
    key_cost: float = 0.0  # the cost of attending to one key, relative to the rest of a node's work

    def forests(self, examples: Sequence[Example]) -> list[Forest]:
        """Returns this rank's forests. Every rank gets as many, so some may be empty.

        Sorting puts sequences with a common prefix side by side, and each forest is a run of the sorted order.
        """
        groups = sorted(_groups(examples), key=_first_sequence_bytes)
        images = [image for example in examples for image in example.images]
        experts = [recorded for example in examples for recorded in example.experts]
        forests = []
        for run in self._deal(self._runs(_Lengths.of(groups, self.share))):
            sequences = [sequence for index in run for sequence in groups[index]]
            forest = Forest.grow(sequences, self.share, images)
            forests.append(forest.with_experts(experts) if experts else forest)
        return forests

    def largest_divisible(self, examples: Sequence[Example]) -> int:
        """Returns the nodes in any rank's largest forest that a smaller budget would split, or zero if none would."""
        lengths = _Lengths.of(sorted(_groups(examples), key=_first_sequence_bytes), self.share)
        nodes = _RunCost(lengths, key_cost=0)
        return max((round(nodes.of(run)) for run in self._runs(lengths) if len(run) > 1), default=0)

    def _runs(self, lengths: "_Lengths") -> list[range]:
        """Returns the runs of all the ranks, the costliest first. Empty ones make them a multiple of the ranks."""
        nodes = _RunCost(lengths, key_cost=0)
        cost = _RunCost(lengths, self.key_cost)

        def split(max_cost: float) -> list[range]:
            """Splits the groups greedily into runs within the budget of nodes and `max_cost`."""
            runs = []
            start = 0
            while start < len(lengths.shared_between):
                stop = min(nodes.furthest_stop(start, self.budget), cost.furthest_stop(start, max_cost))
                stop = max(stop, start + 1)
                runs.append(range(start, stop))
                start = stop
            return runs

        fewest_runs = split(math.inf)
        rounds = max(-(-len(fewest_runs) // self.ranks), 1)  # forests for each rank, rounded up

        # Bisect for the least cost per forest at which that many forests still hold everything.
        low = 0.0
        high = max(map(cost.of, fewest_runs), default=0) + 1
        while high - low > 1:
            middle = (low + high) / 2
            if len(split(middle)) <= rounds * self.ranks:
                high = middle
            else:
                low = middle

        costliest_first = sorted(split(high), key=cost.of, reverse=True)
        num_empty = rounds * self.ranks - len(costliest_first)
        return costliest_first + [range(0)] * num_empty

    def _deal(self, runs: list[range]) -> list[range]:
        """Returns this rank's run for each round, given all the runs in order of cost.

        Ranks work in step, so each round has forests of like cost. Rounds are dealt back and forth to even the sums.
        """
        local_runs = []
        for round_number in range(len(runs) // self.ranks):
            slot = self.ranks - 1 - self.rank if round_number % 2 else self.rank
            local_runs.append(runs[round_number * self.ranks + slot])
        return local_runs


class _Lengths(NamedTuple):
    """The lengths of sequences, and of the prefixes that they share."""

    group_of_sequence: Array  # [sequences]
    sequences: Array  # [sequences]
    shared_within: Array  # [sequences] shared with the sequence before, in the same group
    shared_between: Array  # [groups] shared by the group's first sequence with that of the group before

    @classmethod
    def of(cls, groups: list[Group], share: bool) -> "_Lengths":
        def shared(sequences: Group) -> list[int]:
            """Returns the length of the prefix that each sequence shares with the one before."""
            if not sequences:
                return []
            prefixes = [0]
            for (_, previous, _), (_, tokens, _) in pairwise(sequences):
                prefixes.append(common_prefix(previous, tokens) if share else 0)
            return prefixes

        group_sizes = np.array(list(map(len, groups)), int)
        return cls(
            group_of_sequence=np.repeat(np.arange(len(groups)), group_sizes),
            sequences=np.array([len(tokens) for group in groups for _, tokens, _ in group], float),
            shared_within=np.array([length for group in groups for length in shared(group)], float),
            shared_between=np.array(shared([group[0] for group in groups]), float),
        )


class _RunCost:
    """The cost of any run of groups. A run pays for the prefix that its first group shares with the group before.

    With a `key_cost` of zero, the cost is the number of nodes.
    """

    def __init__(self, lengths: _Lengths, key_cost: float) -> None:
        def cost(num_tokens: Array) -> Array:
            return num_tokens + key_cost * num_tokens * (num_tokens + 1) / 2

        # Each of these is [groups].
        unshared = np.bincount(lengths.group_of_sequence, cost(lengths.sequences))
        saved_within = np.bincount(lengths.group_of_sequence, cost(lengths.shared_within))
        saved_between = cost(lengths.shared_between)
        self._prefix_cost: list[float] = saved_between.tolist()
        self._cost_before: list[float] = [0.0, *np.cumsum(unshared - saved_within - saved_between).tolist()]

    def of(self, run: range) -> float:
        """Returns the cost of a forest of these groups."""
        return self._cost_before[run.stop] - self._cost_before[run.start] + self._prefix_cost[run.start]

    def furthest_stop(self, start: int, max_cost: float) -> int:
        """Returns the end of the longest run from `start` that costs no more than `max_cost`."""
        limit = self._cost_before[start] - self._prefix_cost[start] + max_cost
        return bisect_right(self._cost_before, limit, lo=start) - 1


def _groups(examples: Sequence[Example]) -> list[Group]:
    """Returns the examples' groups, with all their sequences numbered in order."""
    numbers = count()
    groups = []
    for example in examples:
        for group in example.groups():
            groups.append([(next(numbers), *sequence) for sequence in group])
    return groups


def _first_sequence_bytes(group: Group) -> bytes:
    _, tokens, _ = group[0]
    return tokens.tobytes()
