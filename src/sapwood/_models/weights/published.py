"""Converts between a model's weights as it keeps them in memory and as they are published.

The two may differ in their names (the model's are called internal here), in how experts are stacked, and in
quantization. Files may also hold carried tensors, which the language model doesn't use and which are exported with it.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sapwood._console import count
from sapwood._models.config import ModelConfig
from sapwood._models.families.mtp import TABLE_COPIES
from sapwood._models.families.registry import TRUNK_OF_MULTIMODAL
from sapwood._models.files import mistral
from sapwood._models.files.quantized import DequantizedSource
from sapwood._models.files.sources import (
    ChainedSource,
    InMemorySource,
    RandomInit,
    RenamedSource,
    SafetensorsSource,
    TensorSource,
    cast,
)
from sapwood._models.files.ties import HEAD
from sapwood._models.hf.classes import as_stored, stored_tower_names, transformers_model
from sapwood._models.peft.stacking import Shapes, StackedSource, UnstackedSource, stack_layouts
from sapwood._models.spec import ModelSpec


class Published(NamedTuple):
    """All the tensors that a model's exported files are to hold."""

    weights: TensorSource
    carried: list[str]  # the names of those among them that lie outside the language model, as an MTP layer does
    carries_towers: bool


def stored_weights(spec: ModelSpec) -> TensorSource:
    """Returns the tensors in the base's files, dequantized, under their published names. Downloads them if need be."""
    base = spec.base
    files = base.weight_files()
    weights: TensorSource = SafetensorsSource(files)
    if files[0].name == mistral.WEIGHTS:
        return mistral.MistralSource(weights, spec.meta_model.config.head_dim)
    if base.quantization:
        return DequantizedSource(weights, base.quantization, base.name)
    return weights


def _internal_name(stored_name: str, config: ModelConfig) -> str:
    """Returns the model's name for a tensor in the files."""
    name = stored_name
    for internal_part, stored_part in config.stored_names.items():
        if not name.startswith(internal_part):
            name = name.replace(stored_part, internal_part, 1)
    if config.carried and config.name_of("trunk") == "model":
        # The language model stands alone, but it may have been saved from a multimodal model.
        return name.replace(f"{TRUNK_OF_MULTIMODAL}.", "model.", 1)
    return name


def _published_name(internal_name: str, config: ModelConfig) -> str:
    """Returns the name under which the family publishes one of the model's tensors."""
    name = internal_name
    for internal_part, stored_part in config.stored_names.items():
        name = name.replace(internal_part, stored_part, 1)
    return name


def with_internal_names(stored: TensorSource, config: ModelConfig) -> TensorSource:
    """Returns stored tensors under the model's names for them."""
    return RenamedSource(stored, {_internal_name(name, config): name for name in stored.shapes})


def carried_names(stored: TensorSource, config: ModelConfig) -> list[str]:
    """Returns the stored names of the carried tensors: towers, multi-token prediction (MTP) layers, and the like."""
    pattern = re.compile("|".join(config.carried) or "(?!)")  # `(?!)` matches nothing
    return [name for name in stored.shapes if pattern.fullmatch(_internal_name(name, config))]


def notes_on_files(spec: ModelSpec) -> Iterator[str]:
    """Yields notes for the user on what becomes of whatever in the base's files isn't simply trained."""
    config = spec.meta_model.config
    if quantized_format := spec.base.quantized_format:
        yield f"The model's {quantized_format} weights are dequantized as they load, and the result isn't quantized."
    carried = carried_names(stored_weights(spec), config) if config.carried else []
    if spec.vision:
        stored_names = stored_tower_names(spec.base, carried)
        carried = [stored_name for name, stored_name in stored_names.items() if name not in spec.trainable_shapes]
    if carried:
        top_modules = {re.sub(r"^((model\.)?(language_model\.)?(layers\.)?\w+).*", r"\1", name) for name in carried}
        where = ", ".join(sorted(top_modules)[:6])
        yield f"Not trained, and exported as they are: {count(len(carried), 'tensor')} in {where}."


def published(spec: ModelSpec, weights: TensorSource, from_files: bool, apart: Collection[str] = ()) -> Published:
    """Returns the model's `weights` as they are to be exported, with the tensors that go beside them.

    If the model started `from_files`, those are the carried tensors of the base's files. Otherwise they are new towers.
    Stacks of experts that are named in `apart` get a tensor for each expert, however the base's files hold them.
    """
    config = spec.meta_model.config
    carried: TensorSource
    if from_files and config.carried:
        stored = stored_weights(spec)
        stored_names = {_internal_name(name, config): name for name in stored.shapes}
        stored_shapes = with_internal_names(stored, config).shapes
        carried = RenamedSource(stored, {name: name for name in carried_names(stored, config)})
    else:
        stored_names = {}
        stored_shapes = {}
        carried = RandomInit(spec.tower_shapes, 0, config.init_std)

    vision_names = [name for name in spec.vision_shapes if name in weights.shapes]
    if vision_names:  # the model has the vision tower, so its weights take the place of those
        tower_names = stored_tower_names(spec.base, carried.shapes)
        tower = RenamedSource(weights, {tower_names[name]: name for name in vision_names})
        carried = ChainedSource(tower, carried)
    language_model = _as_published(spec, weights, stored_names, stored_shapes, apart)
    of_mtp = [name for name in language_model.shapes if config.is_of_mtp(_internal_name(name, config))]
    whole = ChainedSource(_fresh_table_copies(spec, weights, carried), carried, language_model)
    return Published(whole, [*carried.shapes, *of_mtp], bool(spec.tower_shapes))


def _fresh_table_copies(spec: ModelSpec, weights: TensorSource, carried: TensorSource) -> TensorSource:
    """Returns the model's embedding and head under the names of any copies of them that its MTP layer has."""
    config = spec.meta_model.config
    embedding = f"{config.name_of('trunk')}.{config.name_of('embedding')}.weight"
    originals = {"embedding": embedding, "head": embedding if config.tie_word_embeddings else HEAD}
    prefix = config.block_prefix(len(config.main_layers))
    copies = {prefix + name: originals[table] for table, name in TABLE_COPIES.items()}
    return RenamedSource(weights, {name: original for name, original in copies.items() if name in carried.shapes})


def _as_published(
    spec: ModelSpec,
    weights: TensorSource,
    stored_names: dict[str, str],
    stored_shapes: Shapes,
    apart: Collection[str] = (),
) -> TensorSource:
    """Returns the language model's weights under their published names, and in their published shapes.

    `stored_names` maps internal names to those in the base's files, where these are known, and `stored_shapes` to
    the shapes there.
    """
    model = spec.meta_model
    base_only = RenamedSource(weights, {name: name for name in spec.base_shapes})
    unstacked = UnstackedSource(base_only, stack_layouts(model, stored_shapes, apart))
    internal_names = {}
    for name in unstacked.shapes:
        published_name = stored_names.get(name) or _published_name(name, model.config)
        internal_names[published_name] = name
    return model.as_published(RenamedSource(unstacked, internal_names))


def to_transformers_model(spec: ModelSpec, weights: TensorSource, dtype: torch.dtype, **options: Any) -> Any:
    """Returns the model's transformers class with these weights. Towers that it doesn't need take no memory."""
    language_model = _as_published(spec, weights, {}, {})
    tensors = {name: cast(language_model.read(name).detach(), dtype).contiguous() for name in language_model.shapes}
    towers = {name: torch.zeros((), dtype=dtype).expand(shape) for name, shape in spec.tower_shapes.items()}
    towers |= {name: weights.read(name).detach().to(dtype) for name in spec.vision_shapes}
    # Buffers are loaded once more afterwards, so that they have their exact values whatever `dtype` is.
    buffers = {name: weights.read(name) for name, _ in spec.meta_model.named_buffers() if name in spec.base_shapes}
    model = transformers_model(spec.base, tensors | towers, dtype, **options)
    model.load_state_dict(buffers, strict=False)
    return model


def gradients_from_transformers(spec: ModelSpec, model: Any) -> dict[str, Tensor]:
    """Returns the gradients of a model from `to_transformers_model`, under internal names and with experts stacked."""
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    tower_gradients = {name: gradients.pop(name) for name in spec.vision_shapes if name in gradients}
    source: TensorSource = InMemorySource(gradients)
    if spec.is_tuned:  # Sapwood's own implementation runs it, and not its transformers class
        source = with_internal_names(InMemorySource(as_stored(model, gradients)), spec.meta_model.config)
    source = StackedSource(source, stack_layouts(spec.meta_model, source.shapes))
    of_language_model = {name: source.read(name) for name in source.shapes}
    of_trained_tower = {name: gradient for name, gradient in tower_gradients.items() if name in spec.trainable_shapes}
    return of_language_model | of_trained_tower
