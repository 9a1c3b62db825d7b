"""Has FSDP gather the weights that train in FP8, which is half the bytes of bf16.

Each rank casts its shard with the scale that the whole weight would get. What arrives is multiplied by that scale into
the bf16 weight that FSDP hands to the model. The matmuls' own cast of that gives the same FP8 values and scale again,
so the gradient has the bits that it has when bf16 is gathered. Between gathers, a weight is an ordinary DTensor.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from sapwood import _compat
from sapwood._kernels import fp8
from sapwood._kernels.matmul import is_distributed, local
from sapwood._parallel.collectives import Group
from sapwood._parallel.parts import DimShard, dim_shards_of


class FP8Gathering:
    """Makes FSDP gather some weights in FP8. They must have their values, and must not have been gathered yet."""

    def __init__(self, weights: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
        """Takes those of the `weights` that FSDP shards. `dtype` is the one that it would gather them in."""
        self._weights_by_group: dict[Any, list[_ShardedWeight]] = defaultdict(list)
        for weight in weights:
            if sharding := _fsdp_sharding(weight):
                group = weight.device_mesh.get_group(sharding.mesh_axis)  # type: ignore[attr-defined]
                self._weights_by_group[group].append(_ShardedWeight(weight, sharding, dtype))

    @contextmanager
    def agreed_scales(self) -> Iterator[None]:
        """Finds the weights' scales, with one all-reduce among each set of ranks that shard some.

        The weights can be gathered only within it, and must not change there.
        """
        for group, weights in self._weights_by_group.items():
            local_amaxes = [weight.local_amax() for weight in weights]
            amaxes = Group(group).all_reduce(torch.cat(local_amaxes), "max")
            for weight, amax in zip(weights, amaxes.split(list(map(len, local_amaxes))), strict=True):
                weight.amax = amax
        try:
            yield
        finally:
            for weights in self._weights_by_group.values():
                for weight in weights:
                    weight.amax = None


def _fsdp_sharding(weight: Any) -> DimShard | None:
    """Returns how FSDP divides a weight among several ranks, or None if it doesn't."""
    if not is_distributed(weight):
        return None
    names = weight.device_mesh.mesh_dim_names
    return next((shard for shard in dim_shards_of(weight) if names[shard.mesh_axis].endswith("shard")), None)


class _ShardedWeight:
    """One weight's hooks around FSDP's all-gather. It is a matrix, or a stack of matrices that each have a scale."""

    amax: Tensor | None = None  # [matrices] the largest magnitudes over all shards, within `agreed_scales`
    _gathered: Tensor  # flat, with FSDP's padding at the end

    def __init__(self, weight: Any, sharding: DimShard, dtype: torch.dtype) -> None:
        self._shard = local(weight).detach()
        self._dtype = dtype
        self._fp8_dtype, _ = fp8.formats(weight.device)

        shape = list(self._shard.shape)
        shape[sharding.dim] = len(sharding.whole)
        self._numel = prod(shape)
        self._num_matrices = prod(shape[:-2])
        shape[sharding.dim] = -(-len(sharding.whole) // weight.device_mesh.size(sharding.mesh_axis))
        self._padded_shape = shape

        self._local_matrices = slice(None)  # those of which this rank has a part
        if weight.ndim > 2 and sharding.dim == 0:
            first = sharding.local.start - sharding.whole.start
            self._local_matrices = slice(first, first + len(sharding.local))
        _compat.extend_all_gather(weight, self._before_gather, self._after_gather)

    def local_amax(self) -> Tensor:
        """Returns the largest magnitude in this rank's part of each matrix, as [matrices], or zero if it has none."""
        amax = self._shard.new_zeros(self._num_matrices, dtype=torch.float32)
        if self._shard.numel():
            largest = torch.linalg.vector_norm(self._shard, torch.inf, dim=(-2, -1))
            amax[self._local_matrices] = largest.to(self._dtype)
        return amax

    def _before_gather(
        self, mesh: Any, outer_size: Any, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor], Tensor]:
        """Returns the shard in FP8, and the scales, which stay here. It sends bytes, since gloo has no FP8."""
        assert self.amax is not None, "a weight is gathered outside `agreed_scales`"
        scales = fp8.scale_for(self.amax, self._fp8_dtype)
        raw = self._shard.new_zeros(self._padded_shape, dtype=torch.uint8)
        if self._shard.numel():
            local_scales = scales[self._local_matrices].view(*self._shard.shape[:-2], 1, 1)
            values = fp8.quantize(self._shard.to(self._dtype), local_scales, self._fp8_dtype)
            raw[: len(values)] = values.view(torch.uint8)
        return (raw,), scales

    def _after_gather(
        self, outputs: tuple[Tensor], scales: Tensor, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor]]:
        """Fills the weight that the model uses. The first call makes it, and FSDP then frees and allocates it."""
        (raw,) = outputs
        if out is None:
            self._gathered = raw.new_empty(raw.numel(), dtype=dtype)
        self._gathered.copy_(raw.view(self._fp8_dtype).flatten())
        self._gathered[: self._numel].view(self._num_matrices, -1).mul_(scales[:, None])
        raw.untyped_storage().resize_(0)  # FSDP would keep it for as long as the weight
        # Through `data`, autograd doesn't take the backward pass's gather for a change to a weight that it saved.
        return self._gathered.data, (self._gathered,)
