"""Sharded, replicated and hybrid data parallelism, on FSDP2."""

from functools import partial
from typing import Any

import torch
from torch import nn

from sapwood._models.causal_lm import CausalLM
from sapwood._parallel.mesh import Mesh


class Sharding:
    """Shards the model, and later tells FSDP what can wait until a step's last forest."""

    def __init__(self, model: CausalLM, mesh: Mesh, keep_gathered: bool) -> None:
        self._units: list[Any] = []
        self._keep_gathered = keep_gathered
        if mesh.weights is None:
            return
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(model.execution.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        whole = {weight for weight in model.parameters() if keep_gathered and not weight.requires_grad}
        shard = partial(fully_shard, mesh=mesh.weights, mp_policy=policy, ignored_params=whole)
        # Tied weights must be in one group, so they stay with the root. What runs last is needed again at once.
        early: list[nn.Module] = [
            *([] if model.config.tie_word_embeddings else model.embeddings[:1]),
            *model.blocks[:-1],
        ]
        self._units = [shard(module, reshard_after_forward=not keep_gathered) for module in early]
        self._units += [shard(module, reshard_after_forward=False) for module in (*model.blocks[-1:], model)]
        for unit in self._units:  # losses are sums, and these aren't inherited from the root
            unit.set_gradient_divide_factor(1)
            unit.set_force_sum_reduction_for_comms(True)

    def before_forest(self, last: bool) -> None:
        for unit in self._units:
            if self._keep_gathered:
                unit.set_reshard_after_backward(last, recurse=False)
                unit.set_requires_gradient_sync(last, recurse=False)
            else:
                unit.set_requires_all_reduce(last, recurse=False)

    def release(self) -> None:
        """After a forward pass that no backward pass follows."""
        for unit in self._units:
            unit.reshard()
