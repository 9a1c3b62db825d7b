"""A forest as recurrent layers see it: unbranched segments, each of which starts from its parent's last state."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from sapwood._forest import Array


class Level(NamedTuple):
    """The segments of one depth, which can run together. Those that have children come first."""

    segments: slice
    bearing: int  # how many have children
    parents: Array | None  # [segments] among the level before, unless these are roots


class Segments(NamedTuple):
    """In order of depth."""

    starts: Array
    lengths: Array
    levels: list[Level]


def parents_of(positions: Array) -> Array:
    """[nodes] the last earlier node that is one less deep, or -1 for a root."""
    keys = positions * len(positions) + np.arange(len(positions))
    order = np.argsort(keys)
    return np.where(positions > 0, order[np.searchsorted(keys[order], keys - len(positions)) - 1], -1)


def unbranched(tree: Array) -> tuple[Array, Array]:
    """The first node and the length of each unbranched run. tree: [2, nodes] holds `subtree_end` and `positions`."""
    subtree_end, positions = tree
    is_only_child = (np.diff(positions, prepend=0) == 1) & (np.diff(subtree_end, prepend=-1) == 0)
    starts = np.flatnonzero(~is_only_child)
    return starts, np.diff(starts, append=len(positions))


def segments_of(tree: Array, longest: int | None = None) -> Segments:
    """A run that is longer than `longest` is cut into several, each the parent of the next."""
    starts, lengths = unbranched(tree)
    if longest:
        within = np.arange(tree.shape[1]) - np.repeat(starts, lengths)
        starts = np.flatnonzero(within % longest == 0)
        lengths = np.diff(starts, append=tree.shape[1])
    parents = np.searchsorted(starts, parents_of(tree[1])[starts], side="right") - 1
    depths = np.zeros(len(starts), np.int64)
    for number in np.flatnonzero(parents >= 0):
        depths[number] = depths[parents[number]] + 1

    has_children = np.isin(np.arange(len(starts)), parents)
    order = np.lexsort((~has_children, depths))
    place_of, levels = np.argsort(order), list[Level]()
    for depth, group in groupby(order, key=depths.__getitem__):
        own, first = np.array(list(group)), levels[-1].segments.stop if depth else 0
        in_earlier = place_of[parents[own]] - levels[-1].segments.start if depth else None
        levels.append(Level(slice(first, first + len(own)), int(has_children[own].sum()), in_earlier))
    return Segments(starts[order], lengths[order], levels)
