"""A model's weights, counted once in the ways that the memory model asks about."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from sapwood._models.causal_lm import CausalLM, Feature
from sapwood._models.costs import Flops
from sapwood._models.formats import suits_frozen_fp8, suits_nf4
from sapwood._models.layers import projections

EMBEDDING, ROOT = -2, -1


class ParamKind(NamedTuple):
    """Parameters of one kind cost the same memory each."""

    unit: int  # a block's number, or EMBEDDING, or ROOT; FSDP gathers a unit at a time
    trains: bool
    is_split: bool  # by tensor parallelism
    is_matrix: bool
    suits_nf4: bool
    suits_frozen_fp8: bool
    is_stack: bool


@dataclass(frozen=True)
class ParamStats:
    """Counted on the meta device, for one degree of tensor parallelism."""

    model: CausalLM
    kinds: dict[ParamKind, int]  # parameters of each
    flops: Flops
    splits: tuple[bool, bool]  # whether tensor parallelism splits the attention, and the MLP

    @classmethod
    def of(cls, model: CausalLM, tensor_ranks: int, quantized: bool) -> "ParamStats":
        splits = model.splits(tensor_ranks, quantized)
        units = {weight: number for number, block in enumerate(model.blocks) for weight in block.parameters()}
        if not model.config.tie_word_embeddings:
            units[model.embeddings[0].weight] = EMBEDDING
        split = _split_weights(model, splits) if model.supports(Feature.SHARDED_FORESTS) else set()
        frozen = [one for one in projections(model).values() if not one.weight.requires_grad]
        in_nf4 = {one.weight for one in frozen if suits_nf4(one.inputs, one.transposed)}
        in_fp8 = {
            one.weight for one in frozen if suits_frozen_fp8(one.inputs, one.outputs, one.transposed, tensor_ranks)
        }
        kinds = Counter[ParamKind]()
        for weight in model.parameters():
            place = units.get(weight, ROOT), weight.requires_grad, weight in split
            kinds[ParamKind(*place, weight.ndim > 1, weight in in_nf4, weight in in_fp8, weight.ndim == 3)] += (
                weight.numel()
            )
        return cls(model, dict(kinds), model.flops(), splits)

    @property
    def parameters(self) -> int:
        return sum(self.kinds.values())

    @property
    def trainable(self) -> int:
        return sum(count for kind, count in self.kinds.items() if kind.trains)

    @property
    def active(self) -> int:
        """The parameters that a token goes through."""
        return self.parameters - self.model.idle_parameters()

    @cached_property
    def largest_projection(self) -> int:
        """With experts, all of them stacked."""
        return max((one.weight.numel() for one in projections(self.model).values()), default=0)


def _split_weights(model: CausalLM, splits: tuple[bool, bool]) -> set[Tensor]:
    weights = [table.weight for table in model.embeddings] + ([] if model.config.labels else [model.lm_head.weight])
    for block in model.blocks:
        for sublayer in (one for one in block.sublayers if one.is_among(splits)):
            weights += [one.weight for one in (*sublayer.colwise, *sublayer.rowwise)]
            weights += [one.lora_B.weight for one in sublayer.colwise if one.rank]
            weights += [one.lora_A.weight for one in sublayer.rowwise if one.rank]
    return set(weights)
