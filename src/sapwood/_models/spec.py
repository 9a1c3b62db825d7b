"""Which model a run trains, and the one way to build it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from sapwood._config.schema import Lora
from sapwood._models.adapters import MergeConfig, is_adapter
from sapwood._models.causal_lm import CausalLM
from sapwood._models.config import ModelConfig
from sapwood._models.decoder import Decoder
from sapwood._models.execution import Execution
from sapwood._models.factory import ModuleFactory
from sapwood._models.families import model_config_of
from sapwood._models.hf_causal_lm import HFCausalLM
from sapwood._models.hf_config import Unsupported
from sapwood._models.layers import projections
from sapwood._models.lora import check_targets
from sapwood._models.pretrained import PretrainedModel
from sapwood._models.sources import shapes_of


@dataclass(frozen=True)
class ModelSpec:
    """All that decides what a model computes and which of its weights train. `Execution` decides how it runs."""

    base: PretrainedModel
    lora: Lora | None = None
    load_balance: float = 0.0  # the weight of the experts' load-balancing term
    is_frozen: bool = False  # for a model that only scores

    def build(self, execution: Execution, layers: Iterable[int] | None = None) -> CausalLM:
        """On the meta device: the tuned decoder if it computes what transformers does, else the transformers class."""
        try:
            config = self._tuned_config()
        except Unsupported as lack:
            return HFCausalLM(self.base, self.lora, execution, self.is_frozen, str(lack))
        new_rows = self.base.new_rows if self.lora else range(0)
        return Decoder(ModuleFactory(config, self.lora, execution, self.is_frozen), new_rows, self.load_balance, layers)

    def _tuned_config(self) -> ModelConfig:
        if self.base.uses_own_code:
            raise Unsupported("its own code")
        return model_config_of(self.base.config, self.base.length or self.base.context)

    @property
    def has_tuned_experts(self) -> bool:
        try:
            return self._tuned_config().has_experts
        except Unsupported:
            return False

    @cached_property
    def meta_model(self) -> CausalLM:
        """For questions about the model: whole, in fp32, on one device, and never given weights."""
        model = self.build(Execution())
        if self.lora:
            check_targets(model, self.lora)
        return model

    @property
    def trainable_shapes(self) -> dict[str, tuple[int, ...]]:
        weights = self.meta_model.named_parameters()
        return {name: tuple(weight.shape) for name, weight in weights if weight.requires_grad}

    @property
    def base_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all that the base's files hold: no adapters, but the buffers that a transformers class saves."""
        model = self.meta_model
        persistent = model.state_dict().keys()
        buffers = {name: tuple(buffer.shape) for name, buffer in model.named_buffers() if name in persistent}
        return {name: shape for name, shape in shapes_of(model).items() if not is_adapter(name)} | buffers

    def merge_config(self, lora: Lora) -> MergeConfig:
        transposed = any(projection.transposed for projection in projections(self.meta_model).values())
        return MergeConfig(lora.scale, transposed, list(self.base.new_rows))
