"""Tensor parallelism. Between sublayers each rank holds a chunk of the nodes, so norms are sequence parallel.

A sublayer that can be split all-gathers the nodes, works on its own heads or columns, and reduce-scatters the result.
One that can't keeps whole weights and works on its own nodes. Either way no work is done twice, and the gradient of
every weight that isn't split is a partial sum, which is completed once a step.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from sapwood._models.causal_lm import CausalLM
from sapwood._models.execution import chunk_of
from sapwood._models.layers import Projection
from sapwood._parallel.collectives import Group


def apply_tensor_parallel(model: CausalLM, mesh: Any) -> None:
    """Makes the split weights DTensors, and hooks the collectives around the modules that own them."""
    group = Group(mesh.get_group())

    def all_gather_input(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return group.all_gather(inputs[0]), *inputs[1:]

    def reduce_scatter_output(_: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> Any:
        """Keys and values that follow the output are for the same heads in later layers, and stay as they are."""
        if isinstance(output, tuple):
            return group.reduce_scatter(output[0]), *output[1:]
        return group.reduce_scatter(output)

    for block in model.blocks:
        for sublayer in (one for one in block.sublayers if one.is_split):
            for projection in sublayer.colwise:
                _colwise(projection, mesh)
            for projection in sublayer.rowwise:
                _rowwise(projection, mesh)
            sublayer.register_forward_pre_hook(all_gather_input)
            sublayer.register_forward_hook(reduce_scatter_output)
    for table in model.embeddings:
        _distribute(table, "weight", 0, mesh)
        table.register_forward_hook(reduce_scatter_output)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.embeddings[0].weight
    elif not model.config.labels:
        _distribute(model.lm_head, "weight", 0, mesh)
    model.output_head.register_forward_pre_hook(all_gather_input)


def _colwise(projection: Projection, mesh: Any) -> None:
    _distribute(projection, "weight", projection.output_dim, mesh)
    if projection.bias is not None:
        _distribute(projection, "bias", projection.bias.ndim - 1, mesh)
    if projection.rank:
        _distribute(projection.lora_B, "weight", len(projection.stack), mesh)


def _rowwise(projection: Projection, mesh: Any) -> None:
    _distribute(projection, "weight", projection.input_dim, mesh)
    if projection.rank:
        _distribute(projection.lora_A, "weight", len(projection.stack) + 1, mesh)


def _distribute(module: nn.Module, name: str, dim: int, mesh: Any) -> None:
    """For a weight on the meta device."""
    whole = getattr(module, name)
    own = chunk_of(whole.shape[dim], mesh.get_local_rank(), mesh.size())
    part = torch.empty_like(whole.narrow(dim, own.start, len(own)), memory_format=torch.contiguous_format)
    split = DTensor.from_local(part, mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride())
    setattr(module, name, nn.Parameter(split, whole.requires_grad))
