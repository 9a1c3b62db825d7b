"""Collectives over a tensor's rows that autograd can go back through."""

from typing import Any

import torch
from torch import Tensor

from sapwood import _compat
from sapwood._kernels.compiling import unaliased


class Group:
    """A process group by its name, which a compiled graph can hold."""

    def __init__(self, group: Any) -> None:
        self.name, self.size = group.group_name, group.size()

    def all_gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, in rank order. Each rank's gradient is the sum of what all ranks have for its rows."""
        return _Exchange.apply(rows, self.name, self.size, True)

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        """This rank's chunk of the sum over ranks."""
        return _Exchange.apply(rows, self.name, self.size, False)

    def all_reduce(self, tensor: Tensor, operation: str = "sum") -> Tensor:
        """Outside autograd."""
        return _compat.all_reduce(tensor.detach().contiguous(), operation, self.name)


def _exchange(rows: Tensor, name: str, size: int, gathers: bool) -> Tensor:
    return (_compat.all_gather if gathers else _compat.reduce_scatter)(rows.contiguous(), size, name)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, name: str, size: int, gathers: bool) -> Tensor:
        ctx.opposite = name, size, not gathers
        return unaliased(_exchange(rows, name, size, gathers))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grad, *ctx.opposite), None, None, None
