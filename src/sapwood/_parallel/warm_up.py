"""Runs each kind of collective once on each process group, so that NCCL takes its memory before the weights do.

NCCL makes a communicator at a group's first collective, and adds buffers as each algorithm and each peer is first used.
Left to a step, that happens when PyTorch's allocator holds the most.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sapwood._parallel.collectives import Group
from sapwood._parallel.mesh import Mesh
from sapwood._plan.communicators import Communicator

_MESSAGE_BYTES = (2**10, 2**20, 2**26)  # NCCL chooses its algorithm by a message's size


def warm_up(mesh: Mesh, communicators: Iterable[Communicator]) -> None:
    """Runs the collectives of all the communicators that this rank has, and waits for them. Every rank calls it."""
    device = mesh.world.device
    sizes = _MESSAGE_BYTES[:1] if device.type == "cpu" else _MESSAGE_BYTES
    for grouping, collectives in communicators:
        group = mesh.groups[grouping]
        if group is None:
            continue
        for collective in collectives:
            for size in sizes:
                length = max(size // torch.float32.itemsize // grouping.size, 1)
                _run(collective, torch.zeros(grouping.size, length, device=device), group, mesh)
        if device.type != "cpu":  # making a communicator while another is busy can deadlock
            torch.accelerator.synchronize()


def _run(collective: str, parts: Tensor, group: Any, mesh: Mesh) -> None:
    """Runs one collective. `parts` has a row for each of the group's ranks."""
    if collective == "send_and_receive":
        _exchange_with_neighbours(parts, mesh)
    elif collective == "broadcast":
        dist.broadcast(parts, group=group, group_src=0)
    elif collective == "all_gather":
        Group(group).all_gather(parts[:1])
    else:
        getattr(Group(group), collective)(parts)


def _exchange_with_neighbours(message: Tensor, mesh: Mesh) -> None:
    """Sends a message to each rank that has a stage next to one of this rank's, and receives one from each."""
    neighbours = {stage + distance for stage in mesh.local_stages for distance in (-1, 1)}
    peers = {mesh.rank_of_stage(stage) for stage in neighbours if 0 <= stage < mesh.layout.stages}
    operations = []
    for peer in sorted(peers):
        operations.append(dist.P2POp(dist.isend, message, peer, mesh.messages_group))
        operations.append(dist.P2POp(dist.irecv, torch.empty_like(message), peer, mesh.messages_group))
    for work in dist.batch_isend_irecv(operations):
        work.wait()
