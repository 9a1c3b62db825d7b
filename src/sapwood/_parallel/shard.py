"""Sharded, replicated and hybrid data parallelism, on FSDP2."""

from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from sapwood._models.causal_lm import CausalLM
from sapwood._models.nn.layers import projections
from sapwood._parallel.fp8_gather import FP8Gathering
from sapwood._parallel.mesh import Mesh
from sapwood._parallel.recompute import wrap_forward


class Sharding:
    """Applies FSDP to a stage of a model, and later tells FSDP what can wait until a step's last microbatch.

    With `keep_gathered`, weights that train are gathered and reduced once a step, and frozen ones aren't sharded.
    """

    def __init__(self, model: CausalLM, mesh: Mesh, keep_gathered: bool) -> None:
        self._model = model
        self._keep_gathered = keep_gathered
        self._units: list[Any] = []  # the modules that `fully_shard` was applied to
        self._fp8_gathering = FP8Gathering([], model.execution.dtype)
        self._ignored_params: set[nn.Parameter] = set()
        if keep_gathered:
            self._ignored_params.update(weight for weight in model.parameters() if not weight.requires_grad)
        if model.tower:  # ranks run the vision tower for different images
            self._ignored_params.update(model.tower.parameters())
        if mesh.weights is None and mesh.expert_weights is None:
            return

        # Tied weights must be in one group, so they stay with the root. What runs last is needed again at once.
        if not model.config.tie_word_embeddings and model.embeddings:
            self._shard(model.embeddings[0], mesh.weights, stays_gathered=False)
        units_by_block = []
        for block in model.blocks:
            is_last = block is model.blocks[-1]
            units_by_block.append(self._shard_block(block, mesh, stays_gathered=is_last))
        self._shard(model, mesh.weights, stays_gathered=True)
        if mesh.expert is not None:
            _prefetch_explicitly(units_by_block)

    def _shard_block(self, block: Any, mesh: Mesh, stays_gathered: bool) -> list[Any]:
        """Shards a block and returns its FSDP units. Under expert parallelism, its experts have a mesh of their own."""
        if mesh.expert is None or block.routed_experts is None:
            return self._shard(block, mesh.weights, stays_gathered)
        expert_units = self._shard(block.routed_experts, mesh.expert_weights, stays_gathered)
        if expert_units:
            # The block runs inside the experts' call, so that they are gathered around it and its recomputation.
            wrap_forward(block, lambda forward: partial(block.routed_experts, forward))
        else:
            self._ignored_params.update(block.routed_experts.parameters())
        return self._shard(block, mesh.weights, stays_gathered) + expert_units

    def _shard(self, module: nn.Module, mesh: Any, stays_gathered: bool) -> list[Any]:
        """Makes a module an FSDP unit and returns it in a list, which is empty if there is no mesh.

        A unit that `stays_gathered` isn't sharded again between its forward and backward passes.
        """
        if mesh is None:
            return []
        unit = fully_shard_for_training(
            module,
            mesh,
            self._model.execution.dtype,
            reshard_after_forward=not (stays_gathered or self._keep_gathered),
            ignored_params=self._ignored_params,
        )
        self._units.append(unit)
        return [unit]

    def gather_in_fp8(self) -> None:
        """Has FSDP gather in FP8 the trained weights that their matmuls cast to it. They must have been loaded."""
        execution = self._model.execution
        weights = [
            projection.weight
            for projection in projections(self._model).values()
            if is_gathered_in_fp8(projection.weight.requires_grad, bool(projection.stack), execution.fp8_experts)
        ]
        self._fp8_gathering = FP8Gathering(weights, execution.dtype)

    def weights_unchanged(self) -> AbstractContextManager[None]:
        """Returns the context in which all passes must run. The weights must not change in it. Every rank calls it."""
        return self._fp8_gathering.agreed_scales()

    def before_backward(self, is_last: bool) -> None:
        """Tells FSDP whether the next backward pass is the step's last, which does the work that can wait."""
        for unit in self._units:
            if self._keep_gathered:
                unit.set_reshard_after_backward(is_last, recurse=False)
                unit.set_requires_gradient_sync(is_last, recurse=False)
            else:
                unit.set_requires_all_reduce(is_last, recurse=False)

    def release(self) -> None:
        """Frees the gathered weights, after a forward pass that no backward pass follows."""
        for unit in self._units:
            unit.reshard()


def fully_shard_for_training(module: nn.Module, mesh: Any, dtype: torch.dtype, **options: Any) -> Any:
    """Makes a module an FSDP unit that gathers its weights in `dtype`, and sums their gradients in fp32."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import Shard

    unit = fully_shard(
        module,
        mesh=mesh,
        mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        shard_placement_fn=lambda weight: Shard(sharded_dim(_local_shape(weight), mesh.shape[-1])),
        **options,
    )
    unit.set_gradient_divide_factor(1)  # losses are sums, and these aren't inherited from the root
    unit.set_force_sum_reduction_for_comms(True)
    return unit


def is_gathered_in_fp8(trains: bool, is_stack: bool, fp8_experts: bool) -> bool:
    """Returns whether a projection's weight is among those that a plan gathers in FP8. Frozen ones are stored so."""
    return trains and (fp8_experts or not is_stack)


def sharded_dim(shape: tuple[int, ...], shards: int) -> int:
    """Returns the dimension in which FSDP shards a weight: the first, or the second for some stacks of experts.

    FSDP pads the first dimension to a multiple of the shards, which would multiply a stack of few experts.
    """
    is_stack = len(shape) > 2
    if is_stack and shape[0] % shards != 0 and shape[1] % shards == 0:
        return 1
    return 0


def _local_shape(weight: Any) -> tuple[int, ...]:
    """Returns the shape of a rank's part of a weight, before FSDP shards it.

    A length that ranks divide unevenly counts as one, so that every rank gets the same answer.
    """
    shape = list(weight.shape)
    for placement in getattr(weight, "placements", ()):
        local_length, left_over = divmod(shape[placement.dim], weight.device_mesh.size())
        shape[placement.dim] = 1 if left_over else local_length
    return tuple(shape)


def _prefetch_explicitly(units_by_block: list[list[Any]]) -> None:
    """Has each block prefetch the weights of the one that runs next, forward and backward.

    FSDP's own prefetching needs the host to run ahead of the device, which an exchange of tokens prevents.
    """
    sharded_blocks = [units for units in units_by_block if units]
    for earlier, later in pairwise(sharded_blocks):
        earlier[0].set_modules_to_forward_prefetch(later)
        later[0].set_modules_to_backward_prefetch(earlier)
