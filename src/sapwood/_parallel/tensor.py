"""Tensor parallelism. Between sublayers each rank holds a piece of the nodes, so norms are sharded by sequence.

A sublayer that can be split gathers the nodes, works on its own heads or columns, and scatters the sum. One that
can't keeps whole weights and works on its own nodes. Either way no work is done twice, and the gradient of every
weight that isn't split is a partial sum, which the optimizer completes once a step.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from sapwood._model.decoder import Decoder
from sapwood._model.layers import Projection
from sapwood._parallel.collectives import Group
from sapwood._parallel.mesh import piece


def split_tensors(model: Decoder, mesh: Any, splits: tuple[bool, bool]) -> None:
    group = Group(mesh.get_group())

    def gather_input(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return group.gather(inputs[0]), *inputs[1:]

    def scatter_output(_: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return group.scatter(output)

    for block in model.blocks:
        for sublayer, can_split in zip(block.sublayers, splits, strict=True):
            if can_split:
                for projection in sublayer.widening:
                    _split_outputs(projection, mesh)
                for projection in sublayer.narrowing:
                    _split_inputs(projection, mesh)
                sublayer.register_forward_pre_hook(gather_input)
                sublayer.register_forward_hook(scatter_output)
    for table in model.embeddings:
        table.first_row = _split(table, "weight", 0, mesh)
        table.register_forward_hook(scatter_output)
    head, embedding = model.lm_head, model.embeddings[0]
    if model.shape.tied:
        head.weight = embedding.weight
    else:
        _split(head, "weight", 0, mesh)
    head.first_row = embedding.first_row
    head.settings = replace(head.settings, first_token=head.first_row, reduce=group.reduce)
    head.register_forward_pre_hook(gather_input)
    model.prune = False  # the nodes that predict aren't spread evenly over the ranks' pieces


def _split_outputs(projection: Projection, mesh: Any) -> None:
    _split(projection, "weight", projection.output_dim, mesh)
    projection.own = piece(projection.outputs, mesh.get_local_rank(), mesh.size()), projection.own[1]
    if projection.bias is not None:
        _split(projection, "bias", 0, mesh)
    if projection.rank:
        _split(projection.lora_B, "weight", 0, mesh)


def _split_inputs(projection: Projection, mesh: Any) -> None:
    _split(projection, "weight", projection.input_dim, mesh)
    projection.own = projection.own[0], piece(projection.inputs, mesh.get_local_rank(), mesh.size())
    projection.bias_share = 1 / mesh.size()
    if projection.rank:
        _split(projection.lora_A, "weight", 1, mesh)


def _split(module: nn.Module, name: str, dim: int, mesh: Any) -> int:
    """Makes a weight on the meta device a DTensor, and gives the first index of this rank's piece."""
    whole = getattr(module, name)
    own = piece(whole.shape[dim], mesh.get_local_rank(), mesh.size())
    part = torch.empty_like(whole.narrow(dim, own.start, len(own)), memory_format=torch.contiguous_format)
    split = DTensor.from_local(part, mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride())
    setattr(module, name, nn.Parameter(split, whole.requires_grad))
    return own.start
