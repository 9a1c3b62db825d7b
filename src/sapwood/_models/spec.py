"""Defines `ModelSpec`, which says which model a run trains and is the one way to build it.

The model is the "tuned decoder", Sapwood's own implementation, wherever that supports it. Otherwise it is the model's
transformers class. A "tower" is a part of a multimodal model outside its language model, such as the vision encoder.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from sapwood._config.schema import Lora
from sapwood._errors import Refused
from sapwood._models.causal_lm import CausalLM
from sapwood._models.config import ModelConfig
from sapwood._models.decoder import Decoder
from sapwood._models.execution import Execution
from sapwood._models.families.hf_config import Unsupported
from sapwood._models.families.mtp import with_mtp
from sapwood._models.families.registry import MULTIMODAL, model_config_of
from sapwood._models.families.vision import VISION
from sapwood._models.files.pretrained import PretrainedModel
from sapwood._models.files.sources import shapes_of
from sapwood._models.hf import classes as hf_classes
from sapwood._models.hf.causal_lm import HFCausalLM
from sapwood._models.hf.probe import ClassProbe, probe_class
from sapwood._models.nn.factory import ModuleFactory
from sapwood._models.nn.formats import WEIGHT_FORMATS
from sapwood._models.nn.layers import projections
from sapwood._models.nn.lora import check_targets, is_adapter
from sapwood._models.nn.qat import apply_roundings
from sapwood._models.peft.adapters import MergeConfig
from sapwood._models.peft.config import stored_adapter
from sapwood._models.peft.files import is_on_a_tower
from sapwood._models.shipped_roundings import shipped_roundings
from sapwood._models.vision.tower import Tower


@dataclass(frozen=True)
class ModelSpec:
    """All that decides what a model computes and which of its weights train. `Execution` decides how it runs."""

    base: PretrainedModel
    lora: Lora | None = None
    load_balance: float = 0.0  # the weight of the experts' load-balancing term, or the rate of their biases
    is_frozen: bool = False  # for a model that only scores
    vision: str | None = None  # the value of `vision.train`, if the model is given images
    mtp: bool = False  # whether the model has its checkpoint's multi-token prediction (MTP) layer

    def build(self, execution: Execution) -> CausalLM:
        """Builds the model on the meta device.

        It is the tuned decoder if that computes what transformers does, and the transformers class otherwise.
        """
        try:
            config = self._tuned_config()
        except Unsupported as missing:
            if self.vision:
                raise Refused(f"Images need the tuned decoder, which lacks {missing}.") from None
            if self.base.labels:
                raise Refused(f"A scoring head needs the tuned decoder, which lacks {missing}.") from None
            return HFCausalLM(self.base, self.lora, execution, self.is_frozen, str(missing), self._class_probe)
        new_rows = self.base.new_rows if self.lora else range(0)
        tower = None
        if config.vision and execution.stage.is_first:
            trained_parts = self.vision if self.vision and not self.is_frozen else "none"
            tower = Tower(hf_classes.without_weights(self.base), config.vision, trained_parts, execution)
        factory = ModuleFactory(config, self.lora, execution, self.is_frozen)
        decoder = Decoder(factory, new_rows, self.load_balance, tower)
        if qat := WEIGHT_FORMATS[execution.weight_format].qat:
            apply_roundings(decoder, shipped_roundings(self.meta_model, qat))
        return decoder

    @cached_property
    def _class_probe(self) -> ClassProbe:
        return probe_class(self.base)

    def _tuned_config(self) -> ModelConfig:
        """Returns the tuned decoder's config. Raises `Unsupported`, with what it lacks, if it can't run this model."""
        base = self.base
        model_type = base.config.model_type
        if base.uses_remote_code:
            raise Unsupported("its own code")
        config = model_config_of(base.config, base.length or base.context)
        if base.keeps_class:
            raise Unsupported("the path that the run began on")
        if model_type in MULTIMODAL and base.adapter:
            adapter_names = stored_adapter(base.adapter).shapes
            if any(is_on_a_tower(name) for name in adapter_names):
                raise Unsupported("an adapter on its other towers")
        if config.per_layer_table and self.lora and base.new_rows:
            raise Refused("This model has an embedding for each layer, so new_tokens needs all weights to train.")
        if base.labels:
            return replace(config, labels=len(base.labels), tie_word_embeddings=False, logit_cap=0.0, logit_scale=1.0)
        if self.mtp:
            config = with_mtp(config)
        if self.vision:
            return replace(config, vision=VISION[model_type](base.config))
        return config

    @cached_property
    def without_mtp(self) -> "ModelSpec":
        """Returns the spec of the model itself, as transformers and llama.cpp run it."""
        return replace(self, mtp=False) if self.mtp else self

    @property
    def is_tuned(self) -> bool:
        """Returns whether the model runs as the tuned decoder."""
        return isinstance(self.meta_model, Decoder)

    @property
    def _leaves_towers_out(self) -> bool:
        """Returns whether the model is a multimodal one whose language model runs as the tuned decoder."""
        return self.base.config.model_type in MULTIMODAL and self.is_tuned

    @cached_property
    def tower_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the tensors that the declared transformers class has outside its language model."""
        return hf_classes.tower_shapes(self.base) if self._leaves_towers_out else {}

    @property
    def tower_parameters(self) -> int:
        """Returns the number of the towers' parameters that the built model leaves out."""
        tower = self.meta_model.tower
        included = sum(weight.numel() for weight in tower.parameters()) if tower else 0
        if not self._leaves_towers_out:
            return 0
        return hf_classes.tower_parameters(self.base) - included

    @cached_property
    def vision_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the vision tower's and the projector's tensors, if the model is given images."""
        tower = self.meta_model.tower
        names = tower.names() if tower else ()
        return {name: tuple(tensor.shape) for name, tensor in self.meta_model.state_dict().items() if name in names}

    @property
    def tuned_config(self) -> ModelConfig | None:
        """Returns the tuned decoder's config, or None if the tuned decoder can't run this model."""
        try:
            return self._tuned_config()
        except Unsupported:
            return None

    @cached_property
    def meta_model(self) -> CausalLM:
        """Returns a model to ask questions of. It is whole, in fp32 and on one device, and is never given weights."""
        model = self.build(Execution())
        if self.lora:
            check_targets(model, self.lora)
        return model

    @property
    def trainable_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the weights that train, by name."""
        weights = self.meta_model.named_parameters()
        return {name: tuple(weight.shape) for name, weight in weights if weight.requires_grad}

    @cached_property
    def base_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the language model's tensors that its files hold.

        These include the buffers that a transformers class saves, and no adapters.
        """
        model = self.meta_model
        persistent = model.state_dict().keys()
        buffers = {name: tuple(buffer.shape) for name, buffer in model.named_buffers() if name in persistent}
        shapes = shapes_of(model) | buffers
        return {
            name: shape for name, shape in shapes.items() if not is_adapter(name) and name not in self.vision_shapes
        }

    def merge_config(self, lora: Lora) -> MergeConfig:
        """Returns what is needed to merge an adapter with these settings into the base weights."""
        transposed = any(projection.transposed for projection in projections(self.meta_model).values())
        return MergeConfig(
            lora.scale, transposed, list(self.base.new_rows), lora.targets, self.meta_model.config.is_of_mtp
        )
