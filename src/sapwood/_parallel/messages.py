"""Point-to-point messages between a pipeline's ranks.

Both ends of a message start it after the same tick of the schedule, each together with the tick's other messages. So no
rank ever waits for what another does later, whichever operations block, and there can be no deadlock.
"""

from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from sapwood._parallel.mesh import Mesh

_TICKS_TO_SEND = 2  # after which a message is waited for, so that its memory is freed


class Message(NamedTuple):
    """Tensors to send, or room for those that come."""

    stage: int  # at its other end
    tensors: list[Tensor]


class _Started(NamedTuple):
    tick: int
    peers: set[int]
    operations: list[Any]  # which keep their tensors alive
    works: list[Any]


class Messages:
    """Those of one pass through a schedule."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._progress = mesh, mesh.world.progress
        self._under_way = deque[_Started]()
        self._due: dict[Hashable, int] = {}  # the tick of each message that comes

    def end_tick(self, outgoing: list[Message], incoming: dict[Hashable, Message]) -> None:
        operations = self._operations(dist.isend, outgoing) + self._operations(dist.irecv, list(incoming.values()))
        works = dist.batch_isend_irecv(operations) if operations else []
        tick = self._progress.tick()
        self._under_way.append(_Started(tick, {one.peer for one in operations}, operations, works))
        self._due |= dict.fromkeys(incoming, tick)
        self._wait_through(tick - _TICKS_TO_SEND)

    def wait_for(self, key: Hashable) -> None:
        self._wait_through(self._due.pop(key, 0))

    def finish(self) -> None:
        self._wait_through(self._progress.ticks)

    def _operations(self, start: Any, messages: list[Message]) -> list[Any]:
        return [
            dist.P2POp(start, tensor.detach().contiguous(), self._mesh.rank_of_stage(stage), self._mesh.messages_group)
            for stage, tensors in messages
            for tensor in tensors
            if tensor.numel()
        ]

    def _wait_through(self, tick: int) -> None:
        while self._under_way and self._under_way[0].tick <= tick:
            started = self._under_way.popleft()
            self._progress.awaited = self._progress.awaited | dict.fromkeys(started.peers, started.tick)
            for work in started.works:
                work.wait()
