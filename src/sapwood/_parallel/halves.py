"""Overlaps tensor parallelism's collectives with its matmuls, by taking each rank's tokens in two halves.

One half is multiplied while the other travels, in the forward and in the backward pass. Inductor's own pipelining isn't
used, since it only matches a plain matmul right next to a collective: LoRA's term and FP8's casts stand between them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sapwood._parallel.collectives import Group, Transfer

# Takes rows, and dropout's noise for each or None. It treats each row alone, and returns one tensor or a list of them.
RowFunction = Callable[[Tensor, Tensor | None], Any]


def in_halves(group: Group, function: RowFunction, gathers: bool = False, scatters: bool = False) -> RowFunction:
    """Returns a function that all-gathers the input if it `gathers`, and reduce-scatters the output if it `scatters`.

    The noise is always for the gathered rows. Only a function that doesn't scatter returns a list.
    """

    def overlapped(rows: Tensor, noise: Tensor | None) -> Any:
        halves = _halves(rows, 1 if gathers else group.size)
        noises = [None] * len(halves) if noise is None else _halves(noise, group.size)
        incoming = [group.start_all_gather(half) for half in halves] if gathers else []
        outgoing: list[Transfer] = []
        outputs = []
        try:
            for half, half_noise in zip(halves, noises, strict=True):
                output = function(incoming.pop(0).wait() if gathers else half, half_noise)
                if scatters:
                    outgoing.append(group.start_reduce_scatter(output))
                else:
                    outputs.append(output)
        finally:  # recomputation may stop before the end
            outputs += [transfer.wait() for transfer in incoming + outgoing]
        if scatters:
            return torch.cat(outputs)
        return [_joined(parts, group.size) for parts in zip(*outputs, strict=True)]

    return overlapped


def _halves(rows: Tensor, ranks: int) -> list[Tensor]:
    """Splits the rows of that many ranks into the first half of each rank's, and the second. One row isn't split."""
    by_rank = rows.unflatten(0, (ranks, -1))
    length = by_rank.shape[1]
    if length < 2:
        return [rows]
    return [half.flatten(0, 1) for half in by_rank.split([length // 2, length - length // 2], dim=1)]


def _joined(halves: tuple[Tensor, ...], ranks: int) -> Tensor:
    """Undoes `_halves`."""
    return torch.cat([half.unflatten(0, (ranks, -1)) for half in halves], dim=1).flatten(0, 1)
