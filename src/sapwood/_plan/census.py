"""A model's weights, counted once in the ways that the memory model asks about."""

import itertools
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sapwood._model import formats
from sapwood._model.decoder import Decoder
from sapwood._model.interface import Model
from sapwood._model.lora import projections
from sapwood._plan.flops import Flops


class Kind(NamedTuple):
    unit: int  # a block's number, or EMBEDDING, or ROOT; FSDP gathers a unit at a time
    trains: bool
    is_split: bool  # by tensor parallelism
    is_matrix: bool
    quantizable: bool
    cast_once: bool


EMBEDDING, ROOT = -2, -1


@dataclass(frozen=True)
class Census:
    model: Model
    kinds: dict[Kind, int]  # parameters of each
    flops: Flops
    splits: tuple[bool, bool]  # whether tensor parallelism splits the attention, and the MLP

    @classmethod
    def of(cls, model: Model, tensor_ranks: int, quantized: bool) -> "Census":
        splits = model.splits(tensor_ranks, quantized)
        units = {id(weight): number for number, block in enumerate(model.blocks) for weight in block.parameters()}
        split = _split_weights(model, splits) if isinstance(model, Decoder) else set()
        if not model.shape.tied:
            units[id(model.embeddings[0].weight)] = EMBEDDING
        quantizable, cast_once = formats.quantizable(model), formats.cast_once(model, tensor_ranks)
        kinds = Counter[Kind]()
        for name, weight in model.named_parameters():
            place = units.get(id(weight), ROOT), weight.requires_grad, id(weight) in split
            kinds[Kind(*place, weight.ndim > 1, name in quantizable, name in cast_once)] += weight.numel()
        return cls(model, dict(kinds), Flops.of(model), splits)

    @property
    def parameters(self) -> int:
        return sum(self.kinds.values())

    @property
    def trainable(self) -> int:
        return sum(count for kind, count in self.kinds.items() if kind.trains)

    @property
    def active(self) -> int:
        """The parameters that a token goes through."""
        layers = zip(self.model.blocks, self.model.shape.layers, strict=True)
        idle = (block.mlp.members[layer.experts.active :] for block, layer in layers if layer.experts)
        return self.parameters - sum(
            weight.numel() for members in idle for one in members for weight in one.parameters()
        )

    @cached_property
    def largest_projection(self) -> int:
        """With experts, all of them stacked."""
        experts, last = self.model.shape.layers[-1].experts, projections(self.model.blocks[-1]).values()
        stacked = experts.count * experts.width * self.model.shape.width if experts else 0
        return max(stacked, *(one.weight.numel() for one in last), 0)


def _split_weights(model: Decoder, splits: tuple[bool, bool]) -> set[int]:
    weights = [model.lm_head.weight, *(table.weight for table in model.embeddings)]
    for block in model.blocks:
        for sublayer in itertools.compress(block.sublayers, splits):
            weights += [one.weight for one in (*sublayer.widening, *sublayer.narrowing)]
            weights += [one.lora_B.weight for one in sublayer.widening if one.rank]
            weights += [one.lora_A.weight for one in sublayer.narrowing if one.rank]
    return set(map(id, weights))
