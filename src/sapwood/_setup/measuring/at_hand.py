"""Says how much of a planned cluster the devices at hand can stand for."""

import math

from sapwood._errors import Refused
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.hardware import Hardware, is_same_gpu


def refuse_other_hardware(named: Hardware, at_hand: Hardware) -> None:
    """Refuses to measure for GPUs of another kind than this machine has."""
    if at_hand.kind != "cuda" or not is_same_gpu(named.name, at_hand.name):
        here = "no GPU" if at_hand.kind == "cpu" else f"the {at_hand.name}"
        raise Refused(
            f"--measure times the hardware at hand, but --gpu names the {named.name}, and this machine has {here}. "
            f"Run it on a machine with at least one {named.name}, or leave out one of the two options."
        )


def layout_at_hand(layout: ParallelDims, devices: int) -> ParallelDims:
    """Returns the layout on so many devices in which a block is divided most nearly as it is in the run's.

    It has no pipeline: a pipeline's ranks become replicas, each of which times every kind of block.
    """
    tensor = math.gcd(layout.tensor, devices)
    context = math.gcd(layout.context, devices // tensor)
    data_ranks = devices // (tensor * context)
    shards = math.gcd(layout.shards, data_ranks)
    expert = math.gcd(layout.expert, shards * context * tensor)
    return ParallelDims(data_ranks // shards, shards, context, tensor, expert=expert)


def group_at_hand(ranks: int, stride: int, devices: int) -> int:
    """Returns how many of a process group's ranks, which lie `stride` apart, so many devices can have."""
    if devices % stride:
        return 1
    return math.gcd(ranks, devices // stride)
