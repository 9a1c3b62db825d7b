"""Each family, as the way from its transformers config to a `ModelConfig`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from sapwood._errors import Refused
from sapwood._kernels.pointwise import ACTIVATIONS
from sapwood._models.config import LayerConfig, ModelConfig, MoEConfig, NormConfig, RopeConfig
from sapwood._models.hf_config import HFConfig, Unsupported

_NORMS_AFTER = {"attention_after": "post_attention_layernorm", "mlp_after": "post_feedforward_layernorm"}
_GPT_TRUNK = {"trunk": "transformer", "embedding": "wte", "attention": "attn"}


def _llama(config: HFConfig) -> ModelConfig:
    return _llama_like(config, biased=_biases(config) + ("mlp",) * config.mlp_bias)


def _mistral(config: HFConfig) -> ModelConfig:
    return _llama_like(config, config.sliding_window)


def _qwen2(config: HFConfig) -> ModelConfig:
    return _llama_like(config, config.sliding_window, biased=("qkv",))


def _qwen3(config: HFConfig) -> ModelConfig:
    return _llama_like(config, config.sliding_window, biased=_biases(config), qk_norm="head")


def _smollm3(config: HFConfig) -> ModelConfig:
    model = _llama_like(config, config.sliding_window, biased=_biases(config) + ("mlp",) * config.mlp_bias)
    turning = zip(model.layers, config.no_rope_layers, strict=False)
    return replace(model, layers=tuple(layer if turns else replace(layer, rope=None) for layer, turns in turning))


def _phi3(config: HFConfig) -> ModelConfig:
    return _llama_like(config, config.sliding_window, partial_rope=True, qkv=("qkv",), mlp=("gate_up",))


def _olmo2(config: HFConfig) -> ModelConfig:
    return _llama_like(config, biased=_biases(config), qk_norm="all", norm_places=("after",), names=_NORMS_AFTER)


def _gemma2(config: HFConfig) -> ModelConfig:
    return replace(
        _llama_like(config, config.sliding_window, activation=config.hidden_activation, biased=_biases(config)),
        norm=NormConfig(config.rms_norm_eps, offset=1.0),
        norm_places=("before", "after"),
        score_scale=config.query_pre_attn_scalar**-0.5,
        score_cap=config.attn_logit_softcapping or 0.0,
        logit_cap=config.final_logit_softcapping or 0.0,
        embedding_scale=config.hidden_size**0.5,
        names=_NORMS_AFTER | {"mlp_norm": "pre_feedforward_layernorm"},
    )


def _gemma3(config: HFConfig) -> ModelConfig:
    if config.attn_logit_softcapping:
        raise Unsupported("attn_logit_softcapping")
    return replace(_gemma2(config), qk_norm="head")


def _mixtral(config: HFConfig) -> ModelConfig:
    model = _mistral(config)
    moe = MoEConfig(config.num_local_experts, config.num_experts_per_tok, model.intermediate_size, normalized=True)
    names = {"mlp": "block_sparse_moe", "gate": "w1", "up": "w3", "down": "w2"}
    return replace(model, layers=tuple(replace(layer, moe=moe) for layer in model.layers), names=names)


def _qwen3_moe(config: HFConfig) -> ModelConfig:
    model, dense, every = _qwen3(config), config.mlp_only_layers or (), config.decoder_sparse_step
    moe = MoEConfig(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob)
    layers = (one if n in dense or (n + 1) % every else replace(one, moe=moe) for n, one in enumerate(model.layers))
    return replace(model, layers=tuple(layers))


def _gpt2(config: HFConfig) -> ModelConfig:
    norms = {"attention_norm": "ln_1", "mlp_norm": "ln_2", "norm": "ln_f"}
    projections = {"qkv": "c_attn", "o": "c_proj", "up": "c_fc", "down": "c_proj"}
    return replace(
        _gpt_like(config, config.n_inner, NormConfig(config.layer_norm_epsilon, centres=True, bias=True)),
        activation=config.activation_function,
        biased=("qkv", "o", "mlp"),
        transposed=True,
        learned_positions=config.n_positions,
        names=_GPT_TRUNK | norms | projections | {"blocks": "h", "positions": "wpe"},
    )


def _mpt(config: HFConfig) -> ModelConfig:
    attention, heads = config.attn_config, config.n_heads
    usual = {"alibi": True, "alibi_bias_max": 8, "qk_ln": False, "prefix_lm": False, "attn_type": "multihead_attention"}
    odd = [name for name, value in usual.items() if getattr(attention, name) != value]
    usual = {"no_bias": True, "expansion_ratio": 4, "logit_scale": None, "embedding_fraction": 1.0}
    if odd := odd + [name for name, value in usual.items() if getattr(config, name) != value]:
        raise Refused(f"This MPT sets {odd[0]}, which neither Sapwood nor transformers implements.")
    power = 2 ** math.ceil(math.log2(heads))
    slopes = [2 ** (-8 * (head + 1) / power) for head in range(power)]
    norms = {"attention_norm": "norm_1", "mlp_norm": "norm_2", "norm": "norm_f"}
    return replace(
        _gpt_like(config, None, NormConfig(config.layer_norm_epsilon, centres=True)),
        activation="gelu",
        qkv_limit=attention.clip_qkv,
        score_scale=attention.softmax_scale,
        alibi_slopes=tuple(slopes if power == heads else (slopes[1::2] + slopes[::2])[:heads]),
        names=_GPT_TRUNK | norms | {"blocks": "blocks", "mlp": "ffn", "qkv": "Wqkv", "o": "out_proj"},
    )


FAMILIES: dict[str, Callable[[HFConfig], ModelConfig]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "smollm3": _smollm3,
    "phi3": _phi3,
    "olmo2": _olmo2,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "mixtral": _mixtral,
    "qwen3_moe": _qwen3_moe,
    "gpt2": _gpt2,
    "mpt": _mpt,
}


def model_config_of(config: Any, length: int) -> ModelConfig:
    """Raises `Unsupported` if the decoder wouldn't compute what transformers does. `length` is the run's longest."""
    if config.model_type not in FAMILIES:
        raise Unsupported(f"the model type {config.model_type}")
    fields = HFConfig(config, length)
    model = FAMILIES[config.model_type](fields)
    if model.activation not in ACTIVATIONS:
        raise Unsupported(f"the activation {model.activation}")
    fields.refuse_unread()
    if model.num_heads % model.num_kv_heads:
        raise Refused(
            f"The model's {model.num_heads} heads can't be grouped under {model.num_kv_heads} key and value heads."
        )
    return model


def _biases(config: HFConfig) -> tuple[str, ...]:
    return ("qkv", "o") if config.attention_bias else ()


def _llama_like(
    config: HFConfig, window: int | None = None, partial_rope: bool = False, **differences: Any
) -> ModelConfig:
    """Reads the fields that Llama and its descendants share. `differences` are fields of `ModelConfig`."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"sliding_attention", "full_attention"}:
        raise Unsupported(f"layers of type {min(others)}")
    ropes = {kind: _rope(config, kind, head_dim, partial_rope) for kind in set(kinds)}
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        layers=tuple(LayerConfig(ropes[kind], window if kind == "sliding_attention" else None) for kind in kinds),
        tie_word_embeddings=config.tie_word_embeddings,
        norm=NormConfig(config.rms_norm_eps),
        init_std=config.initializer_range,
        activation=differences.pop("activation", None) or config.hidden_act,
        pad_token_id=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
        **differences,
    )


def _gpt_like(config: HFConfig, intermediate_size: int | None, norm: NormConfig) -> ModelConfig:
    """The older kind of decoder: one projection for q, k and v, an MLP with no gate, and no RoPE."""
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=intermediate_size or 4 * config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        layers=(LayerConfig(),) * config.num_hidden_layers,
        tie_word_embeddings=config.tie_word_embeddings,
        norm=norm,
        init_std=config.initializer_range,
        qkv=("qkv",),
        mlp=("up",),
    )


def _rope(config: HFConfig, layer_kind: str, head_dim: int, may_be_partial: bool) -> RopeConfig:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    per_layer = {"layer_type": layer_kind} if layer_kind in config.rope_parameters else {}
    settings = config.rope_parameters[layer_kind] if per_layer else config.rope_parameters
    kind, share = settings["rope_type"], settings.get("partial_rotary_factor") or 1
    if share != 1 and not may_be_partial:
        raise Unsupported("partial_rotary_factor")
    if kind == "default":
        rotated = int(head_dim * share)
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / rotated
        return RopeConfig(tuple((1.0 / settings["rope_theta"] ** exponents).tolist()))
    if kind not in ("linear", "llama3", "yarn", "dynamic", "longrope"):
        raise Unsupported(f"RoPE scaling of type {kind}")
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config.config, "cpu", seq_len=config.length, **per_layer)
    return RopeConfig(tuple(frequencies.tolist()), scale)
