"""Differentiable collectives over a tensor's rows, which are its first dimension."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sapwood import _compat
from sapwood._kernels.compiling import unaliased

_OPPOSITE_KINDS = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather", "all_to_all": "all_to_all"}


class _Collective(NamedTuple):
    """Describes a collective, apart from the rows that it takes."""

    kind: str
    group_name: str
    group_size: int
    sent: list[int] | None = None  # for an uneven all-to-all, the number of rows that go to each rank
    received: list[int] | None = None


def _launch(rows: Tensor, collective: _Collective) -> Tensor:
    """Starts a collective, and returns its result, which has to be waited for."""
    kind, group_name, group_size, sent, received = collective
    rows = rows.contiguous()
    if kind == "all_gather":
        return _compat.launch_all_gather(rows, group_size, group_name)
    if kind == "reduce_scatter":
        return _compat.launch_reduce_scatter(rows, group_size, group_name)
    equal_parts = [rows.shape[0] // group_size] * group_size
    return _compat.launch_all_to_all(rows, sent or equal_parts, received or equal_parts, group_name)


def _launch_opposite(grad: Tensor, collective: _Collective) -> Tensor:
    """Starts the collective that sends each gradient back the way that its row came."""
    kind, group_name, group_size, sent, received = collective
    return _launch(grad, _Collective(_OPPOSITE_KINDS[kind], group_name, group_size, received, sent))


class Transfer:
    """A collective that is under way, so that other work can run before its `wait`.

    The backward pass has the same overlap. Autograd runs operations in the reverse of their order, and the opposite
    collective starts where this one was waited for, and is waited for where this one started.
    """

    def __init__(self, rows: Tensor, collective: _Collective) -> None:
        self._collective = collective
        self._rows = _AwaitGradient.apply(rows)
        self._pending = _launch(rows.detach(), collective)

    def wait(self) -> Tensor:
        """Returns the result. It must be called once, even after an exception: recomputation stops early by one."""
        return _AwaitResult.apply(self._rows, self._pending, self._collective)


class Group:
    """A process group with its collectives. It keeps only the group's name, which a compiled graph can hold."""

    def __init__(self, group: Any) -> None:
        self.name = group.group_name
        self.size = group.size()
        self.rank = group.rank()

    def all_gather(self, rows: Tensor) -> Tensor:
        """Returns every rank's rows, in rank order. A rank's gradient is the sum of what all have for its rows."""
        return _Exchange.apply(rows, _Collective("all_gather", self.name, self.size))

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        """Returns this rank's chunk of the sum over ranks."""
        return _Exchange.apply(rows, _Collective("reduce_scatter", self.name, self.size))

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Sends one part to each rank, and returns one from each. parts and the result: [ranks, ...]."""
        return _Exchange.apply(parts, _Collective("all_to_all", self.name, self.size))

    def all_to_all_unevenly(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends `sent[r]` rows to each rank `r`, and returns `received[r]` rows from each. Any count may be zero."""
        return _Exchange.apply(rows, _Collective("all_to_all", self.name, self.size, sent, received))

    def all_reduce(self, tensor: Tensor, operation: str = "sum") -> Tensor:
        """Returns the tensor reduced over the ranks. No gradient goes through."""
        return _compat.all_reduce(tensor.detach().contiguous(), operation, self.name)

    def start_all_gather(self, rows: Tensor) -> Transfer:
        """Starts `all_gather`."""
        return Transfer(rows, _Collective("all_gather", self.name, self.size))

    def start_reduce_scatter(self, rows: Tensor) -> Transfer:
        """Starts `reduce_scatter`."""
        return Transfer(rows, _Collective("reduce_scatter", self.name, self.size))

    def start_all_to_all_unevenly(self, rows: Tensor, sent: list[int], received: list[int]) -> Transfer:
        """Starts `all_to_all_unevenly`."""
        return Transfer(rows, _Collective("all_to_all", self.name, self.size, sent, received))


class _Exchange(torch.autograd.Function):
    """A collective that is waited for at once, whose backward pass is the opposite collective."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, collective: _Collective) -> Tensor:
        ctx.collective = collective
        return unaliased(_compat.wait(_launch(rows, collective)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _compat.wait(_launch_opposite(grad, ctx.collective)), None


class _AwaitResult(torch.autograd.Function):
    """Waits for a collective of `rows`. Its backward pass only starts their gradient on its way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, pending: Tensor, collective: _Collective) -> Tensor:
        ctx.collective = collective
        return unaliased(_compat.wait(pending))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _launch_opposite(grad, ctx.collective), None, None


class _AwaitGradient(torch.autograd.Function):
    """Hands rows to `_AwaitResult` alone, and waits for the gradient that it starts."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        return unaliased(rows)

    @staticmethod
    def backward(ctx: Any, pending: Tensor) -> Tensor:
        return _compat.wait(pending)
