"""Measures the steps that a run takes. Their order is a function of the data and the seed, so it is known beforehand.

A forest is a microbatch in which equal prefixes are merged, and a node is one of its tokens. The lengths of the
examples come from the token store's index. Only a few steps are read, to see what prefixes they share.
"""

from statistics import median
from typing import NamedTuple

import numpy as np

from sapwood._config.schema import Config
from sapwood._data.batching.batches import StoredBatches
from sapwood._data.batching.packer import ForestPacker
from sapwood._data.batching.sampler import Entry
from sapwood._data.examples import Example
from sapwood._planner.step_sizes import StepSize

_MAX_EXAMPLES_SCANNED = 100_000
_MAX_EXAMPLES_READ = 256  # of one step
_STEPS_READ = 8  # of the largest, besides the first
# What sharing saves in a step that isn't read, relative to the least and the most that it saves in those that are.
_LEAST_SAVED_IF_UNREAD = 0.8
_MOST_SAVED_IF_UNREAD = 1.5
_GROWTH_IF_UNSCANNED = 1.1  # a later step may be this much larger than any that was scanned


class Sharing(NamedTuple):
    """What is left of a step when equal prefixes are merged."""

    computed: float  # the fraction of its tokens that are nodes
    computed_alone: float  # the same, if no example shared anything with another
    largest: float  # the nodes of the example that has the most, over the tokens of the one that has the most
    predicting: float  # the fraction of its nodes that have targets
    attended: float  # the length of a lone sequence whose tokens attend to as many keys as its nodes do


class ScannedSteps(NamedTuple):
    """The sizes of a run's steps, and what a usual one shares."""

    sizes: list[StepSize]
    usual: Sharing


def scan_steps(batches: StoredBatches, config: Config, unseen_length: int = 0) -> ScannedSteps:
    """Returns the sizes of a run's steps, with a bound on any that can't be scanned.

    Those are the later steps of a long run, and all of a branch's, which start at another position in the data. The
    scan starts at the first step even if the run resumes, so that every start of a run makes the same plan.
    If the batches come from only a sample of the data, `unseen_length` is that of the longest example in the rest.
    """
    steps = _first_steps(batches)
    by_tokens = sorted(range(len(steps)), key=lambda number: _tokens_in(steps[number]), reverse=True)
    read = {}
    for number in {0, *by_tokens[:_STEPS_READ]}:
        examples = batches.sampler.read(steps[number][:_MAX_EXAMPLES_READ])
        read[number] = sharing_in(examples, config.batch.share_prefixes)
    saved = [1 - sharing.computed for sharing in read.values()]
    least_saved = min(saved) * _LEAST_SAVED_IF_UNREAD
    most_saved = min(max(saved) * _MOST_SAVED_IF_UNREAD, 1)

    sizes = []
    for number, step in enumerate(steps):
        tokens = _tokens_in(step)
        largest = max(entry.tokens for entry in step)
        if sharing := read.get(number):
            sizes.append(StepSize(len(step), round(tokens * sharing.computed), round(largest * sharing.largest)))
        else:
            slack = round(tokens * (most_saved - least_saved))
            sizes.append(StepSize(len(step), round(tokens * (1 - least_saved)), largest, slack))
    if config.resume_from or unseen_length or len(steps) < batches.total:
        largest_in_data = max(unseen_length, *(dataset.totals.largest for dataset in batches.sampler.datasets))
        sizes.append(_bound_on_unscanned(sizes, largest_in_data, config))
    return ScannedSteps(sizes, read[0])


def sharing_in(examples: list[Example], share_prefixes: bool) -> Sharing:
    """Returns what is left of these examples in one forest."""
    (forest,) = ForestPacker(2**62, share_prefixes).forests(examples)
    tokens = list(map(len, examples))
    nodes_alone = [example.most_nodes for example in examples] if share_prefixes else tokens
    return Sharing(
        computed=len(forest) / sum(tokens),
        computed_alone=sum(nodes_alone) / sum(tokens),
        largest=max(nodes_alone) / max(tokens),
        predicting=len(np.unique(forest.target_nodes)) / len(forest),
        attended=2 * float(forest.positions.mean()) + 1,
    )


def _tokens_in(step: list[Entry]) -> int:
    return sum(entry.tokens for entry in step)


def _first_steps(batches: StoredBatches) -> list[list[Entry]]:
    """Returns all of a run's steps, or as many of the first as can be scanned quickly."""
    steps = []
    examples = 0
    for step in batches.entries():
        steps.append(step)
        examples += len(step)
        if examples > _MAX_EXAMPLES_SCANNED:
            break
    return steps


def _bound_on_unscanned(scanned: list[StepSize], largest_in_data: int, config: Config) -> StepSize:
    """Returns a size that stands for any step that wasn't scanned, which may have the data's largest example."""
    examples = max(size.examples for size in scanned)
    nodes = [size.nodes for size in scanned]
    if config.batch.tokens:
        bound: float = config.batch.tokens + largest_in_data
    elif config.data.shuffle:
        bound = max(_GROWTH_IF_UNSCANNED * max(nodes), median(nodes) + largest_in_data)
    else:  # the file may be sorted by length
        bound = examples * largest_in_data
    max_nodes = min(round(bound), examples * largest_in_data)
    min_nodes = min(size.nodes - size.slack for size in scanned)
    return StepSize(examples, max_nodes, largest_in_data, slack=max_nodes - min_nodes)
