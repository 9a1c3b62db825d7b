"""Lists a model's weights and blocks once, in the ways that the planner asks about them.

Blocks with the same layer config and the same weights are of one kind, so that the planner can size one for all.
A kind is named by the index of its first layer.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from sapwood._models.causal_lm import CausalLM, Feature
from sapwood._models.costs import ActivationSizes, BlockMemory, BlockTraffic, Flops
from sapwood._models.execution import Splits
from sapwood._models.nn.formats import WeightFormat, WeightShape
from sapwood._models.nn.layers import projections
from sapwood._models.nn.qat import changes_in_training
from sapwood._models.shipped_roundings import shipped_roundings

T = TypeVar("T")


class Param(NamedTuple):
    """What the planner knows about one tensor of weights."""

    shape: tuple[int, ...]
    trains: bool
    split_dim: int | None  # the dimension that tensor parallelism divides
    is_of_experts: bool
    is_packed: bool  # whether it is stored in the weight format
    is_in_the_tower: bool = False  # every rank of the first stage has the whole vision tower
    is_rounded: bool = False  # whether `qat` rounds it anew in each step
    is_a_projection: bool = False  # whether it is a projection's own weight


Params = tuple[Param, ...]


@dataclass(frozen=True, eq=False)
class ParamStats:
    """A description of a model's weights, for one weight format and tensor-parallel size."""

    model: CausalLM
    flops: Flops
    splits: Splits
    kind_of_layer: tuple[int, ...]
    kinds: dict[int, Params]  # the weights of one block of each kind
    embedding: Params  # the token embedding
    before_blocks: Params  # all else that comes before the blocks
    after_blocks: Params  # without a head that is tied
    has_bf16_base: bool = False  # whether the base is frozen, and its files are in bf16
    _memo: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, model: CausalLM, tensor_ranks: int, weight_format: WeightFormat, divides_experts: bool = False
    ) -> "ParamStats":
        """Describes a model's weights, which may be on the meta device."""
        splits = model.splits(tensor_ranks, weight_format, divides_experts)
        describe = _make_describer(model, splits, tensor_ranks, weight_format)
        params_by_layer = [describe(block.parameters()) for block in model.blocks]
        signatures = list(zip(model.config.layers, params_by_layer, strict=True))
        kind_of_layer = tuple(signatures.index(signature) for signature in signatures)

        embedding = set(model.embeddings[0].parameters())
        listed = embedding | {weight for block in model.blocks for weight in block.parameters()}
        before = [weight for module in model.before_blocks for weight in module.parameters() if weight not in listed]
        if model.tower:
            before += model.tower.parameters()
        listed.update(before)
        after = [weight for weight in model.parameters() if weight not in listed]
        return cls(
            model=model,
            flops=model.flops(),
            splits=splits,
            kind_of_layer=kind_of_layer,
            kinds={kind: params_by_layer[kind] for kind in kind_of_layer},
            embedding=describe(embedding),
            before_blocks=describe(before),
            after_blocks=describe(after),
        )

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Returns `compute()`, calling it only once for each key. The thousands of plans have much in common."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def block_memory(self, sizes: ActivationSizes) -> dict[int, BlockMemory]:
        """Returns the activation memory of one block of each kind."""
        return self.cached(sizes, lambda: {kind: self.model.block_memory(kind, sizes) for kind in self.kinds})

    @cached_property
    def block_traffic(self) -> dict[int, BlockTraffic]:
        """What ranks exchange in one block of each kind."""
        return {kind: self.model.block_traffic(kind, self.splits) for kind in self.kinds}

    @cached_property
    def parameters(self) -> int:
        """The number of parameters in the model."""
        return sum(weight.numel() for weight in self.model.parameters())

    @cached_property
    def trainable(self) -> int:
        """The number of parameters that train."""
        return sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)

    @cached_property
    def tower(self) -> tuple[int, int]:
        """The number of parameters in the vision tower and its projector, and the number of those that train."""
        params = [param for param in self.before_blocks if param.is_in_the_tower]
        total = sum(prod(param.shape) for param in params)
        trained = sum(prod(param.shape) for param in params if param.trains)
        return total, trained

    @cached_property
    def trains_all(self) -> bool:
        """Whether the model's own weights train, as in full fine-tuning."""
        return self.model.trains_all

    @property
    def active(self) -> int:
        """The number of parameters that a token goes through."""
        return self.parameters - self.model.idle_parameters()

    def largest_projection(self, tensor_ranks: int, expert_ranks: int) -> float:
        """Returns the elements in a block's largest weight on one device. A device's experts count as one stack."""

        def local_size(param: Param) -> float:
            ranks = expert_ranks if param.is_of_experts and expert_ranks > 1 else tensor_ranks
            return prod(param.shape) / ranks

        return max(local_size(param) for params in self.kinds.values() for param in params)


def _make_describer(
    model: CausalLM, splits: Splits, tensor_ranks: int, weight_format: WeightFormat
) -> Callable[[Iterable[Tensor]], Params]:
    """Returns a function that turns some of the model's weights into `Param`s."""
    split_dims = _split_dims(model, splits) if model.supports(Feature.SHARDED_FORESTS) else {}

    expert_weights: set[Tensor] = set()
    if model.supports(Feature.DIVIDED_LAYERS):
        for block in model.blocks:
            if experts := block.routed_experts:
                expert_weights.update(experts.parameters())

    packed_weights: set[Tensor] = set()
    for projection in projections(model).values():
        is_frozen = not projection.weight.requires_grad
        if is_frozen and weight_format.packs(WeightShape.of(projection), tensor_ranks):
            packed_weights.add(projection.weight)

    rounded_weights: set[Tensor] = set()
    if weight_format.qat:
        for name in shipped_roundings(model, weight_format.qat):
            module: Any = model.get_submodule(name.removesuffix(".weight"))
            if changes_in_training(module):
                rounded_weights.add(module.weight)

    tower_weights = set(model.tower.parameters()) if model.tower else set()
    projection_weights = {projection.weight for projection in projections(model).values()}

    def describe(weights: Iterable[Tensor]) -> Params:
        return tuple(
            Param(
                shape=tuple(weight.shape),
                trains=weight.requires_grad,
                split_dim=split_dims.get(weight),
                is_of_experts=weight in expert_weights,
                is_packed=weight in packed_weights,
                is_in_the_tower=weight in tower_weights,
                is_rounded=weight in rounded_weights,
                is_a_projection=weight in projection_weights,
            )
            for weight in weights
        )

    return describe


def _split_dims(model: CausalLM, splits: Splits) -> dict[Tensor, int]:
    """Returns, for each weight that tensor parallelism divides, the dimension that it divides."""
    dims: dict[Tensor, int] = {table.weight: 0 for table in model.embeddings}
    if not model.config.labels:
        dims[model.lm_head.weight] = 0
    for block in model.blocks:
        for sublayer in block.sublayers:
            if sublayer.is_split_by(splits):
                for owner, name, dim in sublayer.split_weights():
                    dims[getattr(owner, name)] = dim
    return dims
