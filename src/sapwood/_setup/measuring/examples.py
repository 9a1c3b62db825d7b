"""Chooses the examples that a probe is timed on: one usual microbatch of the run's busiest rank.

A forest is a microbatch in which equal prefixes are merged, and a node is one of its tokens.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sapwood._data.batching.packer import ForestPacker
from sapwood._data.examples import STARTS_REPLY, STARTS_SEQUENCE, Example
from sapwood._forest import Forest
from sapwood._models.costs import Flops

_MAX_STEPS_READ = 32
_MAX_TOKENS_READ = 2**21
_MIN_THINNING = 2  # an example that is less than this many times too long is timed whole


class UsualForest(NamedTuple):
    """The examples of one forest, and the size of the steps that it stands for."""

    examples: list[Example]
    rank_flops: float  # of a step's forests on its busiest rank, for each token of the whole step


def usual_forest(steps: Iterable[list[Example]], packer: ForestPacker, flops: Flops) -> UsualForest:
    """Returns the first forest of the most usual of a run's first steps. `packer` is that of the first rank."""
    examples_by_step = []
    flops_by_step = []
    tokens = 0
    for examples in steps:
        forests = packer.forests(examples)  # the first rank is dealt the costliest
        examples_by_step.append(_examples_in(forests[0], examples))
        flops_by_step.append(sum(map(flops.of_forest, forests)))
        tokens += sum(map(len, examples))
        if len(examples_by_step) == _MAX_STEPS_READ or tokens > _MAX_TOKENS_READ:
            break
    most_usual = np.abs(np.array(flops_by_step) - np.mean(flops_by_step)).argmin()
    return UsualForest(examples_by_step[most_usual], sum(flops_by_step) / tokens)


def _examples_in(forest: Forest, examples: Sequence[Example]) -> list[Example]:
    """Returns those of a step's examples that have a sequence in one of its forests."""
    sequence_ends = np.cumsum([len(example.sequences()) for example in examples])
    numbers = np.unique(np.searchsorted(sequence_ends, forest.sequence_ids, side="right"))
    return [examples[number] for number in numbers]


def within(
    max_flops: float, examples: list[Example], flops: Flops, shares_prefixes: bool
) -> tuple[list[Example], bool]:
    """Returns as many of the examples as cost about `max_flops`, and whether even one had to be made shorter."""

    def excess(candidates: list[Example]) -> float:
        (forest,) = ForestPacker(2**62, shares_prefixes).forests(candidates)
        return flops.of_forest(forest) / max_flops

    examples = examples[: math.ceil(len(examples) / excess(examples))]
    stride = int(excess(examples))
    if stride < _MIN_THINNING:
        return examples, False
    return [thinned(example, stride) for example in examples], True


def thinned(example: Example, stride: int) -> Example:
    """Returns an example with one token in `stride`, and so with the same share of targets and of shared prefixes."""
    sequences = np.split(example.packed, np.flatnonzero(example.packed & STARTS_SEQUENCE))
    kept = []
    for packed in sequences:
        is_kept = (packed & STARTS_REPLY) != 0
        is_kept[::stride] = True
        is_kept[-1] = True  # which may be the only target
        kept.append(packed[is_kept])
    return replace(example, packed=np.concatenate(kept))
