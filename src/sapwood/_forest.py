"""The forest: a microbatch of sequences with equal prefixes merged, laid flat in depth-first order.

    sequences      S S a b      S S a c      S S d      x y
    tokens         S S a b c d x y
    positions      0 1 2 3 3 2 0 1
    subtree_end    6 6 5 4 5 6 8 8

Query `q` sees key `k` exactly when `k <= q < subtree_end[k]`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood._image import Image, images_in

Array = NDArray[Any]


@dataclass(frozen=True)
class Forest:
    """The one kind of microbatch. It may be empty, and may end in filler."""

    tokens: Array  # [nodes]
    positions: Array  # [nodes] depth in the tree
    subtree_end: Array  # [nodes] one past the node's last descendant
    target_nodes: Array  # [targets] the node that predicts; one node may predict several
    target_tokens: Array  # [targets]
    target_sequences: Array  # [targets] which of the step's sequences the target is in
    target_weights: Array  # [targets]
    sequence_ids: Array  # [sequences] each sequence's number in the step
    sequence_ends: Array  # [sequences] each sequence's last node
    filler: int = 0  # inert nodes at the end
    images: tuple[Image, ...] = ()  # one for each run of negative tokens

    @classmethod
    def grow(
        cls, sequences: Sequence[tuple[int, Array, Array]], share: bool = True, images: Iterable[Image] = ()
    ) -> "Forest":
        """Builds from each sequence's number, tokens, and a flag for each token that says whether it is a target.

        Any images that the sequences hold are among `images`.
        """
        if share:
            sequences = sorted(sequences, key=lambda sequence: sequence[1].tobytes())
        capacity = sum(len(tokens) for _, tokens, _ in sequences)
        flat, positions, subtree_end = np.zeros((3, capacity), np.int64)
        path = previous = np.zeros(0, np.int64)
        targets, ends, nodes = [np.zeros((3, 0), np.int64)], [], 0
        for number, tokens, is_target in sequences:
            shared = common_prefix(previous, tokens) if share else 0
            new = np.arange(nodes, nodes + len(tokens) - shared)
            nodes += len(new)
            path, previous = np.concatenate([path[:shared], new]), tokens
            flat[new], positions[new], subtree_end[path] = tokens[shared:], np.arange(shared, len(tokens)), nodes
            before = np.flatnonzero(is_target[1:])
            targets.append(np.stack([path[before], tokens[before + 1], np.full(len(before), number)]))
            ends.append(path[-1])
        target_nodes, target_tokens, target_sequences = np.concatenate(targets, axis=1)
        return cls(
            tokens=flat[:nodes],
            positions=positions[:nodes],
            subtree_end=subtree_end[:nodes],
            target_nodes=target_nodes,
            target_tokens=target_tokens,
            target_sequences=target_sequences,
            target_weights=np.ones(len(target_nodes), np.float32),
            sequence_ids=np.array([number for number, _, _ in sequences], np.int64),
            sequence_ends=np.array(ends, np.int64),
            images=images_in(flat[:nodes], images),
        )

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def computed(self) -> int:
        """The nodes that belong to a sequence."""
        return len(self) - self.filler

    def padded(self, nodes: int) -> "Forest":
        """The same forest, ending in one-node trees that nothing sees."""
        extra = np.arange(len(self), nodes)
        return replace(
            self,
            tokens=np.concatenate([self.tokens, np.zeros_like(extra)]),
            positions=np.concatenate([self.positions, np.zeros_like(extra)]),
            subtree_end=np.concatenate([self.subtree_end, extra + 1]),
            filler=self.filler + len(extra),
        )

    def path(self, node: int) -> Array:
        """The nodes from the root down to this one."""
        return np.flatnonzero(self.subtree_end[: node + 1] > node)

    def last_seen_two_ways(self) -> Array:
        """[nodes] each node itself; but within an image, whose nodes see each other, the last of their run."""
        is_image = self.tokens < 0
        goes_on = np.append(is_image[:-1] & is_image[1:] & (np.diff(self.positions) == 1), False)[: len(self)]
        ends = np.flatnonzero(~goes_on)
        return np.repeat(ends, np.diff(ends, prepend=-1))

    def prefix_hashes(self) -> Array:
        """[nodes] a hash of the tokens from the root to each node: the same in whichever forest the node stands."""
        tokens = self.tokens.astype(np.uint64)
        own = mix(np.where(self.tokens < 0, mix(tokens), tokens) << np.uint64(32) | self.positions.astype(np.uint64))
        changes = np.append(own, np.uint64(0))
        np.subtract.at(changes, self.subtree_end, own)
        return np.cumsum(changes[:-1])


def common_prefix(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    place = (first[:length] != second[:length]).tobytes().find(1)
    return length if place < 0 else place


def mix(values: Array) -> Array:
    """SplitMix64 on unsigned 64-bit values. Unlike a library's generator, it can't change between releases."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
