"""What the planner needs to know about the data, and the forests that a plan makes of it.

A forest is a microbatch in which equal prefixes are merged, and a node is one of its tokens. A node predicts if it has
a target, which is a next token that the loss counts.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sapwood._plan.plan import Plan
from sapwood._planner.sampling import SamplingLoad
from sapwood._planner.step_sizes import StepSize, StepSizes

_NEARLY_EQUAL = 0.98  # examples count as equally long if their mean is this much of the longest
_ROUNDING = 1e-9  # so that a count which is whole but for floating point is taken as whole


class ImageLoad(NamedTuple):
    """How much of the data is images."""

    share: float = 0.0  # the fraction of all tokens that are images'
    largest: int = 0  # tokens in the largest image


class ForestLoad(NamedTuple):
    """The largest forest of some steps, and how many forests those have on a device."""

    nodes: int
    longest: int
    predicting: float = 1.0  # the fraction of its nodes that have targets
    forests: int = 2
    images: ImageLoad = ImageLoad()
    has_backward: bool = True  # or else it is only scored, as in an evaluation


class SampledStep(NamedTuple):
    """What is generated for a usual step of a run that trains on its own samples, on all devices together."""

    episodes: int
    prompt_tokens: float  # in all, after prefixes are shared
    new_tokens: int  # in each episode, with its tools' results
    draws: int = 1  # how many times that much is sampled


class Passes(NamedTuple):
    """How many times a step's nodes go through a model."""

    updates: int = 1  # forward and backward
    policy: float = 0  # forward only, through the model that trains or a reference in its place
    frozen: float = 0  # forward only, through a teacher or a frozen copy


class Assumption(NamedTuple):
    """A length that the plan had to assume."""

    name: str
    tokens: int
    setting: str  # that changes it, if any does


@dataclass(frozen=True)
class Workload:
    """The sizes of a run's steps. Memory is planned for the largest step, and time for a usual one."""

    longest: int  # the most tokens that must share a forest, in all of the data
    sizes: StepSizes  # of the steps that the run takes
    examples: float  # in a usual step
    mean_length: float  # tokens in an example
    attended: float  # the length of a lone sequence whose tokens attend to as many keys as a usual node does
    steps: int | None
    sequences: int = 1  # that must share a forest, which is two for preference pairs
    computed: float = 1.0  # the fraction of tokens that is left after prefixes are shared
    computed_alone: float = 1.0  # the same for an example on its own, which is less only for a pair
    usual_predicting: float = 1.0  # the fraction of nodes that have targets
    images: ImageLoad = field(default_factory=ImageLoad)
    scored: StepSize | None = None  # the largest batch that runs without a backward pass
    added_forests: int = 0  # that a step has before its examples', for `retain`
    sampling: SamplingLoad | None = None  # on all devices together
    sampled_step: SampledStep | None = None
    logit_copies: int = 1  # how many copies of each chunk of logits the objective holds
    passes: Passes = field(default_factory=Passes)
    assumed: tuple[Assumption, ...] = ()

    def cut_to(self, max_length: int) -> "Workload":
        """Returns the workload with no sequence longer than this."""
        max_tokens = self.sequences * max_length

        def cut(size: StepSize) -> StepSize:
            nodes = min(size.nodes, size.examples * max_tokens)
            return size._replace(nodes=nodes, largest=min(size.largest, max_tokens))

        return replace(
            self,
            longest=min(self.longest, max_tokens),
            sizes=StepSizes(map(cut, self.sizes.sizes)),
            mean_length=min(self.mean_length, max_tokens),
            attended=min(self.attended, max_length),
            scored=self.scored and cut(self.scored),
        )

    @property
    def longest_trained(self) -> int:
        """The most nodes that must share a forest in the steps that the run takes."""
        return min(int(self.sizes.largest.max()), self.longest)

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
        example_nodes = self.mean_length * self.computed
        # The prefix that an example shares with others is computed again in each forest.
        prefix = self.mean_length * max(self.computed_alone - self.computed, 0)
        examples_per_forest = (plan.micro_tokens - prefix) / example_nodes
        if self.mean_length >= _NEARLY_EQUAL * self.longest:  # no shorter example fills up a forest
            examples_per_forest = math.floor(examples_per_forest + _ROUNDING)
        forests = math.ceil(examples / max(examples_per_forest, 1) - _ROUNDING)
        # The step's nodes have the prefix once already, so each rank has a share of that one.
        repeats = forests - 1 / plan.layout.dp_size
        nodes = max((examples * example_nodes + repeats * prefix) / forests, example_nodes + prefix)
        return forests, nodes

    def forest_loads(self, plan: Plan) -> list[ForestLoad]:
        """Returns the few forests of which one needs the most memory. The first is the largest that trains."""
        predicting = min(2 * self.usual_predicting, 1)
        loads = []
        for nodes, forests in self.sizes.fullest_splits(plan.micro_tokens, plan.layout.dp_size, self.longest):
            longest = min(self.longest_trained, nodes)
            loads.append(ForestLoad(nodes, longest, predicting, forests + self.added_forests, self.images))
        if self.scored:
            nodes = max(min(plan.micro_tokens, self.scored.nodes), self.scored.largest)
            if nodes > loads[0].nodes:
                loads.append(ForestLoad(nodes, self.scored.largest, predicting, 1, self.images, has_backward=False))
        return loads

    def largest_forests(self, plan: Plan) -> ForestLoad:
        """Returns the largest forest that trains."""
        return self.forest_loads(plan)[0]
