"""Collectives over a tensor's rows that autograd can go back through."""

from typing import Any

import torch
from torch import Tensor

from sapwood import _compat
from sapwood._kernels.compiling import unaliased

_OPPOSITES = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather", "all_to_all": "all_to_all"}


class Group:
    """A process group by its name, which a compiled graph can hold."""

    def __init__(self, group: Any) -> None:
        self.name, self.size, self.rank = group.group_name, group.size(), group.rank()

    def all_gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, in rank order. Each rank's gradient is the sum of what all ranks have for its rows."""
        return _Exchange.apply(rows, self.name, self.size, "all_gather")

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        """This rank's chunk of the sum over ranks."""
        return _Exchange.apply(rows, self.name, self.size, "reduce_scatter")

    def all_to_all(self, parts: Tensor) -> Tensor:
        """parts: [ranks, ...] one for each rank. The result has one from each."""
        return _Exchange.apply(parts, self.name, self.size, "all_to_all")

    def all_to_all_unevenly(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """`sent` and `received` count the rows for each rank, and from each. Any may be zero."""
        return _UnevenExchange.apply(rows, self.name, sent, received)

    def all_reduce(self, tensor: Tensor, operation: str = "sum") -> Tensor:
        """Outside autograd."""
        return _compat.all_reduce(tensor.detach().contiguous(), operation, self.name)


def _exchange(rows: Tensor, name: str, size: int, kind: str) -> Tensor:
    return getattr(_compat, kind)(rows.contiguous(), size, name)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, name: str, size: int, kind: str) -> Tensor:
        ctx.opposite = name, size, _OPPOSITES[kind]
        return unaliased(_exchange(rows, name, size, kind))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grad, *ctx.opposite), None, None, None


class _UnevenExchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, name: str, sent: list[int], received: list[int]) -> Tensor:
        ctx.way_back = received, sent, name
        return unaliased(_compat.all_to_all_unevenly(rows.contiguous(), sent, received, name))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _compat.all_to_all_unevenly(grad.contiguous(), *ctx.way_back), None, None, None
