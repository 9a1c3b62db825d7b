"""Makes a model's modules, each with its adapter, weight format and tensor-parallel chunk, under the family's names.

A module's "role" is the name by which Sapwood's code knows it, such as "q". `ModelConfig.name_of` gives the name that
the family's checkpoints have for it, such as "q_proj".
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor, nn

from sapwood._config.schema import Lora
from sapwood._models.config import INLINE, ModelConfig, MoEConfig, NormConfig
from sapwood._models.execution import Execution, TensorShard, chunk_of
from sapwood._models.nn.experts import StackedProjection
from sapwood._models.nn.formats import WEIGHT_FORMATS, WeightShape
from sapwood._models.nn.layers import AdapterConfig, Norm, Projection, ProjectionShard, Storage
from sapwood._models.nn.lora import adapter_for, is_adapter
from sapwood._models.nn.score_head import SCORE

Style = Literal["colwise", "rowwise"]  # whether tensor parallelism divides a projection's outputs or its inputs


@dataclass(frozen=True)
class ModuleFactory:
    """Makes norms and projections. It is passed down through the constructors of a model's modules."""

    config: ModelConfig
    lora: Lora | None
    execution: Execution
    is_frozen: bool = False
    prefix: str = ""  # the full name of the module that is being built, with a dot after it

    @property
    def freezes_base(self) -> bool:
        """Returns whether the base model's weights are frozen."""
        return self.is_frozen or self.lora is not None

    def within(self, role: str) -> "ModuleFactory":
        """Returns the factory with which to build the child module that has this role."""
        name = self.config.name_of(role)
        if name == INLINE:
            return self
        return replace(self, prefix=f"{self.prefix}{name}.")

    def norm(self, size: int, kind: NormConfig | None = None) -> Norm:
        """Makes a norm of this kind, or by default of the model's."""
        return Norm(size, kind or self.config.norm)

    def norm_of_streams(self) -> Norm:
        """Makes a norm for the residual streams, which norms each of them alone."""
        count = self.config.stream_count
        return Norm(count * self.config.hidden_size, self.config.norm, groups=count)

    def storage(self, shape: WeightShape) -> Storage:
        """Returns how a weight of this shape is kept and multiplied by."""
        weight_format = WEIGHT_FORMATS[self.execution.weight_format]
        return weight_format.storage(shape, self.freezes_base, self.execution)

    def projection(
        self, role: str, inputs: int, outputs: int, bias: bool, style: Style = "colwise", is_split: bool = False
    ) -> Projection:
        """Makes a linear layer, with an adapter if LoRA targets it. Tensor parallelism divides it if `is_split`."""
        storage = self.storage(WeightShape(inputs, outputs, self.config.transposed))
        shard = self._shard(inputs, outputs, style, is_split)
        return Projection(inputs, outputs, bias, self.config.transposed, self._adapter(role), storage, shard)

    def stack(
        self, role: str, moe: MoEConfig, inputs: int, outputs: int, style: Style, is_split: bool
    ) -> StackedProjection:
        """Makes one projection for all of a layer's experts, with their weights stacked."""
        storage = self.storage(WeightShape(inputs, outputs, is_stack=True))
        adapter = self._adapter(role, moe.num_experts)
        shard = self._shard(inputs, outputs, style, is_split)
        local_experts = chunk_of(moe.num_experts, self.execution.experts.rank, self.execution.experts.ranks)
        return StackedProjection(
            moe.num_experts,
            inputs,
            outputs,
            bias=moe.biased,
            files=moe.files,
            adapter=adapter,
            storage=storage,
            shard=replace(shard, experts=local_experts),
            is_a_parameter_in_peft="gate" not in moe.projections,
            names_apart=moe.names_apart,
        )

    def _adapter(self, role: str, experts: int = 0) -> AdapterConfig | None:
        name = self.prefix + self.config.name_of(role)
        return adapter_for(name, self.lora, self.execution.lora_in_place, experts, self.config.unadapted)

    def _shard(self, inputs: int, outputs: int, style: Style, is_split: bool) -> ProjectionShard:
        """Returns the part of a projection that this device has."""
        tensor = self.execution.tensor if is_split else TensorShard()
        if style == "colwise":
            return ProjectionShard(tensor.chunk(outputs), range(inputs))
        return ProjectionShard(range(outputs), tensor.chunk(inputs), bias_share=1 / tensor.size)

    def set_trainable(self, model: nn.Module) -> None:
        """Freezes the weights that don't train, and gives each weight its dtype. A constructor calls it last."""
        for module in model.modules():
            if isinstance(module, NamedModule) and module.gets_no_gradient:
                for name, weight in module.named_parameters():
                    weight.requires_grad_(is_adapter(f".{name}") and not self.is_frozen)
        for name, weight in model.named_parameters():
            is_trained_score_head = name == SCORE and not self.is_frozen
            if self.freezes_base and not is_adapter(name) and not is_trained_score_head:
                weight.requires_grad_(False)
            dtype = self.execution.trained_dtype if weight.requires_grad else self.execution.dtype
            weight.data = weight.data.to(dtype)


class NamedModule(nn.Module):
    """A module whose children are registered under the family's checkpoint names, and are looked up by their roles."""

    gets_no_gradient = False  # if so, its weights stay frozen even where all others train

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self._names: dict[str, str] = {}  # by role
        self._inline: dict[str, nn.Module] = {}  # by role

    def add(self, role: str, module: nn.Module) -> None:
        """Registers a child under the family's name for its role. If that is `INLINE`, registers its children."""
        name = self.config.name_of(role)
        if name != INLINE:
            self._names[role] = name
            self.add_module(name, module)
            return
        self._inline[role] = module
        for child_name, child in module.named_children():
            self.add_module(child_name, child)

    def has(self, role: str) -> bool:
        """Returns whether a child with this role was added."""
        return role in self._names or role in self._inline

    def child(self, role: str) -> Any:
        """Returns the child that has this role."""
        if role in self._inline:
            return self._inline[role]
        return getattr(self, self._names[role])

    @property
    def roles(self) -> list[str]:
        """Returns the roles of the children that were added."""
        return [*self._names, *self._inline]

    def pin_children(self, children: dict[str, nn.Module]) -> None:
        """Makes `child` return these modules for their roles, without `nn.Module`'s slow lookup."""
        self._inline = children

    def initial_values(self) -> dict[str, Tensor]:
        """Returns initial values for training from random weights, by parameter name.

        They are for those of the module's own parameters that are initialized neither as matrices nor as norms are.
        """
        return {}

    def normalize(self, role: str, x: Tensor) -> Tensor:
        """Applies the norm that has this role. Returns x unchanged if the family has no such norm."""
        return self.child(role)(x) if role in self._names else x


def initial_values(model: nn.Module) -> dict[str, Tensor]:
    """Returns the special initial values that a model's modules declare, by each parameter's full name."""
    values_by_name = {}
    for path, module in model.named_modules():
        if isinstance(module, NamedModule):
            for name, values in module.initial_values().items():
                values_by_name[f"{path}.{name}"] = values
    return values_by_name
