"""Everything that is done to a model written for one device, in order."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from sapwood._model.decoder import Decoder
from sapwood._model.lora import projections
from sapwood._parallel.context import divide_nodes
from sapwood._parallel.mesh import Mesh

_KEPT = ("aten::mm", "mkldnn::_linear_pointwise", "sapwood::tiled_attention")


def parallelize(model: Decoder, mesh: Mesh, recompute: str, keep_gathered: bool) -> "Sharding":
    """The model must still be on the meta device."""
    if mesh.tensor is not None:
        from sapwood._parallel.tensor import split_tensors

        split_tensors(model, mesh.tensor)
    if mesh.layout.per_forest > 1:
        divide_nodes(model, mesh)
    if recompute != "none":
        _recompute(model, selective=recompute == "selective")
    return Sharding(_shard(model, mesh, keep_gathered) if mesh.weights is not None else [], keep_gathered)


def _recompute(model: Decoder, selective: bool) -> None:
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    if selective:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _keep_the_costly)
        for projection in projections(model).values():
            projection.in_place = False
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, **options)  # type: ignore[method-assign]


def _keep_the_costly(_: object, operation: Any, *arguments: Any, **keywords: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if operation.name() in _KEPT else CheckpointPolicy.PREFER_RECOMPUTE


def _shard(model: Decoder, mesh: Mesh, keep_gathered: bool) -> list[Any]:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    shard = partial(fully_shard, mesh=mesh.weights, mp_policy=policy)
    # Tied weights must be in one group, so they stay with the root. What runs last is needed again at once.
    early: list[nn.Module] = [*([] if model.shape.tied else [model.model.embed_tokens]), *model.blocks[:-1]]
    units = [shard(module, reshard_after_forward=not keep_gathered) for module in early]
    units += [shard(module, reshard_after_forward=False) for module in (model.blocks[-1], model)]
    for unit in units:  # losses are sums, and these aren't inherited from the root
        unit.set_gradient_divide_factor(1)
        unit.set_force_sum_reduction_for_comms(True)
    return units


class Sharding:
    """Tells FSDP what can wait until a step's last forest."""

    def __init__(self, units: list[Any], keep_gathered: bool) -> None:
        self._units, self._keep_gathered = units, keep_gathered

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
