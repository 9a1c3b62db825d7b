"""Joins the processes of a run into one `World`, and carries the few small values and errors that they exchange."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sapwood import _compat
from sapwood._errors import SapwoodError
from sapwood._runtime.environment import size_from_environment
from sapwood._runtime.links import Links
from sapwood._runtime.meeting import meet
from sapwood._runtime.positions import Progress

T = TypeVar("T")
_FOREVER = timedelta(days=7)


class World:
    """All the ranks of a run. One process is a world too, in which nothing is sent.

    Waits outside a step go through groups of their own with no time limit: tokenizing, loading and saving take as long
    as they take. Across machines, `links` ends such a wait if the network fails.
    """

    def __init__(self, kind: str, timeout: float = 600, is_alone: bool = False) -> None:
        """Chooses this rank's device, of type `kind`, and sets up the process groups.

        A world that `is_alone` is this process on its current device, whatever launched it.
        """
        self.size = 1
        if not is_alone:
            self.size = size_from_environment() or 1
        self.timeout = timeout
        self.rank = int(os.environ["RANK"]) if self.size > 1 else 0
        self.device = torch.device(kind)
        self._untimed_group: Any = None  # the group for waits outside a step
        self.saving: Any = None  # the group for saving checkpoints
        self._host_group: Any = None  # the group for CPU tensors within a step
        self.progress = Progress()
        self.links: Links | None = None  # between the machines, if there are several
        self._owns_group = self.size > 1 and not dist.is_initialized()
        store = None
        if self._owns_group:
            store, self.links = meet(self.rank, self.size, timeout)
        if kind in ("cuda", "xpu") and not is_alone:
            local_rank = int(os.environ.get("LOCAL_RANK") or 0)
            self.device = torch.device(kind, local_rank % torch.accelerator.device_count())
            torch.accelerator.set_device_index(self.device.index)
        if self.size > 1:
            with self.explaining_errors():
                self._make_groups(kind, store)

    def _make_groups(self, kind: str, store: Any) -> None:
        if self._owns_group:
            backend = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}[kind]
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)
        self._untimed_group = dist.new_group(backend="gloo", timeout=_FOREVER)
        self.saving = dist.new_group(backend="gloo", timeout=_FOREVER)
        self._host_group = dist.group.WORLD if kind == "cpu" else dist.new_group(backend="gloo")
        self.adopt(dist.group.WORLD)
        self.adopt(self._host_group)

    def explaining_errors(self) -> AbstractContextManager[None]:
        """Returns a context in which a communication error ends in a report of the lost machine, if there is one."""
        return self.links.explaining_errors() if self.links else nullcontext()

    def adopt(self, group: Any, is_watched: bool = True) -> None:
        """Sets the time limit of a process group that steps use. If it `is_watched`, the watchdog compares its counts.

        The watchdog notices a hang first and can say more, so the group's own time limit is only a backstop.
        """
        _compat.set_timeout(group, 2 * self.timeout + 60)
        _compat.note_when_collectives_start(group)
        groups = self.progress.groups if is_watched else self.progress.message_groups
        if group not in groups:
            groups.append(group)

    def close(self) -> None:
        """Waits for all ranks and destroys the default process group, if this world created it."""
        if self._owns_group:
            with self.explaining_errors():
                self.barrier()
            if self.links:
                self.links.close()
            dist.destroy_process_group()

    def all_gather_scalars(self, *values: float) -> list[list[float]]:
        """Returns, for each of the values, what every rank has for it. It is for use in a step, and uses no device."""
        if self.size == 1:
            return [[value] for value in values]
        return self._all_gather(torch.tensor(values, dtype=torch.float64), self._host_group).tolist()

    def all_reduce_to_host(self, vector: Tensor) -> list[float]:
        """Returns a vector on the device, summed over the ranks in their order.

        It is used within a step, and the host waits for the device once.
        """
        by_rank = vector[:, None] if self.size == 1 else self._all_gather(vector, None)
        return [sum(row) for row in by_rank.tolist()]

    def _all_gather(self, vector: Tensor, group: Any) -> Tensor:
        """Returns every rank's vector as a column: [length, ranks]."""
        columns = [torch.empty_like(vector) for _ in range(self.size)]
        dist.all_gather(columns, vector, group)
        return torch.stack(columns, dim=1)

    def all_gather_object(self, value: T, saving: bool = False) -> list[T]:
        """Returns every rank's value, in the order of the ranks. With `saving`, it uses the group for checkpoints."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.saving if saving else self._untimed_group)
        return values

    def barrier(self) -> None:
        """Waits for all ranks, with no time limit."""
        self.all_gather_object(None)

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Raises on every rank a `SapwoodError` that the block raises on any. The block may use no collective."""
        local_error = None
        try:
            yield
        except SapwoodError as error:
            if self.size == 1:
                raise
            local_error = error
        errors = self.all_gather_object(local_error)
        for rank, rank_error in enumerate(errors):
            if rank_error is None:
                continue
            if rank == 0:
                raise rank_error
            raise type(rank_error)(f"On rank {rank}: {rank_error}")

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 alone, and returns its result on every rank."""
        with self.sync_errors():
            result: Any = work() if self.rank == 0 else None
        return self.all_gather_object(result)[0]

    def rank0_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 and then on the others, which suits filling a cache. Returns this rank's result."""
        with self.sync_errors():
            result: Any = work() if self.rank == 0 else None
        with self.sync_errors():
            return result if self.rank == 0 else work()
