"""Holds the helpers with which the families turn a transformers config into a `ModelConfig`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from sapwood._models.config import (
    AttentionConfig,
    LayerConfig,
    MixerConfig,
    ModelConfig,
    MoEConfig,
    NormConfig,
    RopeConfig,
)
from sapwood._models.families.gguf.conversion import Conversion
from sapwood._models.families.hf_config import HFConfig, Unsupported


class Family(NamedTuple):
    """All that is particular to one model type."""

    describe: Callable[[HFConfig], ModelConfig]
    in_gguf: Callable[[Conversion], None] | None = None  # describes it to llama.cpp, if that can run it


Families = dict[str, Family]  # by model type
# The names of the norms that follow attention and the MLP, in the families that have those.
_INDEXED_LAYER_TYPES = ("indexed_attention", "qwen_sparse_attention")  # the second as in transformers 5.17
POST_NORM_NAMES = {"attention_after": "post_attention_layernorm", "mlp_after": "post_feedforward_layernorm"}


def attention_biases(config: HFConfig) -> tuple[str, ...]:
    """Returns the attention projections that have biases, for `ModelConfig.biased`."""
    return ("qkv", "o") if config.attention_bias else ()


def mlp_biases(config: HFConfig) -> tuple[str, ...]:
    """Returns the MLP's entry for `ModelConfig.biased`, if its projections have biases."""
    return ("mlp",) if config.mlp_bias else ()


def llama_like(
    config: HFConfig,
    window: int | None = None,
    partial_rope: bool = False,
    has_rope: bool = True,
    other_layers: Mapping[str, MixerConfig | None] = {},
    attention: AttentionConfig = AttentionConfig(),  # noqa: B008
    **differences: Any,
) -> ModelConfig:
    """Returns a `ModelConfig` from the fields that Llama and its descendants share.

    `window` is the sliding window, and `partial_rope` says whether the family honours `partial_rotary_factor`.
    `other_layers` has the mixer (the sublayer in attention's place) for each type of layer that isn't attention.
    `differences` are the fields of `ModelConfig` in which the family differs from Llama.
    """
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    layer_by_type = {layer_type: LayerConfig(mixer=mixer) for layer_type, mixer in other_layers.items()}
    for layer_type in sorted(set(layer_types) - layer_by_type.keys()):
        if layer_type not in (
            "sliding_attention",
            *(_INDEXED_LAYER_TYPES if attention.indexer else ["full_attention"]),
        ):
            raise Unsupported(f"layers of type {layer_type}")
        layer_by_type[layer_type] = LayerConfig(
            rope=rope_config(config, layer_type, head_dim, partial_rope) if has_rope else None,
            window=window if layer_type == "sliding_attention" else None,
            mixer=attention,
        )
    # Where `differences` gives a value, Llama's field for it isn't read: the family's config may not have that field.
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=differences.pop("intermediate_size", None) or config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=differences.pop("num_kv_heads", None) or config.num_key_value_heads,
        head_dim=head_dim,
        layers=tuple(layer_by_type[layer_type] for layer_type in layer_types),
        tie_word_embeddings=getattr(config, "tie_word_embeddings", False),
        norm=differences.pop("norm", None) or NormConfig(config.rms_norm_eps),
        init_std=config.initializer_range,
        activation=differences.pop("activation", None) or config.hidden_act,
        pad_token_id=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
        **differences,
    )


def with_experts(model: ModelConfig, moe: MoEConfig, is_sparse: Callable[[int], bool] = lambda _: True) -> ModelConfig:
    """Returns the model with experts in each layer for whose number `is_sparse` is true. By default that is all.

    An MTP layer always gets them.
    """
    layers = [replace(layer, moe=moe) if is_sparse(number) else layer for number, layer in enumerate(model.layers)]
    mtp = model.mtp and replace(model.mtp, layer=replace(model.mtp.layer, moe=moe))
    return replace(model, layers=tuple(layers), mtp=mtp)


def rope_config(config: HFConfig, layer_type: str, head_dim: int, may_be_partial: bool) -> RopeConfig:
    """Returns the RoPE frequencies and scale for one type of layer, with any scaling fixed at the run's length."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters
    options = {}
    if layer_type in parameters:  # the model has a RoPE for each type of layer
        parameters = parameters[layer_type]
        options["layer_type"] = layer_type
    rope_type = parameters["rope_type"]
    rotary_factor = parameters.get("partial_rotary_factor") or 1
    if rotary_factor != 1 and not may_be_partial and rope_type != "proportional":
        raise Unsupported("partial_rotary_factor")

    if rope_type == "default":
        rotary_dim = int(head_dim * rotary_factor)
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
        frequencies = 1.0 / parameters["rope_theta"] ** exponents
        return RopeConfig(tuple(frequencies.tolist()))
    if rope_type not in ("linear", "llama3", "yarn", "dynamic", "longrope", "proportional"):
        raise Unsupported(f"RoPE scaling of type {rope_type}")
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config.config, "cpu", seq_len=config.length, **options)
    return RopeConfig(tuple(frequencies.tolist()), scale)
