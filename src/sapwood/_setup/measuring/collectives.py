"""Times the collectives of a layout, on the ranks at hand and at the sizes that a step sends."""

import socket
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sapwood._parallel.collectives import Group
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._planner.hardware import Hardware
from sapwood._planner.timing import communication_seconds, ranks_in_a_machine
from sapwood._planner.traffic import Sent
from sapwood._runtime.world import World
from sapwood._setup.measuring.at_hand import group_at_hand
from sapwood._setup.measuring.timeline import Timeline

_SECONDS_FOR_EACH = 1.5
_MAX_MESSAGE_BYTES = 2**28  # a larger message is no faster for each byte
_CALLS = 2  # in an exchange, as `Traffic` counts them
_EXCHANGES = 4  # that are timed together, so that the ranks' uneven start counts for little


class TimedCollectives(NamedTuple):
    """The figures of each dimension of a layout whose collectives could be timed."""

    corrections: dict[str, float]  # the measured time over the modelled
    bandwidths: dict[str, float]  # GB/s that a rank sent


def time_collectives(
    traffic: Mapping[str, Sent], layout: ParallelDims, planned: Hardware, world: World
) -> TimedCollectives:
    """Times each dimension of a step's `traffic`, in all its process groups at once. Every rank calls it.

    A group that is larger than the ranks at hand is timed on fewer, unless only the whole one leaves a machine.
    """
    machines = world.all_gather_object(socket.gethostname())
    hardware = replace(planned, per_machine=machines.count(machines[0]))
    timed = TimedCollectives({}, {})
    for dimension, sent in sorted(traffic.items()):
        planned_ranks, stride = layout.group(dimension)
        ranks = group_at_hand(planned_ranks, stride, world.size)
        leaves_machine = ranks_in_a_machine(ranks, stride, hardware) < ranks
        would_leave_machine = ranks_in_a_machine(planned_ranks, stride, planned) < planned_ranks
        if ranks == 1 or leaves_machine != would_leave_machine:
            continue

        message_bytes = min(sent.bytes / sent.calls / _share_sent(dimension, planned_ranks), _MAX_MESSAGE_BYTES)
        message = torch.zeros(ranks, max(round(message_bytes / ranks / 4), 1), device=world.device)
        seconds = _seconds_of_an_exchange(dimension, message, stride, world)
        exchanged = Sent(_CALLS * message.nbytes * _share_sent(dimension, ranks), _CALLS)
        timed.corrections[dimension] = seconds / communication_seconds(dimension, exchanged, ranks, stride, hardware)
        timed.bandwidths[dimension] = exchanged.bytes / seconds / 1e9
    return timed


def _share_sent(dimension: str, ranks: int) -> float:
    """Returns the fraction of a message that a rank sends in one call."""
    return 1 if dimension == "pipeline" else (ranks - 1) / ranks


def _seconds_of_an_exchange(dimension: str, message: Tensor, stride: int, world: World) -> float:
    """Times the exchange of `message`, [ranks, values], in process groups whose ranks lie `stride` apart."""
    ranks = len(message)
    members = np.arange(world.size).reshape(-1, ranks, stride).swapaxes(1, 2).reshape(-1, ranks)
    group, _ = dist.new_subgroups_by_enumeration(members.tolist())
    exchange = partial(_EXCHANGE_BY_DIMENSION.get(dimension, _gather_and_scatter), message, group)
    timeline = Timeline(world)

    def work() -> None:
        timeline.begin("exchange", 1 / _EXCHANGES)
        for _ in range(_EXCHANGES):
            exchange()

    seconds = timeline.medians(work, _SECONDS_FOR_EACH)["exchange"]
    dist.destroy_process_group(group)  # whose buffers the blocks may need
    return seconds


def _gather_and_scatter(message: Tensor, group: Any) -> None:
    Group(group).all_gather(message[:1])
    Group(group).reduce_scatter(message)


def _all_reduce(message: Tensor, group: Any) -> None:
    dist.all_reduce(message, group=group)


def _all_to_all_and_back(message: Tensor, group: Any) -> None:
    Group(group).all_to_all(Group(group).all_to_all(message))


def _send_on_and_back(message: Tensor, group: Any) -> None:
    members = dist.get_process_group_ranks(group)
    received = torch.empty_like(message)
    for direction in (1, -1):
        send = dist.P2POp(dist.isend, message, members[(group.rank() + direction) % len(members)], group)
        receive = dist.P2POp(dist.irecv, received, members[(group.rank() - direction) % len(members)], group)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()


_EXCHANGE_BY_DIMENSION = {"replicas": _all_reduce, "expert": _all_to_all_and_back, "pipeline": _send_on_and_back}
