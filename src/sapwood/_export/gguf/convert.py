"""Describes a model to llama.cpp by its family. It reads no weights, and doesn't need the gguf extra."""

from collections.abc import Iterable

from sapwood._errors import Refused
from sapwood._models.config import ModelConfig
from sapwood._models.families.gguf.conversion import Conversion, Recipe
from sapwood._models.families.gguf.names import gguf_names
from sapwood._models.families.registry import FAMILIES
from sapwood._models.files.pretrained import PretrainedModel


def convert(base: PretrainedModel, config: ModelConfig, names: Iterable[str]) -> Conversion:
    """Returns the model's GGUF metadata and tensor recipes, as the function for its family fills them in."""
    family = base.text_config.model_type
    describe_in_gguf = FAMILIES[family].in_gguf
    if describe_in_gguf is None:
        raise Refused(f"Sapwood can't put the {family} family in GGUF. Use --format hf.")
    tensors = {gguf_name: Recipe(name) for name, gguf_name in gguf_names(config, names).items()}
    rope_parameters = getattr(base.text_config, "rope_parameters", None) or {}
    model = Conversion(config, rope_parameters, base.context, tensors)
    describe_in_gguf(model)
    return model
