"""Finds how likely some continuations are after their contexts, and computes each node of their forest once.

The continuations of one context form a tree, which is cut into branches that each score only the positions that no
earlier branch has. Contexts go to the engine in sorted order, so a prefix that they share, such as a task's few-shot
examples, is still in its cache.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from sapwood._forest import common_prefix
from sapwood._inference.engine import Engine

_CONTEXTS_PER_WAVE = 1024  # each branch has its own copy of its context's tokens, so only so many wait at once


class Continuation(NamedTuple):
    """Some tokens to be scored, and at least one token before them."""

    context: list[int]
    tokens: list[int]


class Likelihood(NamedTuple):
    """How likely a continuation is."""

    log_prob: float  # summed over its tokens
    is_greedy: bool  # whether greedy decoding would write it


@dataclass
class _Position:
    """A node of the tree whose next token is scored."""

    candidates: list[int] = field(default_factory=list)
    log_probs: dict[int, float] = field(default_factory=dict)  # by candidate
    likeliest: int = -1


class _Branch(NamedTuple):
    """A path through the tree, of which only the last positions are new."""

    context: list[int]
    following: list[int]
    new_positions: list[_Position]


def likelihoods(
    engine: Engine, continuations: Sequence[Continuation], show: Callable[[int], None] = lambda _: None
) -> list[Likelihood]:
    """Returns each continuation's likelihood. `show` is given the number that have been scored, now and then."""
    results: dict[int, Likelihood] = {}
    for wave in _waves(continuations):
        paths, branches = _grow([continuations[index] for index in wave])
        for share_done in _score(engine, branches):
            show(len(results) + int(share_done * len(wave)))
        for index, path in zip(wave, paths, strict=True):
            steps = list(zip(path, continuations[index].tokens, strict=True))
            log_prob = sum((position.log_probs[token] for position, token in steps), 0.0)
            is_greedy = all(position.likeliest == token for position, token in steps)
            results[index] = Likelihood(log_prob, is_greedy)
    return [results[index] for index in range(len(continuations))]


def _waves(continuations: Sequence[Continuation]) -> Iterator[list[int]]:
    """Yields the continuations' indices in sorted order, in lists that keep those of one context together."""
    order = sorted(range(len(continuations)), key=continuations.__getitem__)
    by_context = (list(indices) for _, indices in groupby(order, key=lambda index: continuations[index].context))
    while wave := list(islice(by_context, _CONTEXTS_PER_WAVE)):
        yield [index for indices in wave for index in indices]


def _grow(continuations: list[Continuation]) -> tuple[list[list[_Position]], list[_Branch]]:
    """Returns the positions that predict each of some sorted continuations, and branches that have each one once."""
    paths = []
    branches = []
    path: list[_Position] = []
    previous = Continuation([], [])
    for continuation in continuations:
        context, tokens = continuation
        num_shared = 0
        if context == previous.context:
            # The position that predicts the first token in which they differ is shared too.
            num_shared = common_prefix(np.array(previous.tokens), np.array(tokens)) + 1
        path = path[: min(num_shared, len(tokens))]
        new_positions = [_Position() for _ in tokens[len(path) :]]
        if new_positions:
            branches.append(_Branch(context, tokens[:-1], new_positions))
        path += new_positions
        for position, token in zip(path, tokens, strict=True):
            if token not in position.candidates:
                position.candidates.append(token)
        paths.append(path)
        previous = continuation
    return paths, branches


def _score(engine: Engine, branches: list[_Branch]) -> Iterator[float]:
    """Fills in the branches' positions. Yields the share of the branches that are done, after each engine step."""
    num_done = 0

    def count_done() -> None:
        nonlocal num_done
        num_done += 1

    sequences = []
    for context, following, positions in branches:
        candidates = [position.candidates for position in positions]
        sequences.append(engine.add_scored(context, following, candidates, count_done))
    while engine.has_work:
        engine.step()
        yield num_done / len(branches)

    for branch, sequence in zip(branches, sequences, strict=True):
        assert sequence.likeliest is not None
        scores = zip(branch.new_positions, sequence.log_probs, sequence.likeliest, strict=True)
        for position, log_probs, likeliest in scores:
            position.log_probs = dict(zip(position.candidates, log_probs, strict=True))
            position.likeliest = likeliest
