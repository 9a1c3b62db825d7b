"""Lists the communicators that a layout needs, and the collectives that each will carry.

A communicator is what NCCL keeps on every GPU of a process group, from the group's first collective on. Each takes
much memory, so the dimensions of a layout that group the same ranks share one.
"""

from functools import cache
from typing import NamedTuple

from sapwood._plan.parallel_dims import ParallelDims


class Grouping(NamedTuple):
    """One way to divide the ranks into process groups."""

    size: int
    stride: int  # between the ranks of a group
    # A pipeline's messages have groups of their own. gloo counts a send as a collective, so ranks that send unevenly
    # would seem to be stuck in any group that is watched.
    is_for_messages: bool = False


class Communicator(NamedTuple):
    """A rank's process group in one grouping, with the names of the collectives that it carries."""

    grouping: Grouping
    collectives: tuple[str, ...]


def grouping_of(layout: ParallelDims, dimension: str) -> Grouping:
    """Returns how one of a layout's dimensions groups the ranks.

    Besides those of `ParallelDims.group`, a dimension may be the `world`, a pipeline's `stage`, its two `ends`, or
    its `messages`.
    """
    if dimension == "world":
        size, stride = layout.devices, 1
    elif dimension == "stage":
        size, stride = layout.ranks_per_stage, 1
    elif dimension == "ends":
        size, stride = min(layout.pipeline, 2), (layout.pipeline - 1) * layout.ranks_per_stage
    else:
        size, stride = layout.group("pipeline" if dimension == "messages" else dimension)
    if size == 1:
        return Grouping(1, 1)
    return Grouping(size, stride, is_for_messages=dimension == "messages")


@cache
def communicators_of(
    layout: ParallelDims, has_scans: bool, trains_tied_weights: bool, trains_tower: bool, may_generate: bool
) -> tuple[Communicator, ...]:
    """Returns the communicators that training uses. A rank in the middle of a pipeline lacks that of the two ends."""
    within_a_forest = ["all_gather", "reduce_scatter", "all_reduce"]
    if has_scans:  # a recurrence needs all the tokens, so ranks trade them for heads
        within_a_forest.append("all_to_all")
    by_dimension = {
        "world": ["all_gather", "all_reduce"],
        "shards": ["all_gather", "reduce_scatter"],
        "replicas": ["all_reduce"],
        "tensor": within_a_forest,
        "context": within_a_forest,
        "messages": ["all_reduce", "send_and_receive"],  # NCCL needs every rank in a group's first call
    }
    if layout.expert > 1:
        by_dimension["expert"] = ["all_gather", "all_to_all"]
        by_dimension["expert_shards"] = ["all_gather", "reduce_scatter"]
    if may_generate:  # from whole weights, which each stage sends to the others
        by_dimension["pipeline"] = ["broadcast"]
    if trains_tied_weights:
        by_dimension["ends"] = ["all_reduce"]
    if trains_tower:
        by_dimension["stage"] = ["all_reduce"]

    by_grouping: dict[Grouping, set[str]] = {}
    for dimension, collectives in by_dimension.items():
        grouping = grouping_of(layout, dimension)
        if grouping.size > 1:
            by_grouping.setdefault(grouping, set()).update(collectives)
    return tuple(Communicator(grouping, tuple(sorted(names))) for grouping, names in by_grouping.items())
