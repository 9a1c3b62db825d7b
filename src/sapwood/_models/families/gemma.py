"""Describes Gemma 2, 3 and 4."""

from dataclasses import replace
from typing import Literal

from sapwood._models.config import INLINE, AttentionConfig, LayerConfig, ModelConfig, MoEConfig, NormConfig
from sapwood._models.families.common import POST_NORM_NAMES, Families, Family, attention_biases, llama_like, rope_config
from sapwood._models.families.gguf.conversion import Conversion, require
from sapwood._models.families.gguf.rope import add_frequency_factors, describe_plain_sliding_rope, describe_rope
from sapwood._models.families.gguf.steps import (
    TANH_GELU,
    describe_decoder,
    describe_softmax_experts,
    describe_window,
    window_of,
)
from sapwood._models.families.hf_config import HFConfig, Unsupported

_NAMES = POST_NORM_NAMES | {"mlp_norm": "pre_feedforward_layernorm"}
_GEMMA4_NAMES = _NAMES | {
    "per_layer": INLINE,
    "moe": INLINE,
    "router": "router",
    "experts_norm": "pre_feedforward_layernorm_2",
    "mlp_alone_after": "post_feedforward_layernorm_1",
    "moe_alone_after": "post_feedforward_layernorm_2",
}


def _gemma(config: HFConfig, has_rope: bool = True) -> ModelConfig:
    """Describes what all the Gemma families share."""
    return llama_like(
        config,
        window=config.sliding_window,
        has_rope=has_rope,
        activation=config.hidden_activation,
        biased=attention_biases(config),
        norm_places=("before", "after"),
        logit_cap=config.final_logit_softcapping or 0.0,
        embedding_scale=config.hidden_size**0.5,
        names=_NAMES,
    )


def _gemma2(config: HFConfig) -> ModelConfig:
    return replace(
        _gemma(config),
        norm=NormConfig(config.rms_norm_eps, offset=1.0),
        score_scale=config.query_pre_attn_scalar**-0.5,
        score_cap=config.attn_logit_softcapping or 0.0,
    )


def _gemma3(config: HFConfig) -> ModelConfig:
    if config.attn_logit_softcapping:
        raise Unsupported("attn_logit_softcapping")
    return replace(_gemma2(config), qk_norm="head")


def _gemma4(config: HFConfig) -> ModelConfig:
    # These are read even if there are no experts, so that a value in them doesn't count as overlooked.
    num_experts = config.num_experts
    top_k = config.top_k_experts
    expert_size = config.moe_intermediate_size
    moe = None
    if config.enable_moe_block:
        moe = MoEConfig(num_experts, top_k, expert_size, files="stacked", router="scaled")
    per_layer_size = config.hidden_size_per_layer_input
    per_layer_vocab_size = config.vocab_size_per_layer_input
    model = _gemma4_unified(config, moe)
    return replace(model, per_layer_table=(per_layer_vocab_size, per_layer_size) if per_layer_size else None)


def _gemma4_unified(config: HFConfig, moe: MoEConfig | None = None) -> ModelConfig:
    """Describes Gemma 4 Unified, which is Gemma 4 without its per-layer embeddings and its experts."""
    if config.use_bidirectional_attention == "all":
        raise Unsupported("use_bidirectional_attention")
    num_layers = config.num_hidden_layers
    kv_shared_layers = range(num_layers - config.num_kv_shared_layers, num_layers)
    model = _gemma(config.of_layer(0), has_rope=False)
    layers = [_gemma4_layer(config.of_layer(number), number, kv_shared_layers, moe) for number in range(num_layers)]
    unused_kv_weights = [rf"model\..*layers\.{number}\.self_attn\.[kv]_(proj|norm)\..*" for number in kv_shared_layers]
    return replace(
        model,
        layers=tuple(layers),
        qk_norm="head",
        v_norm=True,
        score_scale=1.0,
        scales_blocks=True,
        names=_GEMMA4_NAMES,
        carried=tuple(unused_kv_weights),  # not trained, and exported as they came
    )


def _gemma4_layer(config: HFConfig, number: int, kv_shared_layers: range, moe: MoEConfig | None) -> LayerConfig:
    """Describes one layer of Gemma 4.

    The `kv_shared_layers` compute no keys and values. They take those of the last layer of their type that does.
    """
    layer_types = config.layer_types
    layer_type = layer_types[number]
    is_sliding = layer_type == "sliding_attention"
    is_last_to_compute_kv = layer_type not in layer_types[number + 1 : kv_shared_layers.start]
    keys: Literal["own", "gives", "takes"]
    if number in kv_shared_layers:
        keys = "takes"
    elif is_last_to_compute_kv and layer_type in layer_types[kv_shared_layers.start :]:
        keys = "gives"
    else:
        keys = "own"
    attention = AttentionConfig(
        head_dim=config.head_dim,
        num_kv_heads=config.num_key_value_heads,
        keys=keys,
        values_are_keys=config.attention_k_eq_v and not is_sliding,
    )
    mlp_size = config.intermediate_size
    if config.use_double_wide_mlp and number in kv_shared_layers:
        mlp_size *= 2
    return LayerConfig(
        rope=rope_config(config, layer_type, config.head_dim, may_be_partial=False),
        window=config.sliding_window if is_sliding else None,
        moe=moe,
        mixer=attention,
        mlp_size=mlp_size,
    )


# In GGUF

_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


def _gemma_in_gguf(model: Conversion, architecture: str) -> None:
    """Describes what all the Gemmas share."""
    describe_decoder(model, architecture, TANH_GELU)
    model.metadata["final_logit_softcapping"] = float(model.config.logit_cap)
    model.allow_biases()


def _fold_score_scale(model: Conversion, module: str) -> None:
    """Scales the weight of `module` so that attention's scores come out at the model's scale.

    llama.cpp derives that scale from the sizes, so the weight has to make up any difference.
    """
    config = model.config
    assert config.score_scale
    is_27b = len(config.layers) == _LAYERS_OF_27B[model.architecture]
    size = config.hidden_size // config.num_heads if is_27b else config.head_dim
    ratio = config.score_scale / size**-0.5
    model.transform(module, lambda weight: weight * ratio)


def _gemma2_in_gguf(model: Conversion) -> None:
    config = model.config
    require(config.score_cap and config.logit_cap, "softcapping off")
    require(config.tie_word_embeddings, "an untied head")
    require(window_of(model), "no sliding layer")
    _gemma_in_gguf(model, "gemma2")
    describe_rope(model, scalings=())
    describe_window(model)
    model.metadata["attn_logit_softcapping"] = float(config.score_cap)
    _fold_score_scale(model, "attn_q")


def _gemma3_in_gguf(model: Conversion) -> None:
    _gemma_in_gguf(model, "gemma3")
    describe_rope(model, scalings=("linear",))
    describe_plain_sliding_rope(model)
    describe_window(model)
    _fold_score_scale(model, "attn_q_norm")


def _gemma4_in_gguf(model: Conversion) -> None:
    config = model.config
    _gemma_in_gguf(model, "gemma4")
    describe_rope(model, scalings=(), factors=True)
    add_frequency_factors(model)  # which it needs for plain RoPE too
    describe_plain_sliding_rope(model)
    _describe_gemma4_attention(model)
    _describe_shared_keys(model)
    per_layer_vocab_size, per_layer_size = config.per_layer_table or (config.vocab_size, 0)
    require(per_layer_vocab_size == config.vocab_size, "another vocabulary for its per-layer embeddings")
    model.metadata |= {
        "embedding_length_per_layer_input": per_layer_size,
        "feed_forward_length": [layer.mlp_size or 0 for layer in config.layers],
    }
    if config.has_experts:
        describe_softmax_experts(model)


def _describe_gemma4_attention(model: Conversion) -> None:
    """Describes attention whose sliding and full layers have heads of different sizes."""
    config = model.config
    window = window_of(model)
    require(window, "no sliding layer")
    assert window
    head_dims = {(layer.window, config.heads_of(layer).dim) for layer in config.layers}
    require(len(head_dims) == 2, "heads of different sizes in layers of one type")
    head_dim_by_window = dict(head_dims)
    full_head_dim = head_dim_by_window[None]
    sliding_head_dim = head_dim_by_window[window]
    model.metadata |= {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": [layer.window is not None for layer in config.layers],
        "attention.head_count_kv": [config.heads_of(layer).keys for layer in config.layers],
        "attention.key_length": full_head_dim,
        "attention.value_length": full_head_dim,
        "attention.key_length_swa": sliding_head_dim,
        "attention.value_length_swa": sliding_head_dim,
        "rope.dimension_count_swa": sliding_head_dim,
    }


def _describe_shared_keys(model: Conversion) -> None:
    """Adds the number of final layers that reuse the keys and values of earlier ones.

    llama.cpp takes those from the last two layers that have their own: a sliding one, then a full one.
    """
    layers = model.config.layers
    num_shared = sum(isinstance(layer.mixer, AttentionConfig) and layer.mixer.keys == "takes" for layer in layers)
    if num_shared:
        source_layers = layers[:-num_shared][-2:]
        are_sliding = [layer.window is not None for layer in source_layers]
        require(are_sliding == [True, False], f"num_kv_shared_layers at {num_shared}")
    model.metadata["attention.shared_kv_layers"] = num_shared


FAMILIES: Families = {
    "gemma2": Family(_gemma2, _gemma2_in_gguf),
    "gemma3_text": Family(_gemma3, _gemma3_in_gguf),
    "gemma4_text": Family(_gemma4, _gemma4_in_gguf),
    "gemma4_unified_text": Family(_gemma4_unified, _gemma4_in_gguf),
}
