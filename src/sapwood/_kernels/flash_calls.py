"""Expresses attention over a forest as calls of variable-length flash attention. This part runs on the host.

A forest is a microbatch whose sequences share equal prefixes, as trees of tokens (nodes) in depth-first order.
It falls into chains: runs of nodes in which each is the first child of the one before. Flash attention aligns its
causal mask with the last key, so a chain is one sequence of a causal call, with its ancestors' keys gathered in front
of its own. A long prefix that many chains share is left out of those sequences. All their queries attend to it together
in a call without a mask, and the two results are merged. A long chain may be a call of its own, for cuDNN to take.
"""

from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

import numpy as np

from sapwood._forest import Array, Forest
from sapwood._kernels import cudnn

# Flash attention works on tiles of this many rows, and its backward pass pads each sequence's scratch memory by a tile.
TILE = 128
# The backward pass spreads its work by tiles of keys, so a shorter prefix would leave most of the GPU idle.
MIN_SHARED_PREFIX = TILE
# A call's scratch memory grows with its rows. Each call has at most twice the forest's, or this many.
MIN_ROW_BUDGET = 16384


class FlashSequence(NamedTuple):
    """The nodes that are the queries and the keys of one sequence in a call."""

    queries: Array
    keys: Array


class CallKind(IntEnum):
    """A call's mask, and the kernel that takes it."""

    UNMASKED = 0
    CAUSAL = 1
    CAUSAL_ON_CUDNN = 2  # with one sequence


class FlashCall(NamedTuple):
    """One call of the kernel."""

    sequences: list[FlashSequence]
    kind: CallKind


class _Chain(NamedTuple):
    """A run of nodes in which each is the first child of the one before."""

    nodes: Array
    ancestors: Array  # of the first node, from the top down, as far as the window reaches
    shareable: int  # how many ancestors an unmasked call may take: all, or none if the window hides any from any node


def flash_calls(forest: Forest, window: int | None, cudnn_length: int | None = None) -> list[FlashCall]:
    """Returns the causal calls, which take every node's query once and in order, and then the unmasked calls.

    A sequence with at least `cudnn_length` keys is left to cuDNN, if it suits that.
    """
    causal: list[FlashSequence] = []
    unmasked: list[FlashSequence] = []
    for group in _group_by_prefix(_chains(forest, window)):
        shared = _shared_prefix_length(group)
        for chain in group:
            causal.append(FlashSequence(chain.nodes, np.concatenate([chain.ancestors[shared:], chain.nodes])))
        if shared:
            queries = np.concatenate([chain.nodes for chain in group])
            unmasked.append(FlashSequence(queries, group[0].ancestors[:shared]))
    row_budget = max(2 * len(forest), MIN_ROW_BUDGET)

    def goes_to_cudnn(sequence: FlashSequence) -> bool:
        is_long = cudnn_length is not None and len(sequence.keys) >= cudnn_length
        return is_long and cudnn.suits(len(sequence.queries), len(sequence.keys), window)

    calls: list[FlashCall] = []
    for is_for_cudnn, neighbours in groupby(causal, goes_to_cudnn):
        if is_for_cudnn:
            calls += [FlashCall([sequence], CallKind.CAUSAL_ON_CUDNN) for sequence in neighbours]
        else:
            calls += _split_into_calls(list(neighbours), CallKind.CAUSAL, row_budget)
    return calls + _split_into_calls(unmasked, CallKind.UNMASKED, row_budget)


def _chains(forest: Forest, window: int | None) -> list[_Chain]:
    """Cuts the forest into chains. The filler (padding) at its end is taken as one chain, which nothing else sees."""
    depths = np.concatenate([forest.positions[: forest.computed], np.arange(forest.filler)])
    starts = np.flatnonzero(np.diff(depths) != 1) + 1
    reach = window or len(forest)
    path = np.zeros(0, np.int64)
    chains = []
    for nodes in np.split(np.arange(len(forest)), starts):
        depth = int(depths[nodes[0]])
        path = np.concatenate([path[:depth], nodes])
        ancestors = path[max(depth - reach + 1, 0) : depth]
        sees_whole_path = len(path) <= reach
        chains.append(_Chain(nodes, ancestors, depth if sees_whole_path else 0))
    return chains


def _group_by_prefix(chains: list[_Chain]) -> list[list[_Chain]]:
    """Groups neighbouring chains, which in depth-first order all descend from the shallowest one's ancestors.

    A group grows until the keys that its chains gather below the common prefix outnumber the keys of that prefix,
    which is what a new group would cost.
    """
    groups: list[list[_Chain]] = []
    common = 0
    total = 0
    for chain in chains:
        common = min(common, chain.shareable)
        total += chain.shareable
        if common:
            keys_gathered = total - common * (len(groups[-1]) + 1)
            if keys_gathered <= common:
                groups[-1].append(chain)
                continue
        groups.append([chain])
        common = chain.shareable
        total = chain.shareable
    return groups


def _shared_prefix_length(group: list[_Chain]) -> int:
    """Returns how many ancestors the group attends to in an unmasked call, or zero if gathering them is cheaper.

    Merging two results for a query moves about as many bytes as one more copy of a key does.
    """
    common = min(chain.shareable for chain in group)
    copies_saved = common * (len(group) - 1)
    queries_merged = sum(len(chain.nodes) for chain in group)
    if common >= MIN_SHARED_PREFIX and copies_saved >= queries_merged:
        return common
    return 0


def _split_into_calls(sequences: list[FlashSequence], kind: CallKind, row_budget: int) -> list[FlashCall]:
    """Starts a new call whenever the rows would exceed the budget, so that memory stays linear in the forest's size."""
    calls: list[FlashCall] = []
    rows_left = 0
    for sequence in sequences:
        rows = max(len(sequence.queries), len(sequence.keys)) + TILE
        if rows > rows_left:
            calls.append(FlashCall([], kind))
            rows_left = row_budget
        calls[-1].sequences.append(sequence)
        rows_left -= rows
    return calls
