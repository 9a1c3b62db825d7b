"""Runs projections, embeddings and the head for sampling, from tensors that are derived from their weights once.

The projections that run as one matmul are called "members", and a "stack" is one projection of all of a layer's
experts. LoRA adapters are never merged: bf16 would round a small update away, and several adapters may share a base.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sapwood._kernels.logprobs import soft_capped
from sapwood._kernels.matmul import LowRank, Matmuls, matmul
from sapwood._models.nn.layers import Projection, stacked_adapters


class Derived:
    """A tensor that is computed from weights, and again after they have changed."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self._compute = compute
        self.value: Any = compute()  # None while it is released

    def refresh(self) -> None:
        """Computes the value again. Unless it was released, it keeps its address, which a CUDA graph may hold."""
        value = self._compute()
        if self.value is None:
            self.value = value
        elif value.data_ptr() != self.value.data_ptr():  # it may be the weight itself
            self.value.copy_(value)

    def release(self) -> None:
        """Frees the value until the next `refresh`."""
        self.value = None


Derive = Callable[[Callable[[], Tensor]], Derived]  # makes a `Derived` that its owner will refresh
Multiply = Callable[[Tensor], Tensor]


def dense_weight(weights: Sequence[Tensor], matmuls: Sequence[Matmuls], dtype: torch.dtype) -> Tensor:
    """Returns the weights one below the other, each unpacked by its matmuls and in `dtype`."""
    matrices = [unpacker.unpack(weight, dtype).to(dtype) for weight, unpacker in zip(weights, matmuls, strict=True)]
    whole = side_by_side(matrices)
    return torch.cat(matrices) if whole is None else whole


def side_by_side(weights: Sequence[Tensor]) -> Tensor | None:
    """Returns a view of the weights one below the other, or None if they don't lie so in one block of memory."""
    first = weights[0]
    if len(weights) == 1:
        return first
    offset = first.storage_offset()
    for weight in weights:
        shares_memory = weight.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not (shares_memory and weight.is_contiguous() and weight.storage_offset() == offset):
            return None
        offset += weight.numel()
    return first.as_strided((sum(map(len, weights)), *first.shape[1:]), first.stride())


def _stacked_down(members: Sequence[Projection], dtype: torch.dtype) -> Tensor:
    """Returns the members' LoRA A matrices one below the other."""
    return stacked_adapters(list(members), None)[0].to(dtype)


def _scaled_up(members: Sequence[Projection], dtype: torch.dtype) -> Tensor:
    """Returns the members' LoRA B matrices along a diagonal, times LoRA's scale."""
    scale = next(member.scale for member in members if member.rank)
    return (stacked_adapters(list(members), None)[1] * scale).to(dtype)


class PlainMatmul:
    """Multiplies by a weight through its `matmuls`, and adds the term of the members' adapters."""

    def __init__(
        self, weight: Derived, matmuls: Matmuls, members: Sequence[Projection], dtype: torch.dtype, derive: Derive
    ) -> None:
        self._weight = weight
        self._matmuls = matmuls
        self._has_adapter = any(member.rank for member in members)
        if self._has_adapter:
            self._down = derive(partial(_stacked_down, members, dtype))
            self._up = derive(partial(_scaled_up, members, dtype))

    def __call__(self, x: Tensor) -> Tensor:
        term = LowRank(matmul(x, self._down.value), self._up.value.T) if self._has_adapter else None
        return self._matmuls.forward(x, self._weight.value, term)


class PanelMatmul:
    """Multiplies by a weight that is packed in panels for the CPU's kernel, which adds the adapters' term too."""

    def __init__(
        self, panels: Derived, outputs: int, members: Sequence[Projection], dtype: torch.dtype, derive: Derive
    ) -> None:
        from sapwood._kernels.cpu import packed

        self._kernel = packed
        self._panels = panels
        self._outputs = outputs
        self._has_adapter = any(member.rank for member in members)
        if self._has_adapter:
            self._down = derive(lambda: packed.pack(_stacked_down(members, dtype), may_narrow=False))
            self._up = derive(lambda: packed.pack(_scaled_up(members, dtype), may_narrow=False))
            self._spans = packed.rank_spans([(member.outputs, member.rank) for member in members])

    def __call__(self, x: Tensor) -> Tensor:
        adapter = None
        if self._has_adapter:
            adapter = self._kernel.PackedAdapter(self._down.value, self._up.value, self._spans)
        return self._kernel.linear(x, self._panels.value, self._outputs, adapter)


class PreparedLinear:
    """One or more projections of the same input, with their outputs side by side."""

    def __init__(self, multiply: Multiply, members: Sequence[Projection], dtype: torch.dtype, derive: Derive) -> None:
        def concatenated(default: float, values_of: Callable[[Projection], Tensor | None]) -> Tensor:
            parts = []
            for member in members:
                values = values_of(member)
                if values is None:
                    values = torch.full((member.outputs,), default, device=member.weight.device)
                parts.append(values.to(dtype))
            return torch.cat(parts)

        self._multiply = multiply
        self._dora_factors = None
        self._bias = None
        if any(member.is_dora for member in members):
            self._dora_factors = derive(partial(concatenated, 1.0, _dora_factors))
        if any(member.bias is not None for member in members):
            self._bias = derive(partial(concatenated, 0.0, lambda member: member.bias))

    def forward(self, x: Tensor, noise: None = None) -> Tensor:
        """Stands in for `Projection.forward`. Sampling has no dropout, and so no noise."""
        y = self._multiply(x)
        if self._dora_factors:
            y.mul_(self._dora_factors.value)
        if self._bias:
            y.add_(self._bias.value)
        return y

    def project(self, x: Tensor, noise: None) -> list[Tensor]:
        """Stands in for `FusedProjections.project`."""
        return [self.forward(x)]


def _dora_factors(projection: Projection) -> Tensor | None:
    return projection.dora_factors() if projection.is_dora else None


class UnpackedStack(Matmuls):
    """The matmuls of a stack whose NF4 or FP8 weight has been unpacked already."""

    def __init__(self, unpacked: Derived) -> None:
        self._unpacked = unpacked

    def unpack(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return self._unpacked.value


def embed_with_new_rows(table: Tensor, new_rows: range, trained: Derived, ids: Tensor) -> Tensor:
    """Looks ids up in a table whose `new_rows` are replaced by the trained ones, without copying the table."""
    places = ids - new_rows.start
    clamped_places = places.clamp(0, len(new_rows) - 1)
    is_new = (places == clamped_places)[:, None]
    return torch.where(is_new, functional.embedding(clamped_places, trained.value), functional.embedding(ids, table))


def head_logits(multiply: Multiply, new_rows: range, trained: Derived | None, cap: float, hidden: Tensor) -> Tensor:
    """Returns the fp32 logits of a head whose `new_rows` are replaced by the trained ones, if it has any."""
    logits = multiply(hidden)
    if trained:
        logits[:, new_rows.start : new_rows.stop] = hidden @ trained.value.T
    return soft_capped(logits.float(), cap)
