"""The forest: a microbatch of sequences with equal prefixes merged, laid flat in depth-first order.

    sequences      S S a b      S S a c      S S d      x y
    tokens         S S a b c d x y
    positions      0 1 2 3 3 2 0 1
    subtree_end    6 6 5 4 5 6 8 8

A node is one token of the merged trees. Query `q` sees key `k` exactly when `k <= q < subtree_end[k]`.
A target is a token that is trained on, and filler is padding at the end, which no other node sees.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood._image import Image, images_in

Array = NDArray[Any]

NOT_RECORDED = -1  # in place of a recorded expert, at a node whose router is to choose for itself


@dataclass(frozen=True)
class Forest:
    """A microbatch, as trees of tokens in depth-first order. It may be empty, and may end in filler."""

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
    experts: Array | None = None  # [nodes, moe_layers, top_k] those that the nodes go to, if sampling's are replayed

    @classmethod
    def grow(
        cls, sequences: Sequence[tuple[int, Array, Array]], share: bool = True, images: Iterable[Image] = ()
    ) -> "Forest":
        """Builds a forest from each sequence's number, its tokens, and whether each token is a target.

        Equal prefixes are merged if `share` is set. `images` must include all the images that the sequences hold.
        """
        if share:
            sequences = sorted(sequences, key=lambda sequence: sequence[1].tobytes())
        capacity = sum(len(tokens) for _, tokens, _ in sequences)
        node_tokens, positions, subtree_end = np.zeros((3, capacity), np.int64)
        num_nodes = 0
        path = np.zeros(0, np.int64)  # the nodes of the latest sequence
        previous_tokens = np.zeros(0, np.int64)
        targets = [np.zeros((3, 0), np.int64)]
        ends = []
        for number, tokens, is_target in sequences:
            num_shared = common_prefix(previous_tokens, tokens) if share else 0
            new_nodes = np.arange(num_nodes, num_nodes + len(tokens) - num_shared)
            num_nodes += len(new_nodes)
            path = np.concatenate([path[:num_shared], new_nodes])
            previous_tokens = tokens

            node_tokens[new_nodes] = tokens[num_shared:]
            positions[new_nodes] = np.arange(num_shared, len(tokens))
            subtree_end[path] = num_nodes

            predicting = np.flatnonzero(is_target[1:])  # each target is predicted by the position before it
            targets.append(np.stack([path[predicting], tokens[predicting + 1], np.full(len(predicting), number)]))
            ends.append(path[-1])
        target_nodes, target_tokens, target_sequences = np.concatenate(targets, axis=1)
        return cls(
            tokens=node_tokens[:num_nodes],
            positions=positions[:num_nodes],
            subtree_end=subtree_end[:num_nodes],
            target_nodes=target_nodes,
            target_tokens=target_tokens,
            target_sequences=target_sequences,
            target_weights=np.ones(len(target_nodes), np.float32),
            sequence_ids=np.array([number for number, _, _ in sequences], np.int64),
            sequence_ends=np.array(ends, np.int64),
            images=images_in(node_tokens[:num_nodes], images),
        )

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def computed(self) -> int:
        """The number of nodes that belong to a sequence, and so aren't filler."""
        return len(self) - self.filler

    def padded(self, nodes: int) -> "Forest":
        """Returns the forest padded to `nodes` nodes with filler: one-node trees that nothing sees."""
        extra = np.arange(len(self), nodes)
        experts = self.experts
        if experts is not None:
            experts = np.pad(experts, [(0, len(extra)), (0, 0), (0, 0)], constant_values=NOT_RECORDED)
        return replace(
            self,
            tokens=np.concatenate([self.tokens, np.zeros_like(extra)]),
            positions=np.concatenate([self.positions, np.zeros_like(extra)]),
            subtree_end=np.concatenate([self.subtree_end, extra + 1]),
            filler=self.filler + len(extra),
            experts=experts,
        )

    def with_experts(self, recorded: Sequence[Array]) -> "Forest":
        """Returns the forest with the experts that were recorded for the first tokens of each of the step's sequences.

        Each record is [tokens, moe_layers, top_k]. Sequences must agree on the nodes that they share.
        """
        by_node = np.full((len(self), *recorded[0].shape[1:]), NOT_RECORDED, np.int16)
        for number, path in self.sequence_paths().items():
            by_node[path[: len(recorded[number])]] = recorded[number]
        return replace(self, experts=by_node)

    def sequence_paths(self) -> dict[int, Array]:
        """Returns each sequence's nodes from its root down, by its number in the step."""
        paths = {}
        path = np.zeros(0, np.int64)
        first_new_node = 0
        for number, end in zip(self.sequence_ids.tolist(), self.sequence_ends.tolist(), strict=True):
            new_nodes = np.arange(first_new_node, end + 1)
            num_shared = self.positions[end] + 1 - len(new_nodes)
            path = np.concatenate([path[:num_shared], new_nodes])
            paths[number] = path
            first_new_node = end + 1
        return paths

    def path(self, node: int) -> Array:
        """Returns the nodes from the root down to `node`."""
        return np.flatnonzero(self.subtree_end[: node + 1] > node)

    def last_seen_two_ways(self) -> Array:
        """Returns the last node that each node sees, if attention is bidirectional within an image: [nodes].

        For a node of text that is the node itself. For a node of an image it is the last node of its run.
        """
        is_image = self.tokens < 0
        continues_image = is_image[:-1] & is_image[1:] & (np.diff(self.positions) == 1)
        sees_next_node = np.append(continues_image, False)[: len(self)]
        ends = np.flatnonzero(~sees_next_node)
        return np.repeat(ends, np.diff(ends, prepend=-1))

    def prefix_hashes(self) -> Array:
        """Returns a hash of the tokens from the root to each node, which is the same in any forest: [nodes]."""
        tokens = self.tokens.astype(np.uint64)
        token_bits = np.where(self.tokens < 0, mix(tokens), tokens)
        node_hashes = mix((token_bits << np.uint64(32)) | self.positions.astype(np.uint64))
        # A node's hash joins the running sum at the node and leaves it after its subtree, so each sum is over a path.
        changes = np.append(node_hashes, np.uint64(0))
        np.subtract.at(changes, self.subtree_end, node_hashes)
        return np.cumsum(changes[:-1])


def common_prefix(first: Array, second: Array) -> int:
    """Returns the length of the longest prefix that the two arrays share."""
    length = min(len(first), len(second))
    first_difference = (first[:length] != second[:length]).tobytes().find(1)
    return length if first_difference < 0 else first_difference


def mix(values: Array) -> Array:
    """Hashes unsigned 64-bit values with SplitMix64, which, unlike a library's generator, never changes."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
