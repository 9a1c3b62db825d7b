"""A model's weights, counted once in the ways that the memory model asks about."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from sapwood._model import formats
from sapwood._model.decoder import Decoder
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
    model: Decoder
    kinds: dict[Kind, int]  # parameters of each
    flops: Flops
    splits: tuple[bool, bool]  # whether tensor parallelism splits the attention, and the MLP

    @classmethod
    def of(cls, model: Decoder, tensor_ranks: int, quantized: bool) -> "Census":
        splits = model.splits(tensor_ranks, quantized)
        units = {id(weight): number for number, block in enumerate(model.blocks) for weight in block.parameters()}
        tables = [model.lm_head.weight, *(table.weight for table in model.embeddings)]
        split = {id(weight) for weight in tables}
        if not model.shape.tied:
            units[id(model.embeddings[0].weight)] = EMBEDDING
        for block in model.blocks:
            for sublayer, is_split in zip(block.sublayers, splits, strict=True):
                for projection in (*sublayer.widening, *sublayer.narrowing) if is_split else ():
                    split.add(id(projection.weight))
                    if projection.rank:
                        split.add(
                            id((projection.lora_B if projection in sublayer.widening else projection.lora_A).weight)
                        )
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
    def largest_projection(self) -> int:
        return max((one.weight.numel() for one in projections(self.model.blocks[-1]).values()), default=0)
