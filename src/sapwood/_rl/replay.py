"""Settles which experts training replays, where a step's episodes share a prefix and have recorded different ones.

That happens when the engine has computed the prefix twice, with other rounding. A microbatch holds a shared prefix
once, so without one answer for the whole step, the gradient would depend on how the step is split into microbatches.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sapwood._data.examples import Example
from sapwood._forest import Array, Forest


def with_settled_experts(examples: list[Example], records: Sequence[Array | None]) -> list[Example]:
    """Returns a step's examples, with the same experts for a token wherever it has the same tokens before it.

    They are those of the first sequence that sampled its next token there, or else of the first that has any.
    `records` has the experts of each of the examples' sequences, if any were recorded.
    """
    recorded = {number: experts for number, experts in enumerate(records) if experts is not None}
    if not recorded:
        return examples
    sequences = [sequence for example in examples for sequence in example.sequences()]
    images = [image for example in examples for image in example.images]
    forest = Forest.grow([(number, *sequence) for number, sequence in enumerate(sequences)], images=images)
    paths = forest.sequence_paths()

    first_record = next(iter(recorded.values()))
    by_node = np.zeros((len(forest), *first_record.shape[1:]), first_record.dtype)
    priorities = np.zeros(len(forest), int)  # of the record that each node has: 0 for none, and 2 if it sampled
    for number, experts in recorded.items():
        _, is_target = sequences[number]
        nodes = paths[number][: len(experts)]
        priority = 1 + is_target[1 : len(experts) + 1]
        wins = priority > priorities[nodes]
        by_node[nodes[wins]] = experts[wins]
        priorities[nodes[wins]] = priority[wins]

    settled = (by_node[path[priorities[path] > 0]] for _, path in sorted(paths.items()))
    return [replace(example, experts=tuple(next(settled) for _ in example.sequences())) for example in examples]
