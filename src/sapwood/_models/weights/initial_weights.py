"""Chooses the weights that a model starts from: pretrained or random, with or without an adapter that came with them.

A spec `is_tuned` if Sapwood's own decoder runs the model, and not its transformers class. Carried tensors are those in
the base's files that aren't part of the language model that trains, such as a vision tower's.
"""

import math
from collections.abc import Iterable

import torch

from sapwood._console import count, warn
from sapwood._errors import Refused, first_line
from sapwood._models.causal_lm import CausalLM
from sapwood._models.decoder import Decoder
from sapwood._models.files.pretrained import PretrainedModel
from sapwood._models.files.sources import (
    ChainedSource,
    InMemorySource,
    RandomInit,
    RenamedSource,
    SafetensorsSource,
    TensorSource,
    check_shapes,
    shapes_of,
)
from sapwood._models.files.ties import HEAD, find_embedding, has_separate_head
from sapwood._models.hf.classes import auto_class, new_transformers_model, stored_tower_names, transformers_model
from sapwood._models.nn.factory import initial_values
from sapwood._models.nn.layers import Norm
from sapwood._models.nn.recurrent import Convolution
from sapwood._models.nn.score_head import SCORE
from sapwood._models.peft.adapters import AdapterInit, MergedSource, ResizedEmbeddings
from sapwood._models.peft.config import lora_of, peft_settings, stored_adapter
from sapwood._models.peft.files import MTP_ADAPTER, from_peft
from sapwood._models.peft.stacking import StackedSource, stack_layouts, stored_shapes
from sapwood._models.spec import ModelSpec
from sapwood._models.weights.published import carried_names, stored_weights, with_internal_names

# The endings of names that files may hold although the model has no use for them.
_HARMLESS_EXTRAS = (HEAD, "rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")


def initial_weights(spec: ModelSpec, init: str = "pretrained", seed: int = 0) -> TensorSource:
    """Returns a source of every weight that the model starts from, its adapters included.

    An adapter that comes with the base goes on training if the spec has LoRA, and is otherwise merged in.
    """
    model = spec.meta_model
    adapter = spec.base.adapter if init == "pretrained" else None
    drawn = RandomInit(shapes_of(model), seed, model.config.init_std, _init_factors(model))
    if init == "pretrained":
        base = _pretrained_weights(spec)
    elif spec.is_tuned:
        base = ChainedSource(_fixed_initial_values(spec), drawn)
    else:
        base = _drawn_by_transformers(spec, seed)

    adapter_weights: TensorSource = InMemorySource({})
    if adapter:
        adapter_weights = _adapter_weights(spec, adapter)
        # This also checks that the adapter fits the base, so it is made even if nothing is to be merged.
        merged = MergedSource(base, adapter_weights, spec.merge_config(lora_of(adapter, by_layer=True)))
        if not spec.lora:
            return ChainedSource(merged, drawn)
        lora_shapes = {name: shape for name, shape in drawn.shapes.items() if ".lora_" in name}
        if not any(map(model.config.is_of_mtp, adapter_weights.shapes)):  # whose adapters then start anew
            lora_shapes = {name: shape for name, shape in lora_shapes.items() if not model.config.is_of_mtp(name)}
        check_shapes(lora_shapes, adapter_weights, adapter.name, ignored_suffixes=["trainable_tokens_delta"])
    if not spec.lora:
        return ChainedSource(base, drawn)
    derived_from_base = AdapterInit(base, drawn.shapes, spec.merge_config(spec.lora))
    return ChainedSource(adapter_weights, derived_from_base, base, drawn)


def result_weights(spec: ModelSpec, result: PretrainedModel) -> TensorSource:
    """Returns the weights that a run trained, read back from the adapter or the model that it exported."""
    if spec.lora:
        return _adapter_weights(spec, result)
    stored = with_internal_names(SafetensorsSource(result.weight_files()), spec.meta_model.config)
    return StackedSource(stored, stack_layouts(spec.meta_model, stored.shapes))


def _adapter_weights(spec: ModelSpec, adapter: PretrainedModel) -> TensorSource:
    """Returns a PEFT adapter's tensors under the model's names, and in its shapes."""
    model = spec.meta_model
    trunk = model.config.name_of("trunk") if spec.is_tuned else None
    weights = from_peft(stored_adapter(adapter), peft_settings(adapter), trunk, has_stacks=bool(stack_layouts(model)))
    mtp_file = adapter.folder / MTP_ADAPTER
    if spec.mtp and mtp_file.exists():
        return ChainedSource(weights, SafetensorsSource([mtp_file]))
    return weights


def _init_factors(model: CausalLM) -> dict[str, float]:
    """Returns what to multiply the usual initial values by, for the weights that need other values."""
    weight_names = {module: f"{name}.weight" for name, module in model.named_modules()}
    factors = {}
    for module, name in weight_names.items():
        if isinstance(module, Norm) and module.norm.offset:  # the offset is added to the weight
            factors[name] = 0.0
    factors[SCORE] = 0.05  # a pretrained model's states are large, so the usual head would start with strong opinions
    for module, name in weight_names.items():
        if isinstance(module, Convolution):  # the standard deviation that PyTorch's convolutions have
            kernel_size = module.weight.shape[2]
            factors[name] = 1 / math.sqrt(3 * kernel_size) / model.config.init_std
    if isinstance(model, Decoder):
        # A deep model's sublayers each add less to the sum of them all.
        blocks = model.blocks
        for block in blocks:
            for sublayer in block.sublayers:
                for projection in sublayer.rowwise:
                    factors[weight_names[projection]] = 1 / math.sqrt(2 * len(blocks))
    return factors


def _fixed_initial_values(spec: ModelSpec) -> TensorSource:
    """Returns the tensors of a new model that aren't drawn: its saved buffers, and parameters with set first values."""
    model = spec.meta_model
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in spec.base_shapes | spec.vision_shapes}
    return InMemorySource(buffers | initial_values(model))


def _pretrained_weights(spec: ModelSpec) -> TensorSource:
    """Returns the base's weights under the model's names, and in its shapes. Refuses files that don't fit it."""
    base = spec.base
    model = spec.meta_model
    stored = stored_weights(spec)
    carried = set(carried_names(stored, model.config))
    language_model = RenamedSource(stored, {name: name for name in stored.shapes if name not in carried})
    weights = with_internal_names(language_model, model.config)
    trunk = next(iter(spec.base_shapes)).partition(".")[0]
    if not any(name.startswith(f"{trunk}.") for name in weights.shapes):  # saved without its head, as GPT-2 was
        weights = RenamedSource(weights, {f"{trunk}.{name}": name for name in weights.shapes})
    weights = _with_embedding_and_head(weights, base, spec.base_shapes)

    layouts = stack_layouts(model, weights.shapes)
    expected = stored_shapes(spec.base_shapes, layouts)
    if "id2label" in base.changes and SCORE not in weights.shapes:  # a new head, which is drawn
        expected.pop(SCORE, None)
    if not spec.is_tuned:
        _warn_of_unused(spec, weights, expected, trunk)
        if not expected.keys() <= weights.shapes.keys():
            weights = _loaded_by_transformers(base, stored)
            layouts = stack_layouts(model, weights.shapes)
            expected = stored_shapes(spec.base_shapes, layouts)
    if base.spellings:
        vocab_size = model.config.vocab_size
        tables = [name for name, shape in expected.items() if shape[:1] == (vocab_size,) and ".layers." not in name]
        weights = ResizedEmbeddings(weights, tables, base.spellings)

    ignored_suffixes = _HARMLESS_EXTRAS if spec.is_tuned else [""]  # every name ends in the empty string
    check_shapes(expected, weights, base.name, ignored_suffixes)
    return ChainedSource(StackedSource(weights, layouts), _tower_weights(spec, stored, carried))


def _tower_weights(spec: ModelSpec, stored: TensorSource, carried: Iterable[str]) -> TensorSource:
    """Returns the weights of the vision tower and its projector, or none if the model isn't given images."""
    stored_names = stored_tower_names(spec.base, carried) if spec.vision else {}
    tower = RenamedSource(stored, {name: stored_names[name] for name in spec.vision_shapes if name in stored_names})
    check_shapes(spec.vision_shapes, tower, spec.base.name, ignored_suffixes=())
    return tower


def _with_embedding_and_head(
    weights: TensorSource, base: PretrainedModel, expected: dict[str, tuple[int, ...]]
) -> TensorSource:
    """Returns the weights with a tied table under each name that the model expects. Files may hold it under either."""
    is_tied = getattr(base.config, "tie_word_embeddings", False)
    if is_tied and not base.must_tie and not base.labels and has_separate_head(weights):
        raise Refused(
            f"{base.name}'s config ties the head to the embedding, but its files hold a head of its own. "
            "To keep that, as transformers does, set model_config.tie_word_embeddings=false."
        )
    old_names = {name: name for name in weights.shapes}
    embedding = find_embedding(expected) if is_tied or base.unties else None
    if embedding:
        stored_tables = [name for name in (embedding, HEAD) if name in old_names]
        if stored_tables:
            aliases = {name: stored_tables[0] for name in (embedding, HEAD) if name in expected}
            old_names = aliases | old_names
    return RenamedSource(weights, old_names)


def _warn_of_unused(spec: ModelSpec, weights: TensorSource, expected: dict[str, tuple[int, ...]], trunk: str) -> None:
    """Warns of stored tensors that a transformers class passes over, such as multi-token prediction (MTP) layers."""
    shapes = stored_shapes(spec.base_shapes, stack_layouts(spec.meta_model))
    on_meta = InMemorySource({name: torch.empty(shape, device="meta") for name, shape in shapes.items()})
    used = {*expected, *spec.meta_model.as_published(on_meta).shapes}
    used |= {f"{trunk}.{name}" for name in used}  # as files without the trunk's name have been renamed
    unused = [name for name in weights.shapes if name not in used and not name.endswith(_HARMLESS_EXTRAS)]
    if unused:
        warn(
            f"{spec.base.name}'s class has no place for {count(len(unused), 'stored tensor')}, such as {unused[0]}. "
            "They are neither trained nor exported."
        )


def _loaded_by_transformers(base: PretrainedModel, stored: TensorSource) -> TensorSource:
    """Returns the weights as transformers loads them, for a class that renames or fuses what the files hold.

    Each rank then has the whole model on its host.
    """
    try:
        if base.quantization:
            tensors = {name: stored.read(name) for name in stored.shapes}
            model, loading_info = transformers_model(base, tensors, torch.float32, output_loading_info=True)
        else:
            model, loading_info = auto_class(base).from_pretrained(
                base.folder, trust_remote_code=base.runs_code, output_loading_info=True
            )
    except (OSError, RuntimeError, ValueError) as error:
        raise Refused(f"transformers can't load {base.name}: {first_line(error)[:200]}") from None
    missing = loading_info["missing_keys"]
    return InMemorySource({name: tensor for name, tensor in model.state_dict().items() if name not in missing})


def _drawn_by_transformers(spec: ModelSpec, seed: int) -> TensorSource:
    """Returns random weights as the transformers class initializes them."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        weights = InMemorySource(new_transformers_model(spec.base).state_dict())
        return StackedSource(weights, stack_layouts(spec.meta_model))
