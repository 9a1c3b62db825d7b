"""Sharded, replicated and hybrid data parallelism, on FSDP2."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from sapwood._models.causal_lm import CausalLM
from sapwood._parallel.mesh import Mesh
from sapwood._parallel.recompute import wrap_forward


class Sharding:
    """Shards a stage of a model, and later tells FSDP what can wait until a step's last forest."""

    def __init__(self, model: CausalLM, mesh: Mesh, keep_gathered: bool) -> None:
        self._units: list[Any] = []
        self._model, self._keep_gathered = model, keep_gathered
        self._left_whole = {weight for weight in model.parameters() if keep_gathered and not weight.requires_grad}
        self._left_whole |= set(model.tower.parameters() if model.tower else ())  # ranks run it for different images
        if mesh.weights is None and mesh.expert_weights is None:
            return

        # Tied weights must be in one group, so they stay with the root. What runs last is needed again at once.
        if not model.config.tie_word_embeddings and model.embeddings:
            self._shard(model.embeddings[0], mesh.weights, stays=False)
        units_by_block = [self._shard_block(block, mesh, stays=block is model.blocks[-1]) for block in model.blocks]
        self._shard(model, mesh.weights, stays=True)
        if mesh.expert is not None:
            _prefetch_explicitly(units_by_block)

    def _shard_block(self, block: Any, mesh: Mesh, stays: bool) -> list[Any]:
        """Divided experts have a mesh of their own. They are gathered around the block and its recomputation."""
        if mesh.expert is None or block.routed_experts is None:
            return self._shard(block, mesh.weights, stays)
        if of_experts := self._shard(block.routed_experts, mesh.expert_weights, stays):
            wrap_forward(block, lambda forward: partial(block.routed_experts, forward))
        else:
            self._left_whole |= set(block.routed_experts.parameters())
        return self._shard(block, mesh.weights, stays) + of_experts

    def _shard(self, module: nn.Module, mesh: Any, stays: bool) -> list[Any]:
        """One that `stays` isn't sharded again between its forward and backward passes."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor import Shard

        if mesh is None:
            return []
        unit = fully_shard(
            module,
            mesh=mesh,
            mp_policy=MixedPrecisionPolicy(self._model.execution.dtype, torch.float32, cast_forward_inputs=False),
            reshard_after_forward=not (stays or self._keep_gathered),
            shard_placement_fn=lambda weight: Shard(sharded_dim(_local_shape(weight), mesh.shape[-1])),
            ignored_params=self._left_whole,
        )
        unit.set_gradient_divide_factor(1)  # losses are sums, and these aren't inherited from the root
        unit.set_force_sum_reduction_for_comms(True)
        self._units.append(unit)
        return [unit]

    def before_backward(self, is_last: bool) -> None:
        for unit in self._units:
            if self._keep_gathered:
                unit.set_reshard_after_backward(is_last, recurse=False)
                unit.set_requires_gradient_sync(is_last, recurse=False)
            else:
                unit.set_requires_all_reduce(is_last, recurse=False)

    def release(self) -> None:
        """After a forward pass that no backward pass follows."""
        for unit in self._units:
            unit.reshard()


def sharded_dim(shape: tuple[int, ...], shards: int) -> int:
    """FSDP pads the first dimension to a multiple of the shards, which would multiply a stack of few experts."""
    return int(len(shape) > 2 and shape[0] % shards != 0 and shape[1] % shards == 0)


def _local_shape(weight: Any) -> tuple[int, ...]:
    """On every rank alike: a length that ranks divide unevenly counts as one."""
    shape = list(weight.shape)
    for placement in getattr(weight, "placements", ()):
        each, left_over = divmod(shape[placement.dim], weight.device_mesh.size())
        shape[placement.dim] = 1 if left_over else each
    return tuple(shape)


def _prefetch_explicitly(units_by_block: list[list[Any]]) -> None:
    """FSDP's own prefetching needs the host to run ahead of the device, which an exchange of tokens prevents."""
    for earlier, later in pairwise(filter(None, units_by_block)):
        earlier[0].set_modules_to_forward_prefetch(later)
        later[0].set_modules_to_backward_prefetch(earlier)
