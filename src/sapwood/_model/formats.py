"""Gives the blocks' projections their number format: NF4 or FP8."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sapwood._kernels import fp8, nf4
from sapwood._model.interface import Model
from sapwood._model.layers import Projection
from sapwood._model.lora import projections
from sapwood._model.weights import Region, Weights


class _Converted:
    """Some of a set's tensors in another form. `convert` takes a tensor's name and the region wanted of the result."""

    def __init__(self, source: Weights, shapes: dict[str, tuple[int, ...]], convert: Callable[[str, Region], Tensor]):
        self.shapes, self._source, self._converted, self._convert = source.shapes | shapes, source, shapes, convert

    def read(self, name: str, region: Region = ()) -> Tensor:
        return self._convert(name, region) if name in self._converted else self._source.read(name, region)


def _frozen(model: Model) -> dict[str, Projection]:
    return {f"{name}.weight": one for name, one in projections(model).items() if not one.weight.requires_grad}


def quantizable(model: Model) -> dict[str, Projection]:
    return {name: one for name, one in _frozen(model).items() if not one.transposed and nf4.block_size(one.inputs) >= 4}


def cast_once(model: Model, tensor_ranks: int) -> dict[str, Projection]:
    """Those whose pieces need no padding."""
    multiple = fp8.MULTIPLE * tensor_ranks
    frozen = _frozen(model).items()
    return {
        name: one for name, one in frozen if not one.transposed and one.inputs % multiple == one.outputs % multiple == 0
    }


def _store_as(projection: Projection, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    projection.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def use_nf4(model: Model, weights: Weights, device: torch.device) -> Weights:
    """Changes the model, which is on the meta device, and gives the weights as it now keeps them."""
    chosen = quantizable(model)
    for projection in chosen.values():
        _store_as(projection, nf4.packed_shape(projection.outputs, projection.inputs, model.dtype), model.dtype)
        projection.products = nf4.NF4(nf4.block_size(projection.inputs), device)

    def convert(name: str, region: Region) -> Tensor:
        (rows, blocks, _), block = region, nf4.block_size(chosen[name].inputs)
        values = weights.read(name, (rows, slice(blocks.start * block, blocks.stop * block)))
        return nf4.pack(values.to(device), block, model.dtype)

    return _Converted(weights, {name: tuple(one.weight.shape) for name, one in chosen.items()}, convert)


def as_rounded_by_nf4(model: Model, weights: Weights) -> Weights:
    """The base that a QLoRA adapter was trained on, and so belongs to."""

    def convert(name: str, region: Region) -> Tensor:
        block = nf4.block_size(weights.shapes[name][1])
        packed = nf4.pack(weights.read(name), block, torch.float32)
        return nf4.NF4(block, packed.device).unpack(packed, torch.float32)[region]

    return _Converted(weights, {name: weights.shapes[name] for name in quantizable(model)}, convert)


def use_fp8(model: Model, weights: Weights, device: torch.device, rowwise: bool, tensor_ranks: int) -> Weights:
    """As `use_nf4`. Frozen weights are cast once, with scales from the whole weight."""
    chosen, products = cast_once(model, tensor_ranks), {}
    for projection in projections(model).values():
        projection.products = fp8.FP8(rowwise, device)
    for name, projection in chosen.items():
        _store_as(projection, (projection.outputs, projection.inputs // 2, 1 + rowwise), torch.bfloat16)
        projection.products = products[name] = fp8.FrozenFP8(rowwise, device)

    def convert(name: str, region: Region) -> Tensor:
        packed, scales = fp8.pack(weights.read(name).to(device), fp8.formats(device)[0], rowwise)
        if rowwise:
            scales = [scale[own.start : own.stop] for scale, own in zip(scales, chosen[name].own, strict=True)]
        products[name].scales = [scale.clone() for scale in scales]
        return packed[region]

    return _Converted(weights, {name: tuple(one.weight.shape) for name, one in chosen.items()}, convert)
