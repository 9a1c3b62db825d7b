"""Makes a model's modules, each with its adapter, format and tensor-parallel chunk, under the family's names."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor, nn

from sapwood._config.schema import Lora
from sapwood._models.adapters import is_adapter
from sapwood._models.config import ModelConfig
from sapwood._models.execution import Execution, TensorShard
from sapwood._models.formats import storage_for
from sapwood._models.layers import Norm, Projection, ProjectionShard
from sapwood._models.lora import adapter_for


@dataclass(frozen=True)
class ModuleFactory:
    """Passed down through the constructors. It knows the name of the module that is being built."""

    config: ModelConfig
    lora: Lora | None
    execution: Execution
    is_frozen: bool = False
    prefix: str = ""

    @property
    def freezes_base(self) -> bool:
        return self.is_frozen or self.lora is not None

    def within(self, role: str) -> "ModuleFactory":
        return replace(self, prefix=f"{self.prefix}{self.config.name_of(role)}.")

    def norm(self, size: int) -> Norm:
        return Norm(size, self.config.norm)

    def projection(
        self, role: str, inputs: int, outputs: int, bias: bool, style: Literal["colwise", "rowwise"], is_split: bool
    ) -> Projection:
        execution, transposed = self.execution, self.config.transposed
        tensor = execution.tensor if is_split else TensorShard()
        if style == "colwise":
            shard = ProjectionShard(tensor.chunk(outputs), range(inputs))
        else:
            shard = ProjectionShard(range(outputs), tensor.chunk(inputs), bias_share=1 / tensor.size)
        adapter = adapter_for(self.prefix + self.config.name_of(role), self.lora, execution.lora_in_place)
        storage = storage_for(inputs, outputs, transposed, self.freezes_base, execution)
        return Projection(inputs, outputs, bias, transposed, adapter, storage, shard)

    def set_trainable(self, model: nn.Module) -> None:
        """The last step of a model's constructor: says which weights train, and so which dtype each has."""
        for name, weight in model.named_parameters():
            if self.freezes_base and not is_adapter(name):
                weight.requires_grad_(False)
            weight.data = weight.data.to(self.execution.trained_dtype if weight.requires_grad else self.execution.dtype)


class NamedModule(nn.Module):
    """Its children have the names of the family's checkpoints, and the code finds them by their roles."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self._names: dict[str, str] = {}

    def add(self, role: str, module: nn.Module) -> None:
        self._names[role] = self.config.name_of(role)
        self.add_module(self._names[role], module)

    def child(self, role: str) -> Any:
        return getattr(self, self._names[role])

    def normalize(self, role: str, x: Tensor) -> Tensor:
        """With the norm of that role, if the family has one."""
        return self.child(role)(x) if role in self._names else x
