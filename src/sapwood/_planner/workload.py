"""What the planner needs to know about the data, and the forests that a plan makes of it.

A forest is a microbatch in which equal prefixes are merged, and a node is one of its tokens. A node predicts if it has
a target, which is a next token that the loss counts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from sapwood._plan.plan import Plan
from sapwood._planner.sampling import SamplingLoad


class ImageLoad(NamedTuple):
    """How much of the data is images."""

    share: float = 0.0  # the fraction of all tokens that are images'
    largest: int = 0  # tokens in the largest image


class ForestLoad(NamedTuple):
    """The largest forest that the data can make, and how many forests a step may have on a device."""

    nodes: int
    longest: int
    predicting: float = 1.0  # the fraction of its nodes that have targets
    forests: int = 2
    images: ImageLoad = ImageLoad()


class SampledStep(NamedTuple):
    """What is generated for a usual step of a run that trains on its own samples, on all devices together."""

    episodes: int
    prompt_tokens: float  # in all, after prefixes are shared
    new_tokens: int  # in each episode, with its tools' results
    draws: int = 1  # how many times that much is sampled
    assumption: str = ""  # how the lengths were guessed, where the user's code decides them


@dataclass(frozen=True)
class Workload:
    """The sizes of a run's steps. Memory is planned for the largest step, and time for a usual one."""

    longest: int  # the most tokens that must share a forest
    step_nodes: int  # nodes in the largest step, after prefixes are shared
    examples: float  # in a usual step
    mean_length: float  # tokens in an example
    steps: int | None
    computed: float = 1.0  # the fraction of tokens that is left after prefixes are shared
    usual_predicting: float = 1.0  # the fraction of nodes that have targets
    images: ImageLoad = field(default_factory=ImageLoad)
    sampling: SamplingLoad | None = None  # on all devices together
    sampled_step: SampledStep | None = None
    logit_copies: int = 1  # how many copies of each chunk of logits the objective holds
    other_bytes: Callable[[Plan, ForestLoad], float] = lambda *_: 0  # on a device, for models that don't train

    @classmethod
    def of_full_rows(cls, length: int, examples: int, steps: int | None = None) -> "Workload":
        """Returns the workload of examples that all have this length and share no prefixes."""
        return cls(longest=length, step_nodes=examples * length, examples=examples, mean_length=length, steps=steps)

    @property
    def usual_length(self) -> int:
        """The mean length of an example, as a whole number of tokens between one and `longest`."""
        return max(round(min(self.mean_length, self.longest)), 1)

    @property
    def usual_tokens(self) -> float:
        """The tokens in a usual step."""
        return self.examples * self.mean_length

    def usual_forests(self, plan: Plan) -> tuple[int, float]:
        """Returns how many forests the busiest rank has in a usual step, and the nodes in each."""
        examples = math.ceil(self.examples / plan.layout.dp_size)
        nodes = max(examples * self.computed, 1) * self.mean_length  # no rank can take less than one example
        if self.mean_length == self.longest and self.computed == 1:
            examples_per_forest = max(plan.micro_tokens // self.longest, 1)
            forests = math.ceil(examples / examples_per_forest)
        else:
            max_forests = math.ceil(examples * self.mean_length / self.usual_length)
            forests = min(math.ceil(nodes / plan.micro_tokens), max_forests)
        return forests, nodes / forests

    def largest_forests(self, plan: Plan) -> ForestLoad:
        """Returns the forests that a rank must have memory for."""
        rank_nodes = -(-self.step_nodes // plan.layout.dp_size)
        if self.mean_length == self.longest:
            rank_nodes = -(-rank_nodes // self.longest) * self.longest  # rounded up to whole examples
        else:
            rank_nodes = min(rank_nodes + self.longest, self.step_nodes)
        nodes = max(min(plan.micro_tokens, rank_nodes), self.longest)

        in_largest_step = -(-rank_nodes // plan.micro_tokens) if rank_nodes > nodes else 1
        in_usual_step, _ = self.usual_forests(plan)
        forests = max(in_largest_step, in_usual_step)
        predicting = min(2 * self.usual_predicting, 1)
        return ForestLoad(nodes, self.longest, predicting, forests, self.images)
