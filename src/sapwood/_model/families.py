"""Each family, as the way from its transformers config to a shape."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from sapwood._errors import Refused
from sapwood._kernels.pointwise import ACTIVATIONS
from sapwood._model.shape import Layer, Rope, Shape


def _llama(config: Any) -> Shape:
    bias = config.attention_bias
    return replace(_common(config), qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)


def _mistral(config: Any) -> Shape:
    return _common(config, config.sliding_window)


def _qwen2(config: Any) -> Shape:
    return replace(_common(config, config.sliding_window), qkv_bias=True)


def _qwen3(config: Any) -> Shape:
    bias = config.attention_bias
    return replace(_common(config, config.sliding_window), qkv_bias=bias, out_bias=bias, qk_norm=True)


FAMILIES: dict[str, Callable[[Any], Shape]] = {"llama": _llama, "mistral": _mistral, "qwen2": _qwen2, "qwen3": _qwen3}


def shape_of(config: Any) -> Shape:
    if config.model_type not in FAMILIES:
        raise Refused(f"Models of type {config.model_type} can't be trained. These can: {', '.join(FAMILIES)}.")
    if config.hidden_act not in ACTIVATIONS:
        raise Refused(f"The activation {config.hidden_act} isn't implemented.")
    return FAMILIES[config.model_type](config)


def _common(config: Any, window: int | None = None) -> Shape:
    head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    rope = _rope(config, head_width)
    return Shape(
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=config.num_attention_heads,
        groups=config.num_key_value_heads,
        head_width=head_width,
        layers=tuple(Layer(rope, window if kind == "sliding_attention" else None) for kind in kinds),
        tied=config.tie_word_embeddings,
        norm_eps=config.rms_norm_eps,
        init_std=config.initializer_range,
        activation=config.hidden_act,
        padding=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
    )


def _rope(config: Any, head_width: int) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, head_width, 2, dtype=torch.float32) / head_width
        return Rope(tuple((1.0 / config.rope_parameters["rope_theta"] ** exponents).tolist()))
    if kind not in ("linear", "llama3", "yarn"):
        raise Refused(f"RoPE scaling of type {kind} isn't implemented.")
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
    return Rope(tuple(frequencies.tolist()), scale)
