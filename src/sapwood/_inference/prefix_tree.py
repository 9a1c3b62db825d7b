"""A radix tree of the token sequences whose keys and values are cached, so that a later sequence can reuse them.

A "slot" is a token's place in the KV cache. A sequence locks the path that it uses, and only idle nodes, which no
sequence has locked, are evicted.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from sapwood._forest import Array, common_prefix


def _no_values() -> Array:
    return np.zeros(0, np.int64)


@dataclass(eq=False)
class Prefix:
    """A node of the tree: an unbranched run of tokens. It stands for the prefix that ends with them."""

    parent: "Prefix | None" = None  # None for a root, which has no tokens
    tokens: Array = field(default_factory=_no_values)
    slots: Array = field(default_factory=_no_values)
    length: int = 0  # of the whole prefix
    locks: int = 0
    children: dict[int, "Prefix"] = field(default_factory=dict)  # by their first tokens

    def upwards(self) -> Iterator["Prefix"]:
        """Yields this node and its ancestors, without the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent

    def all_slots(self) -> Array:
        """Returns the slots of the whole prefix."""
        runs = [node.slots for node in self.upwards()]
        return np.concatenate([_no_values(), *reversed(runs)])


class PrefixTree:
    """Finds, adds and evicts cached prefixes. They may lie under several roots, one for each set of weights."""

    def __init__(self) -> None:
        # The least recently used comes first. A node is unlocked before its parent, so the first is always a leaf.
        self._idle: dict[Prefix, None] = {}
        self.idle_tokens = 0

    def match(self, start: Prefix, tokens: Array) -> Prefix:
        """Returns the longest cached prefix of `tokens`, and locks the path to it.

        `start` is a prefix of the tokens that the caller has locked already, or a root.
        """
        node = start
        while node.length < len(tokens):
            child = node.children.get(int(tokens[node.length]))
            if child is None:
                break
            shared = common_prefix(child.tokens, tokens[node.length :])
            node = child if shared == len(child.tokens) else self._split(child, shared)
            if node in self._idle:
                del self._idle[node]
                self.idle_tokens -= len(node.tokens)
            node.locks += 1
        return node

    def _split(self, node: Prefix, count: int) -> Prefix:
        """Moves a node's first `count` tokens to a new parent, and returns that. The caller must lock it."""
        assert node.parent
        length = node.parent.length + count
        upper = Prefix(node.parent, node.tokens[:count].copy(), node.slots[:count].copy(), length, node.locks)
        node.parent.children[int(node.tokens[0])] = upper
        upper.children[int(node.tokens[count])] = node
        node.parent = upper
        node.tokens = node.tokens[count:]
        node.slots = node.slots[count:]
        if node in self._idle:
            self._idle[upper] = None
        return upper

    def insert(self, start: Prefix, tokens: Array, slots: Array) -> Prefix:
        """Does what `match` does, and adds the rest of the tokens. The tree then owns the slots of those."""
        node = self.match(start, tokens)
        if node.length == len(tokens):
            return node
        added = slice(node.length, len(tokens))
        leaf = Prefix(node, tokens[added].copy(), slots[added].copy(), len(tokens), locks=1)
        node.children[int(leaf.tokens[0])] = leaf
        return leaf

    def unlock(self, prefix: Prefix, kept: Prefix | None = None) -> None:
        """Gives up a lock on the path to a prefix, apart from the path to its ancestor `kept`."""
        for node in prefix.upwards():
            if node is kept:
                break
            node.locks -= 1
            if not node.locks:
                self._idle[node] = None
                self.idle_tokens += len(node.tokens)

    def evict(self) -> Prefix:
        """Removes and returns the idle node that was used least recently. There must be one."""
        node = next(iter(self._idle))
        assert node.parent and not node.children
        del self._idle[node]
        del node.parent.children[int(node.tokens[0])]
        self.idle_tokens -= len(node.tokens)
        return node
