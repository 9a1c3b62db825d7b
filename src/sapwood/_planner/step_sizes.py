"""The sizes of a run's steps, and the largest forests that they are split into.

A forest is a microbatch in which equal prefixes are merged, and a node is one of its tokens.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sapwood._forest import Array


class StepSize(NamedTuple):
    """The size of one step, on all devices together."""

    examples: int
    nodes: int  # after prefixes are shared
    largest: int  # nodes in its largest example
    slack: int = 0  # how many fewer nodes it may have, where `nodes` is only a bound


class Split(NamedTuple):
    """How a step is split on the busiest rank."""

    nodes: int  # in its largest forest
    forests: int


class StepSizes:
    """The sizes of many steps. Each field of `StepSize` is an array here, as [steps]."""

    def __init__(self, sizes: Iterable[StepSize]) -> None:
        self.sizes = sorted(set(sizes))
        self.examples, self.nodes, self.largest, self.slack = np.array(self.sizes, np.int64).T
        self._splits: dict[tuple[int, int, int], list[Split]] = {}

    def fullest_splits(self, budget: int, ranks: int, longest: int) -> list[Split]:
        """Returns the splits that need the most memory, if `ranks` ranks take forests of up to `budget` nodes.

        There can be two, since a step that is one forest on each rank has no earlier gradients beside its activations.
        `longest` is the most nodes that can't be divided among forests.
        """
        key = (budget, ranks, longest)
        if key not in self._splits:
            self._splits[key] = _fullest(*self._split(budget, ranks, longest))
        return self._splits[key]

    def _split(self, budget: int, ranks: int, longest: int) -> tuple[Array, Array]:
        """Returns the nodes in each step's largest forest, and its forests on a rank, as the packer makes them.

        The packer makes as few forests as it can, and as even as it can. So none is over its even share by a whole
        example, and none has more than its share of the examples would if each were the largest.
        """
        room = np.maximum(budget, np.minimum(self.largest, longest))
        # A smaller step can have larger forests, by having fewer.
        fewest = np.maximum(_divide_up(self.nodes - self.slack, room * ranks), 1)
        parts = fewest * ranks
        even_share = _divide_up(self.nodes + (parts - 1) * self.largest, parts)
        by_count = _divide_up(self.examples, parts) * self.largest
        even_nodes = np.minimum.reduce([self.nodes, even_share, by_count])

        # Examples leave about half of one's room unused in each forest, so a step may need more than the fewest.
        mean_nodes = self.nodes / self.examples
        filled = np.maximum(budget - mean_nodes / 2, np.minimum(mean_nodes, longest))
        forests = np.maximum(np.ceil(self.nodes / (filled * ranks)), 2)
        forests_by_count = _divide_up(self.examples, np.maximum(budget // self.largest, 1) * ranks)
        forests = np.where(self.largest <= longest, np.minimum(forests, forests_by_count), forests)
        forests = np.where((fewest == 1) & (even_nodes <= budget), 1, forests)
        return np.minimum(even_nodes, room), forests


def _fullest(nodes: Array, forests: Array) -> list[Split]:
    """Returns the largest split of one forest and the largest of several, the one with more nodes first."""
    splits = []
    is_several = forests > 1
    nodes_if_several = int(nodes[is_several].max(initial=0))
    if nodes.max() > nodes_if_several:
        splits.append(Split(int(nodes.max()), 1))
    if nodes_if_several:
        splits.append(Split(nodes_if_several, int(forests.max())))
    return splits


def _divide_up(numerator: Array, denominator: Array) -> Array:
    return -(-numerator // denominator)
